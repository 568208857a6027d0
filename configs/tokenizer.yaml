# Stage I: the depth VQ-VAE, with 100 codes from 128 entries. The schedule is ours.
out: runs/tokenizer
model:
  class_path: geoscaffold.training.tokenizer.TokenizerModule
  init_args:
    network: depth-vqvae
    optimizer:
      rate: 2.0e-3
      betas: [0.9, 0.99]
      warmup: 0.03
data:
  class_path: geoscaffold.data.depth.DepthData
  init_args:
    sources: [data/trajectories/R2R, data/trajectories/RxR]
    global_batch: 64
trainer:
  accumulate_grad_batches: 1 # it is small enough for one pass
  max_steps: 50000
  max_epochs: -1
  val_check_interval: 500
  check_val_every_n_epoch: null
