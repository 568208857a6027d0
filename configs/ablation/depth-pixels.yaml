# Table 4: depth alone, regressed pixel by pixel with no tokenizer.
model:
  init_args:
    scaffold:
      connectivity: 0
      traversability: 0
      depth_target: pixels
      tokenizer: null
