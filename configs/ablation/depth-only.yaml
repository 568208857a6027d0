# Table 4: depth alone, with both of its losses.
model:
  init_args:
    scaffold:
      connectivity: 0
      traversability: 0
