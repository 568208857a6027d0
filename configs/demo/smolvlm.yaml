# Over geoscaffold.yaml and backbone/smolvlm.yaml: a short fine-tune of the pretrained SmolVLM-256M that a CPU can run.
model:
  init_args:
    backbone:
      frame_size: [256, 256]
    dialogue:
      window: 4
      history: 1
    lora:
      rank: 8
    scaffold:
      head_width: 128
    optimizer:
      rate: 5.0e-4
      vision_rate: 0
      method_rate: 1.0e-3
      warmup: 0.03
      final_share: 0.0
data:
  init_args:
    global_batch: 2
    workers: 0
trainer:
  accelerator: cpu
  precision: 32-true
  max_steps: 40
  val_check_interval: 20
  check_val_every_n_epoch: null
