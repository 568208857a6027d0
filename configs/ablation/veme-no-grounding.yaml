# VEME's Table 3, w/o geometric grounding: no geometry encoder, cross-attention or spatial loss.
model:
  init_args:
    veme:
      grounding: false
      spatial_weight: 0.0
