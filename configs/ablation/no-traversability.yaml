# Table 3: no traversability queries or loss.
model:
  init_args:
    scaffold:
      traversability: 0
