# Table 4, on top of configs/tokenizer.yaml: Stage I with a Gaussian in place of the codebook.
out: runs/tokenizer-vae
model:
  init_args:
    network: depth-vae
