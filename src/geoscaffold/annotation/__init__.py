"""Adding geometric targets to trajectories that lack them."""
