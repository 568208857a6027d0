# What the studies at paper size share. Point the paths at your own data here, or in a file that extends a study.
extends: variants.yaml
gpus: 8 # of 80 GB, on which every run is planned to fit
seeds: [0]

inputs:
  tokenizer: {command: fit, config: configs/tokenizer.yaml, replaces: runs/tokenizer}
  vae:
    command: fit
    config: [configs/tokenizer.yaml, configs/ablation/tokenizer-vae.yaml]
    replaces: runs/tokenizer-vae

  # The first run's policy walks, and then gets the masks that Habitat does not know.
  walks-r2r: &dagger
    command: collect
    policy: ${full}/export
    simulator: habitat
    scenes: data/scene_datasets
    episodes: data/datasets/r2r/train/train.json.gz
  walks-rxr: {<<: *dagger, episodes: data/datasets/rxr/train/train_guide.json.gz, languages: [en]}
  walks-envdrop: {<<: *dagger, episodes: data/datasets/envdrop/envdrop.json.gz}
  dagger-r2r: {command: annotate, data: "${walks-r2r}", replaces: data/trajectories/dagger-r2r}
  dagger-rxr: {command: annotate, data: "${walks-rxr}", replaces: data/trajectories/dagger-rxr}
  dagger-envdrop: {command: annotate, data: "${walks-envdrop}", replaces: data/trajectories/dagger-envdrop}

variants:
  extra-data: {config: configs/data/extra.yaml}
  veme: {config: [configs/veme.yaml, configs/data/veme.yaml]}
  untrained:
    seeds: [0] # published weights do not depend on it
    train: {model.backbone.weights: Qwen/Qwen2.5-VL-7B-Instruct}

columns: [r2r]
benchmarks:
  r2r:
    label: R2R-CE val-unseen
    episodes: data/datasets/r2r/val_unseen/val_unseen.json.gz
    scenes: data/scene_datasets
  rxr:
    label: RxR-CE val-unseen
    episodes: data/datasets/rxr/val_unseen/val_unseen_guide.json.gz
    scenes: data/scene_datasets
    languages: [en]
    metrics: [ne, sr, spl, ndtw]
  questions:
    label: VSI-Bench
    questions: data/vsi-bench/test.jsonl
    videos: data/vsi-bench
evaluate: {simulator: habitat, baselines: false}
