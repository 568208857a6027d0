# Over geoscaffold.yaml and hardware/cpu.yaml: as many turns as two cores can train in a few minutes.
# Short routes need no history, and their landmarks are named by colour, which augmentation would change.
model:
  init_args:
    backbone:
      width: 64
    dialogue:
      window: 4
      history: 0
      history_pooling: 1
    scaffold:
      head_width: 64
      mask_size: 20
    optimizer:
      rate: 3.0e-3
      muon: true
data:
  init_args:
    augment: false
trainer:
  max_epochs: -1
  max_steps: 2500
  callbacks: # the demo exports with the command
    - class_path: geoscaffold.callbacks.geometry.GeometryPictures
