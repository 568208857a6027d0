# One 80 GB card: a full fine-tune of bf16 weights with compensated sums.
model:
  init_args:
    dtype: bfloat16
    checkpointing: 0.0
data:
  init_args:
    batch_size: 1
trainer:
  devices: 1
  precision: bf16-mixed
