"""Habitat, in a worker process that may use another interpreter."""

from geoscaffold.simulators.habitat.simulator import HabitatSimulator

__all__ = ["HabitatSimulator"]
