title: "The states that the heads read (GeoScaffold, Table 5)"
rows: [image-states, action-states, full, no-reconstruction]
against: full
