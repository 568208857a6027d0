# An overlay for veme.yaml: all of the paper's mix that is public. docs/papers.md lists the rest.
# The paper names neither its general questions nor its weights. These are ours, and follow StreamVLN's.
out: runs/veme-mix
data:
  init_args:
    sources: [data/trajectories/R2R, data/trajectories/RxR, data/trajectories/EnvDrop]
    questions:
      - path: data/questions/ScanQA_v1.0_train.json
        videos: data/scannet/frames
        rooms: data/scannet/scans
      - path: data/co-training_data/LLaVA-Video-178K/0_30_s_academic_v0_1/0_30_s_academic_oe_v0_1_qa_processed.json
        videos: data/co-training_data/LLaVA-Video-178K
      - path: data/co-training_data/LLaVA-Video-178K/30_60_s_academic_v0_1/30_60_s_academic_oe_v0_1_qa_processed.json
        videos: data/co-training_data/LLaVA-Video-178K
      - path: data/co-training_data/LLaVA-Video-178K/0_30_s_youtube_v0_1/0_30_s_youtube_oe_v0_1_qa_processed.json
        videos: data/co-training_data/LLaVA-Video-178K
        weight: 0.333
