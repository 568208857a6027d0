# Table 4: depth alone, as continuous latents. Its Stage I is configs/ablation/tokenizer-vae.yaml.
model:
  init_args:
    scaffold:
      connectivity: 0
      traversability: 0
      tokenizer: runs/tokenizer-vae
