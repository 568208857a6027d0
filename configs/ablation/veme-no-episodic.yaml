# VEME's Table 3, w/o episodic memory: no point cloud, episodic feature or episodic loss.
model:
  init_args:
    veme:
      episodic_weight: 0.0
      append_episodic: false
