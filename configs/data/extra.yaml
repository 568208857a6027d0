# The paper's larger recipe: R2R-CE and RxR-CE, with StreamVLN's extra routes and DAgger walks.
# The paper gives no mixing weights, so each window is seen once.
out: runs/geoscaffold-extra
data:
  init_args:
    sources:
      - data/trajectories/R2R
      - data/trajectories/RxR
      - data/trajectories/EnvDrop
      - data/trajectories/ScaleVLN
      - data/trajectories/dagger-r2r
      - data/trajectories/dagger-rxr
