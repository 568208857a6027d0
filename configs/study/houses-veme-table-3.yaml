extends: [common/houses.yaml, common/veme-table-3.yaml]
benchmarks.unseen: {metrics: [sr, spl], headline: spl}
