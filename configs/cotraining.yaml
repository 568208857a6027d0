# An overlay for geoscaffold.yaml or baseline.yaml: StreamVLN's second stage, which adds DAgger data and questions
# about videos. Start it from the first run, as with `--model.init_from runs/geoscaffold`.
# The questions lie as StreamVLN's README lays them out. docs/habitat.md says what to download, and what differs.
out: runs/cotraining
model:
  init_args:
    dialogue:
      question_frames: 32
    optimizer:
      warmup: 0.03
      final_share: 0.0
data:
  init_args:
    sources:
      - data/trajectories/R2R
      - data/trajectories/RxR
      - data/trajectories/dagger-r2r
      - data/trajectories/dagger-rxr
      - data/trajectories/dagger-envdrop
    questions:
      - path: data/co-training_data/LLaVA-Video-178K/0_30_s_academic_v0_1/0_30_s_academic_oe_v0_1_qa_processed.json
        videos: data/co-training_data/LLaVA-Video-178K
      - path: data/co-training_data/LLaVA-Video-178K/30_60_s_academic_v0_1/30_60_s_academic_oe_v0_1_qa_processed.json
        videos: data/co-training_data/LLaVA-Video-178K
      - path: data/co-training_data/LLaVA-Video-178K/0_30_s_youtube_v0_1/0_30_s_youtube_oe_v0_1_qa_processed.json
        videos: data/co-training_data/LLaVA-Video-178K
        weight: 0.333 # StreamVLN draws 140,000 of its 420,200 records
      - path: data/co-training_data/ScanNet/scanqa_annotations.json
        videos: data/co-training_data/ScanNet
      - path: data/co-training_data/ScanNet/sqa3d_annotations.json
        videos: data/co-training_data/ScanNet
