extends: [common/houses.yaml, common/veme-table-2.yaml]
