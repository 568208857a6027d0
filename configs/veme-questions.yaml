# An overlay for veme.yaml: ScanQA beside navigation, with ScanNet's rooms as point clouds. data/veme.yaml adds more.
data:
  init_args:
    questions:
      - path: data/questions/ScanQA_v1.0_train.json
        videos: data/scannet/frames
        rooms: data/scannet/scans
