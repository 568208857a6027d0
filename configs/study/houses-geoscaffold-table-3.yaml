extends: [common/houses.yaml, common/geoscaffold-table-3.yaml]
