# Table 6: the causal mask, with the queries in the opposite order.
model:
  init_args:
    scaffold:
      mask: causal
      reverse: true
