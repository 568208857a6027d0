# An overlay for geoscaffold.yaml or baseline.yaml: StreamVLN's second stage, which adds DAgger data and questions
# about videos, at 32 frames each. Its image-text documents (MMC4) are left out. Each sample is seen once.
# Give it after the hardware overlay: a question has twice a window's frames, so activations must be recomputed.
model:
  init_args:
    checkpointing: 1.0
    dialogue:
      question_frames: 32
data:
  init_args:
    sources: [data/trajectories/R2R, data/trajectories/RxR, data/trajectories/dagger-r2r, data/trajectories/dagger-rxr]
    questions:
      - path: data/questions/llava_video_178k.json
        videos: data/LLaVA-Video-178K
      - path: data/questions/scanqa_train.json
        videos: data/scannet/frames
      - path: data/questions/sqa3d_train.json
        videos: data/scannet/frames
