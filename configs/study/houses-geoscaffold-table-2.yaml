extends: [common/houses.yaml, common/geoscaffold-table-2.yaml]
