# Ours: four actions from each frame shown, as in StreamVLN.
model:
  init_args:
    dialogue:
      actions_per_turn: 4
