extends: [common/houses.yaml, common/geoscaffold-table-5.yaml]
