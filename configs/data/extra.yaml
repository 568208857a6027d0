# The paper's larger recipe: R2R-CE and RxR-CE, with StreamVLN's extra routes and DAgger walks, on StreamVLN's
# second-stage schedule. Start it from the first run, as with `--model.init_from runs/geoscaffold`.
# The paper gives no mixing weights, so each window is seen once.
out: runs/geoscaffold-extra
model:
  init_args:
    optimizer:
      warmup: 0.03
      final_share: 0.0
data:
  init_args:
    sources:
      - data/trajectories/R2R
      - data/trajectories/RxR
      - data/trajectories/EnvDrop
      - data/trajectories/ScaleVLN
      - data/trajectories/dagger-r2r
      - data/trajectories/dagger-rxr
      - data/trajectories/dagger-envdrop
