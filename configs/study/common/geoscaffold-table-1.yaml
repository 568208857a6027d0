title: "Training data (GeoScaffold, Table 1)"
rows: [full, extra-data]
