"""The two LightningModules, their optimiser and their checkpoints."""
