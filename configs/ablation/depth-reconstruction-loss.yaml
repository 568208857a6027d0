# Table 4: depth alone, with only the loss on the rendered map.
model:
  init_args:
    scaffold:
      connectivity: 0
      traversability: 0
      token_weight: 0.0
