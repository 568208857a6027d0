# Table 5: no queries; the heads read the frame's states.
model:
  init_args:
    scaffold:
      source: image
