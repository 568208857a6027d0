extends: [common/paper.yaml, common/geoscaffold-table-4.yaml]
published:
  source: Table 4 of the GeoScaffold paper.
  rows:
    - label: VQ-VAE with both losses
      r2r: {ne: 5.11, os: 59.4, sr: 52.3, spl: 48.8}
    - label: Reconstruction loss only
      r2r: {ne: 5.93, os: 55.2, sr: 48.5, spl: 43.7}
    - label: Token loss only
      r2r: {ne: 5.19, os: 57.8, sr: 51.0, spl: 46.4}
    - label: Continuous VAE
      r2r: {ne: 5.35, os: 56.6, sr: 50.9, spl: 45.9}
    - label: Pixel regression
      r2r: {ne: 5.66, os: 55.8, sr: 49.3, spl: 44.6}
