# The chosen family's small model, from scratch, for generated houses on a CPU.
model:
  init_args:
    backbone:
      weights: small
    dialogue:
      prompt: "{instruction}"
      history: 4
      history_pooling: 2
      question_frames: 8
    lora: null
    optimizer:
      rate: 2.0e-3
      vision_rate: null
      method_rate: null
      betas: [0.9, 0.98]
      weight_decay: 0.05
      warmup: 0.03
    checkpointing: 0.0
data:
  init_args:
    batch_size: 16
    workers: 0
trainer:
  accelerator: cpu
  precision: 32-true
  accumulate_grad_batches: 1
  val_check_interval: 1.0
