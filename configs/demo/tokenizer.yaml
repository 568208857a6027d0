# Over tokenizer.yaml: a narrow tokenizer, which is enough for generated houses and cheap to run in Stage II.
model:
  init_args:
    options:
      width: 24
    optimizer:
      rate: 5.0e-3
data:
  init_args:
    global_batch: 16
    workers: 0
trainer:
  accelerator: cpu
  max_steps: 600
  val_check_interval: 200
