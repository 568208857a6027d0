# Ours: a new window every 8 turns.
model:
  init_args:
    dialogue:
      window: 8
