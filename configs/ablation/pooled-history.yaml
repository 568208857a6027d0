# Ours: history frames at a quarter of their tokens, 49 in place of 196.
model:
  init_args:
    dialogue:
      history_pooling: 2
