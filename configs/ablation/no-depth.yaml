# Table 3: no depth queries or losses, and so no tokenizer.
model:
  init_args:
    scaffold:
      depth: 0
      tokenizer: null
