extends: [common/houses.yaml, common/geoscaffold-table-6.yaml]
