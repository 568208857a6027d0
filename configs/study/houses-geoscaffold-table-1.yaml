extends: [common/houses.yaml, common/geoscaffold-table-1.yaml]
# The extra data is the first run's DAgger walks on a quarter of the same routes.
columns: [seen, unseen]
