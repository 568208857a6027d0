# VEME's Table 3, w/o spatial memory: no spatial loss and no world embedding.
model:
  init_args:
    veme:
      world: 0
      spatial_weight: 0.0
