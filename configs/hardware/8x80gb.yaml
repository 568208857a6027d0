# Eight 80 GB cards: a full fine-tune with sharded float32 weights. On several nodes, set trainer.num_nodes.
model:
  init_args:
    dtype: float32
    checkpointing: 0.0
data:
  init_args:
    batch_size: 2
trainer:
  accelerator: gpu # else a machine without one would start eight copies on its CPU
  devices: 8
  strategy: fsdp
  precision: bf16-mixed
