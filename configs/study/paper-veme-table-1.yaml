extends: [common/paper.yaml, common/veme-table-1.yaml]
rows: [veme]
columns: [r2r, rxr]
benchmarks:
  r2r.metrics: [sr, spl]
  rxr.metrics: [sr, spl]
published:
  source: Table 1 of the VEME paper.
  rows:
    - label: VEME
      r2r: {sr: 57.0, spl: 51.0}
      rxr: {sr: 50.7, spl: 46.7}
    - label: NaVILA
      r2r: {sr: 54.0, spl: 49.0}
      rxr: {sr: 49.3, spl: 44.0}
