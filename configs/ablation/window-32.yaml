# Ours: a new window every 32 turns.
model:
  init_args:
    dialogue:
      window: 32
