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
      final_share: 0.0
    dtype: float32
    checkpointing: 0.0
data:
  init_args:
    global_batch: null # a step is one pass
    batch_size: 16
    workers: 0
trainer:
  accelerator: cpu
  precision: 32-true
  val_check_interval: 1.0
