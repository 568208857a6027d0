# Both methods in one policy: GeoScaffold's recipe, with VEME's memories on the backbone's own tower.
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
      warmup: 0.075
      final_share: 0.925 # 1.85e-5
data:
  class_path: geoscaffold.data.windows.NavigationData
  init_args:
    sources: [data/trajectories/R2R, data/trajectories/RxR]
    global_batch: 128
trainer:
  max_epochs: 1
  precision: bf16-mixed
  val_check_interval: 0.25
  callbacks:
    - class_path: geoscaffold.callbacks.geometry.GeometryPictures
    - class_path: geoscaffold.callbacks.episodic.EpisodicPictures
    - class_path: geoscaffold.callbacks.export.ExportAtEnd
