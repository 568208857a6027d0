# Table 6: each query sees only those before it.
model:
  init_args:
    scaffold:
      mask: causal
