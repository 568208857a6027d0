"""Episodes, trajectories, their targets, and the loaders that feed training."""
