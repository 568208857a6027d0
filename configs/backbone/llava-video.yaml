# lmms-lab/LLaVA-Video-7B-Qwen2, at 384x384 or 196 tokens a frame.
model:
  init_args:
    backbone:
      name: llava-video
