"""Trajectories as a mirror shows them. Each is then a new route in a new scene, which is harder to learn by heart."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from geoscaffold.data.sides import swap_sides
from geoscaffold.data.trajectories import Trajectories, Trajectory
from geoscaffold.rig import Action

ACTIONS = np.array([Action.STOP, Action.FORWARD, Action.RIGHT, Action.LEFT])


class Mirrored(Trajectories):
    """The world's X changes sign. A walk stays as it is if `swap_sides` is unsure of one of its instructions."""

    def __init__(self, source: Trajectories) -> None:
        self.source, self.path, self.rig = source, source.path, source.rig
        self.splits, self.targets = source.splits, source.targets
        self.lengths, self.instruction_counts = source.lengths, source.instruction_counts
        self._swapped: dict[int, tuple[str, ...]] = {}

    def _instructions(self, index: int) -> tuple[str, ...]:
        """Empty for a walk that is not mirrored."""
        if index not in self._swapped:
            swapped = [swap_sides(text) for text in self.source[index].instructions]
            self._swapped[index] = () if None in swapped else tuple(filter(None, swapped))
        return self._swapped[index]

    def _columns(self, index: int) -> slice:
        return slice(None, None, -1 if self._instructions(index) else 1)

    def __getitem__(self, index: int) -> Trajectory:
        walk = self.source[index]
        if not (instructions := self._instructions(index)):
            return walk
        return replace(walk, instructions=instructions, actions=ACTIONS[walk.actions], labels=ACTIONS[walk.labels])

    def rgb(self, index: int, steps: Sequence[int]) -> list[np.ndarray]:
        return [frame[:, self._columns(index)] for frame in self.source.rgb(index, steps)]

    def target(self, name: str, index: int, steps: Sequence[int]) -> list[np.ndarray | None]:
        maps = self.source.target(name, index, steps)
        return [None if values is None else values[:, self._columns(index)] for values in maps]

    def poses(self, index: int) -> np.ndarray | None:
        poses = self.source.poses(index)
        return poses * (-1, 1, 1, -1) if poses is not None and self._instructions(index) else poses

    def verify(self) -> None:
        self.source.verify()
