# Both methods in one policy: GeoScaffold's recipe, with VEME's memories on the backbone's own tower.
# The batch is 128 windows on 8 devices: 2 x 8 x 8.
out: runs/veme-geoscaffold
model:
  class_path: geoscaffold.training.policy.PolicyModule
  init_args:
    scaffold:
      tokenizer: runs/tokenizer
    veme:
      semantic: backbone
    optimizer:
      rate: 2.0e-5
      vision_rate: 5.0e-6
      method_rate: 1.0e-4
      warmup: 0.03
    checkpointing: 1.0
data:
  class_path: geoscaffold.data.windows.NavigationData
  init_args:
    sources: [data/trajectories/R2R, data/trajectories/RxR]
    batch_size: 2
trainer:
  max_epochs: 1
  precision: bf16-mixed
  accumulate_grad_batches: 8
  val_check_interval: 0.25
  callbacks:
    - class_path: geoscaffold.callbacks.geometry.GeometryPictures
    - class_path: geoscaffold.callbacks.episodic.EpisodicPictures
    - class_path: geoscaffold.callbacks.export.ExportAtEnd
