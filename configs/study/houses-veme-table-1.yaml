extends: [common/houses.yaml, common/veme-table-1.yaml]
rows: [forward, random, veme]
benchmarks.unseen.metrics: [sr, spl]
