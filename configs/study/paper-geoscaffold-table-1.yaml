extends: [common/paper.yaml, common/geoscaffold-table-1.yaml]
columns: [r2r, rxr]
published:
  source: Table 1 of the GeoScaffold paper.
  rows:
    - label: GeoScaffold
      r2r: {ne: 5.07, os: 61.9, sr: 55.3, spl: 51.0}
      rxr: {ne: 5.82, sr: 53.2, spl: 46.2, ndtw: 59.8}
    - label: GeoScaffold with extra data
      r2r: {ne: 4.17, os: 72.1, sr: 64.8, spl: 60.5}
      rxr: {ne: 4.51, sr: 59.6, spl: 52.2, ndtw: 66.3}
    - label: StreamVLN-7B
      r2r: {ne: 4.98, os: 64.2, sr: 56.9, spl: 51.9}
      rxr: {ne: 6.22, sr: 52.9, spl: 46.0, ndtw: 61.9}
    - label: JanusVLN-7B
      r2r: {ne: 4.78, os: 65.2, sr: 60.5, spl: 56.8}
      rxr: {ne: 6.06, sr: 56.2, spl: 47.5, ndtw: 62.1}
