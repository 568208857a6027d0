extends: [common/paper.yaml, common/geoscaffold-table-3.yaml]
published:
  source: Table 3 of the GeoScaffold paper.
  rows:
    - label: GeoScaffold
      r2r: {ne: 5.07, os: 61.9, sr: 55.3, spl: 51.0}
    - label: Without depth
      r2r: {ne: 5.25, os: 57.4, sr: 51.1, spl: 47.1}
    - label: Without traversability
      r2r: {ne: 5.23, os: 58.7, sr: 53.1, spl: 49.2}
    - label: Without connectivity
      r2r: {ne: 5.18, os: 58.5, sr: 52.7, spl: 48.2}
