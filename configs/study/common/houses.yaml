# What the studies at house size share: small models from scratch in generated houses, on a CPU.
extends: variants.yaml
note: Small models in generated houses, which cannot be compared with a paper's figures.
gpus: 0
seeds: [0, 1, 2]

inputs:
  houses:
    command: houses
    routes: long
    train_houses: 500
    episodes_per_house: 24
    unseen_houses: 50
    tours: 0
    grounding_questions: 0
  tours: {command: houses, train_houses: 200, episodes_per_house: 1, unseen_houses: 50, grounding_questions: 0}
  walks:
    command: collect
    episodes: ${houses}/train/train.json.gz
    scenes: ${houses}/scenes
    rig: small
    noise: 0.08
    noise_steps: 3
  dagger: # the embedded simulator knows every target, so nothing is left to annotate
    command: collect
    policy: ${full}/export
    episodes: ${houses}/train/train.json.gz
    scenes: ${houses}/scenes
    limit: 3000
  tokenizer:
    command: fit
    config: [configs/tokenizer.yaml, configs/demo/tokenizer.yaml]
    replaces: runs/tokenizer
    data.sources: ["${walks}"]
    model.options.entries: 32
  vae:
    command: fit
    config: [configs/tokenizer.yaml, configs/demo/tokenizer.yaml, configs/ablation/tokenizer-vae.yaml]
    replaces: runs/tokenizer-vae
    data.sources: ["${walks}"]

train:
  config: [configs/hardware/cpu.yaml, configs/houses/policy.yaml]
  data.sources: ["${walks}"]
  model: {backbone.width: 64, optimizer.rate: 3.0e-3}
  checkpoint.every_minutes: 2

variants:
  full:
    train: {model.scaffold: {head_width: 64, mask_size: 20}}
  extra-data:
    train: {data.sources: ["${walks}", "${dagger}"]}
  veme:
    train:
      data.questions: ["${tours}/train/train_tours.jsonl"]
      model.dialogue.question_frames: 8
      model.lora: null # adapters would leave a backbone that starts from scratch random
  veme-no-finetune:
    train: {model.optimizer.muon: false} # Muon is for the backbone alone
  untrained:
    train: {model.dialogue.question_frames: 8}
  forward: {evaluate.rig: small}
  random: {evaluate.rig: small}

columns: [unseen]
benchmarks:
  unseen:
    label: Unseen houses
    episodes: ${houses}/val_unseen/val_unseen.json.gz
    scenes: ${houses}/scenes
  seen:
    label: Seen houses
    episodes: ${houses}/val_seen/val_seen.json.gz
    scenes: ${houses}/scenes
  questions:
    label: Tours of unseen houses
    questions: ${tours}/val_unseen/val_unseen_tours.jsonl
    videos: ${tours}/videos
evaluate: {max_steps: 200, baselines: false, report: false}
