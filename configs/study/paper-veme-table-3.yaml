extends: [common/paper.yaml, common/veme-table-3.yaml]
seeds: [0, 1, 2, 3, 4]
benchmarks.r2r: {metrics: [sr, spl], headline: spl}
published:
  source: >-
    Table 3 of the VEME paper. It names no split, and its Table 1 gives the full model an SPL of 51.0 on R2R-CE val-
    unseen.
  rows:
    - label: VEME
      r2r: {spl: 65.1}
    - label: Without spatial memory
      r2r: {spl: 55.3}
    - label: Without episodic memory
      r2r: {spl: 49.8}
    - label: Without geometric grounding
      r2r: {spl: 61.2}
    - label: Without trajectory input
      r2r: {spl: 52.1}
