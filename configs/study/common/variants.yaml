# Every variant of both papers. A study shows those that it lists in `rows`.
variants:
  baseline: {label: Without GeoScaffold, config: configs/baseline.yaml}
  full: {label: GeoScaffold, config: configs/geoscaffold.yaml}
  extra-data: {label: GeoScaffold with extra data, like: full, train: {model.init_from: "${full}"}}

  no-depth: {label: Without depth, like: full, config: configs/ablation/no-depth.yaml}
  no-traversability: {label: Without traversability, like: full, config: configs/ablation/no-traversability.yaml}
  no-connectivity: {label: Without connectivity, like: full, config: configs/ablation/no-connectivity.yaml}

  depth-only: {label: VQ-VAE with both losses, like: full, config: configs/ablation/depth-only.yaml}
  depth-reconstruction-loss:
    {label: Reconstruction loss only, like: full, config: configs/ablation/depth-reconstruction-loss.yaml}
  depth-token-loss: {label: Token loss only, like: full, config: configs/ablation/depth-token-loss.yaml}
  depth-vae: {label: Continuous VAE, like: full, config: configs/ablation/depth-vae.yaml}
  depth-pixels: {label: Pixel regression, like: full, config: configs/ablation/depth-pixels.yaml}

  image-states: {label: Image states, like: full, config: configs/ablation/image-states.yaml}
  action-states: {label: Action states, like: full, config: configs/ablation/action-states.yaml}
  no-reconstruction: {label: Queries without reconstruction, like: full, config: configs/ablation/no-reconstruction.yaml}

  blocked: {label: Latents blocked at test, like: full, evaluate: {blocked_latents: true}}
  causal: {label: Causal mask, like: full, config: configs/ablation/causal.yaml}
  causal-reversed: {label: "Causal, reversed order", like: full, config: configs/ablation/causal-reversed.yaml}

  window-8: {label: Window of 8 turns, like: full, config: configs/ablation/window-8.yaml}
  window-16: {label: Window of 16 turns, like: full, config: configs/ablation/window-16.yaml}
  window-32: {label: Window of 32 turns, like: full, config: configs/ablation/window-32.yaml}
  four-actions: {label: Four actions a turn, like: window-8, config: configs/ablation/four-actions.yaml}
  pooled-history: {label: Pooled history, like: window-8, config: configs/ablation/pooled-history.yaml}

  veme: {label: VEME, config: configs/veme.yaml}
  veme-no-spatial: {label: Without spatial memory, like: veme, config: configs/ablation/veme-no-spatial.yaml}
  veme-no-episodic: {label: Without episodic memory, like: veme, config: configs/ablation/veme-no-episodic.yaml}
  veme-no-grounding: {label: Without geometric grounding, like: veme, config: configs/ablation/veme-no-grounding.yaml}
  veme-no-trajectory: {label: Without trajectory input, like: veme, config: configs/ablation/veme-no-trajectory.yaml}
  veme-no-vggt: {label: Without VGGT, like: veme, config: configs/ablation/veme-no-vggt.yaml}
  veme-no-finetune: {label: Without fine-tuning, like: veme, config: configs/ablation/veme-no-finetune.yaml}
  untrained:
    label: "VEME's backbone, untrained"
    config: [configs/baseline.yaml, configs/backbone/qwen2.5-vl.yaml]
    untrained: true

  forward: {label: Blind forward walk, agent: forward}
  random: {label: Blind random walk, agent: random}
