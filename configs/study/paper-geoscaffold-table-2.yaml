extends: [common/paper.yaml, common/geoscaffold-table-2.yaml]
published:
  source: Table 2 of the GeoScaffold paper.
  rows:
    - label: Without GeoScaffold, LLaVA-Video-7B
      r2r: {ne: 6.15, os: 50.2, sr: 39.4, spl: 37.1}
    - label: GeoScaffold, LLaVA-Video-7B
      r2r: {ne: 5.61, os: 56.8, sr: 47.3, spl: 45.8}
    - label: Without GeoScaffold, Qwen2.5-VL-3B
      r2r: {ne: 5.96, os: 53.7, sr: 46.4, spl: 41.6}
    - label: GeoScaffold, Qwen2.5-VL-3B
      r2r: {ne: 5.14, os: 58.5, sr: 51.9, spl: 49.2}
    - label: Without GeoScaffold, Qwen3-VL-4B
      r2r: {ne: 5.77, os: 56.2, sr: 48.8, spl: 44.6}
    - label: GeoScaffold, Qwen3-VL-4B
      r2r: {ne: 5.07, os: 61.9, sr: 55.3, spl: 51.0}
