extends: [common/paper.yaml, common/veme-table-4.yaml]
seeds: [0, 1, 2, 3, 4]
published:
  source: >-
    Table 4 of the VEME paper. VEME's average of 49.3 does not follow from its own eight columns in Table 2, whose
    mean is 46.6.
  rows:
    - label: VEME
      questions: {acc: 44.1, mra: 55.7, overall: 49.3}
    - label: Without VGGT
      questions: {acc: 36.1, mra: 19.2, overall: 28.3}
    - label: Without fine-tuning
      questions: {acc: 34.9, mra: 19.4, overall: 26.9}
