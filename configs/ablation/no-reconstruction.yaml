# Table 5: the queries stay, but no head or geometric loss supervises them.
model:
  init_args:
    scaffold:
      reconstruct: false
      tokenizer: null
