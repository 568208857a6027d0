# Table 3: no connectivity queries or loss.
model:
  init_args:
    scaffold:
      connectivity: 0
