title: "Depth alone: representation and losses (GeoScaffold, Table 4)"
rows: [depth-only, depth-reconstruction-loss, depth-token-loss, depth-vae, depth-pixels]
