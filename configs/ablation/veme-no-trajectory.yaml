# VEME's Table 3, w/o trajectory input: no trajectory token, and none in the episodic query.
model:
  init_args:
    veme:
      trajectory: false
