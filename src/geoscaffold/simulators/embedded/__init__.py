"""A simulator for single-floor meshes that needs nothing but pip, in Habitat's conventions."""

from geoscaffold.simulators.embedded.simulator import EmbeddedSimulator

__all__ = ["EmbeddedSimulator"]
