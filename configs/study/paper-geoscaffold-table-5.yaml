extends: [common/paper.yaml, common/geoscaffold-table-5.yaml]
published:
  source: Table 5 of the GeoScaffold paper.
  rows:
    - label: Image states
      r2r: {ne: 6.78, os: 50.6, sr: 43.2, spl: 38.5}
    - label: Action states
      r2r: {ne: 5.23, os: 58.4, sr: 51.8, spl: 47.9}
    - label: GeoScaffold
      r2r: {ne: 5.07, os: 61.9, sr: 55.3, spl: 51.0}
    - label: Queries without reconstruction
      r2r: {ne: 6.06, os: 54.8, sr: 47.7, spl: 43.3}
