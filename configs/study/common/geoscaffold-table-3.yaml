title: "Supervision targets (GeoScaffold, Table 3)"
rows: [full, no-depth, no-traversability, no-connectivity]
