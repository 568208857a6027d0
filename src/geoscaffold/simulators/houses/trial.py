"""A generated house to try a policy in. It needs the `houses` extra."""

from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

import numpy as np

from geoscaffold.rig import Action, Rig
from geoscaffold.simulators.base import Observation
from geoscaffold.simulators.embedded import EmbeddedSimulator
from geoscaffold.simulators.houses.model import write_scene
from geoscaffold.simulators.houses.plan import draw_house
from geoscaffold.simulators.houses.routes import RouteMaker


class TrialHouse:
    """One house and one route in it. Its seed is of another form than any of `geoscaffold houses`, so it is unseen."""

    def __init__(self, number: int, routes: str, rig: Rig) -> None:
        self._folder = TemporaryDirectory(prefix="geoscaffold-house-")
        scene = Path(self._folder.name, "house.glb")
        for attempt in count():  # now and then a house has no route of this kind
            random = Random(f"trial {number} {attempt}")
            house = draw_house(random)
            write_scene(house, scene)
            if route := RouteMaker(house, scene, random).make(routes):
                self.route = route
                break
        self._simulator = EmbeddedSimulator(scene.parent, rig)
        self._actions: list[int] = []
        self._seen = self._simulator.reset(self.route.episode)
        self.plan = self._simulator.floor_plan()

    def after(self, actions: Sequence[int]) -> Observation:
        """What the agent sees after these actions. One more than last time costs one step."""
        if list(actions[: len(self._actions)]) != self._actions:
            self._actions, self._seen = [], self._simulator.reset(self.route.episode)
        for action in actions[len(self._actions) :]:
            self._seen = self._simulator.step(Action(action))
            self._actions.append(action)
        return self._seen

    def expert_frames(self) -> Iterator[np.ndarray]:
        for step in range(len(self.route.actions)):
            yield self.after(self.route.actions[:step]).rgb
