"""Worlds to walk in: the embedded simulator, Habitat, and the generator of houses."""
