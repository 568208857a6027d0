"""GeoScaffold: query tokens whose states learn to reconstruct depth, connectivity and traversability."""
