# VEME's Table 4, w/o VGGT: the cross-attention and its loss stay, but read the semantic features.
model:
  init_args:
    veme:
      geometry: null
