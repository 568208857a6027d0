title: "The queries' attention mask (GeoScaffold, Table 6)"
rows: [full, blocked, causal, causal-reversed]
