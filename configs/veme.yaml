# VEME: the paper's recipe. Qwen2.5-VL-7B with LoRA, DINOv2-L, VGGT-1B and Sonata.
# With hardware/cpu.yaml, the encoders shrink with the backbone.
out: runs/veme
model:
  class_path: geoscaffold.training.policy.PolicyModule
  init_args:
    backbone:
      name: qwen2.5-vl
      weights: Qwen/Qwen2.5-VL-7B-Instruct
    veme:
      spatial_weight: 0.1
      episodic_weight: 0.1
      temperature: 0.07
    lora:
      rank: 8
      alpha: 32
      dropout: 0.1
      targets: [q_proj, v_proj, lm_head]
    optimizer:
      rate: 1.0e-4
      vision_rate: 0.0
      weight_decay: 0.01
      warmup: 500
    dtype: bfloat16 # of what is frozen; the adapters and VEME's own weights train in float32
data:
  class_path: geoscaffold.data.windows.NavigationData
  init_args:
    sources: [data/trajectories/R2R, data/trajectories/RxR]
    summaries: 0.25 # ours
    global_batch: 64
    augment: false
trainer:
  max_epochs: 1
  precision: bf16-mixed
  val_check_interval: 0.25
  callbacks:
    - class_path: geoscaffold.callbacks.episodic.EpisodicPictures
    - class_path: geoscaffold.callbacks.export.ExportAtEnd
