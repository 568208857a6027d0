extends: [common/houses.yaml, common/geoscaffold-table-4.yaml]
