"""Recording trajectories from the expert, or from a policy that the expert corrects."""
