# One 80 GB card: a full fine-tune of bf16 weights with compensated sums. 128 windows a step: 1 x 128.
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
  accumulate_grad_batches: 128
