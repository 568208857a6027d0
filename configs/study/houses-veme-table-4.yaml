extends: [common/houses.yaml, common/veme-table-4.yaml]
