title: "Backbones (GeoScaffold, Table 2)"
rows: [baseline, full]
backbones: [llava-video, qwen2.5-vl, qwen3-vl]
