# One 24 GB card: LoRA on the decoder over bf16 weights, with the vision tower frozen.
model:
  init_args:
    dtype: bfloat16
    lora:
      rank: 16
    optimizer:
      rate: 2.0e-4 # ours: adapters take about ten times the rate of a full fine-tune
      vision_rate: 0.0
    checkpointing: 1.0
data:
  init_args:
    batch_size: 2
trainer:
  devices: 1
  precision: bf16-mixed
