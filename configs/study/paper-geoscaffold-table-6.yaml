extends: [common/paper.yaml, common/geoscaffold-table-6.yaml]
published:
  source: Table 6 of the GeoScaffold paper.
  rows:
    - label: GeoScaffold
      r2r: {ne: 5.07, os: 61.9, sr: 55.3, spl: 51.0}
    - label: Latents blocked at test
      r2r: {ne: 5.17, os: 58.9, sr: 52.8, spl: 47.7}
    - label: Causal mask
      r2r: {ne: 5.15, os: 59.6, sr: 53.9, spl: 48.1}
    - label: Causal, reversed order
      r2r: {ne: 5.20, os: 59.8, sr: 53.5, spl: 48.7}
