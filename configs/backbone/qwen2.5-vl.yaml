# Qwen/Qwen2.5-VL-3B-Instruct, at 392x392 or 196 tokens a frame.
model:
  init_args:
    backbone:
      name: qwen2.5-vl
