# Table 4: depth alone, with only the token loss.
model:
  init_args:
    scaffold:
      connectivity: 0
      traversability: 0
      reconstruction_weight: 0.0
