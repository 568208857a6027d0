# HuggingFaceTB/SmolVLM-256M-Instruct, at 512x512 or 64 tokens a frame.
model:
  init_args:
    backbone:
      name: smolvlm
