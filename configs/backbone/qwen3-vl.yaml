# Qwen/Qwen3-VL-4B-Instruct, at 448x448 or 196 tokens a frame. The default.
model:
  init_args:
    backbone:
      name: qwen3-vl
