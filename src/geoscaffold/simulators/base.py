"""What the rollout loop asks of a simulator."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from geoscaffold.data.episodes import Episode, Point
from geoscaffold.rig import Action, Rig


class EpisodeError(RuntimeError):
    """This episode cannot go on, for a reason that a retry would not change. Other episodes can."""


class SimulatorCrash(EpisodeError):
    """The simulator died or hung. It restarts at the next `reset`, so the episode is worth another try."""


@dataclass(frozen=True)
class Observation:
    rgb: np.ndarray  # (height, width, 3) uint8
    position: Point
    yaw: float
    distance: float  # geodesic, to the goal; infinite if unreachable or if the episode has none
    collided: bool = False
    targets: dict[str, np.ndarray] = field(default_factory=dict)  # as `Trajectories.target`; unknown ones are absent


@dataclass(frozen=True)
class FloorPlan:
    """Where the agent can stand, seen from above. Rows run along +Z and columns along +X."""

    free: np.ndarray  # (rows, columns) bool
    origin: tuple[float, float]  # x and z of the first cell's corner
    cell: float  # metres


class Simulator(ABC):
    """One agent in one scene at a time. With `targets`, observations carry the geometric targets that it knows."""

    concurrent = False  # whether stepping several of these from threads saves time

    def __init__(self, scenes: Path, rig: Rig, targets: bool = False) -> None:
        self.scenes, self.rig, self.targets = scenes, rig, targets

    @abstractmethod
    def reset(self, episode: Episode) -> Observation: ...

    @abstractmethod
    def step(self, action: Action) -> Observation: ...

    @abstractmethod
    def distance(self, start: Point, end: Point) -> float:
        """Geodesic distance in the current scene; infinite if there is no route."""

    @abstractmethod
    def expert(self, target: Point, radius: float) -> Action:
        """The next action of the shortest way to `target`, or STOP within `radius` of it.

        Raises `EpisodeError` if it finds no way.
        """

    @abstractmethod
    def floor_plan(self) -> FloorPlan:
        """The floor on which the agent stands."""

    @abstractmethod
    def versions(self) -> dict[str, str]:
        """The libraries that decide this simulator's results."""

    def close(self) -> None:  # noqa: B027
        """Release processes and scenes."""
