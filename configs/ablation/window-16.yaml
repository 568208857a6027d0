# Ours: a new window every 16 turns.
model:
  init_args:
    dialogue:
      window: 16
