"""The embedded simulator."""

import math
from functools import lru_cache
from importlib.metadata import version
from pathlib import Path

import numpy as np
import shapely

from geoscaffold.data.episodes import Episode, Point
from geoscaffold.errors import InputError, choose
from geoscaffold.rig import Action, Rig
from geoscaffold.simulators.base import EpisodeError, FloorPlan, Observation, Simulator
from geoscaffold.simulators.embedded.camera import Camera
from geoscaffold.simulators.embedded.floor import CLIMB, HOVER, Floor, find_level
from geoscaffold.simulators.embedded.mesh import TO_WORLD, Mesh
from geoscaffold.simulators.embedded.region import length
from geoscaffold.simulators.embedded.steering import heading, steer

KEPT_SCENES = 8
SNAP = 1.0  # how far from free floor a start or a goal may lie
PLAN_CELL = 0.05
LOWEST_CEILING = 1.8  # a camera may look over anything lower
UP = np.array([[0, 1, 0]], np.float32)
SMALLEST_ROOM = 1.0  # square metres; a smaller island is the hollow inside of some furniture


@lru_cache(maxsize=KEPT_SCENES)
def _mesh(path: Path, up: str, _stamp: tuple[int, int]) -> Mesh:
    return Mesh(path, up)


_level = lru_cache(maxsize=KEPT_SCENES)(find_level)
_floor = lru_cache(maxsize=KEPT_SCENES)(Floor)


class EmbeddedSimulator(Simulator):
    """Walks one floor of any mesh. `up` is the files' vertical axis: "z" as Habitat assumes, or "y"."""

    def __init__(self, scenes: Path, rig: Rig, targets: bool = False, up: str = "z") -> None:
        super().__init__(Path(scenes), rig, targets)
        choose("up axis", up, TO_WORLD)
        self.up = up
        self._camera = Camera(rig)

    def reset(self, episode: Episode) -> Observation:
        path = self.scenes / episode.scene
        if not path.is_file():
            raise InputError(f"{path}: no such scene, for episode {episode.id}.")
        status = path.stat()
        self._mesh = _mesh(path, self.up, (status.st_mtime_ns, status.st_size))
        self._y, self._yaw = episode.start[1], episode.yaw
        route = [*episode.reference_path, *([episode.goal] if episode.goal else [])]
        climb = max((abs(point[1] - self._y) for point in route), default=0)
        if climb > CLIMB + HOVER:
            raise InputError(
                f"{path}: episode {episode.id} changes height by {climb:.1f} m, and the embedded simulator walks "
                "one floor only. Use Habitat (--simulator habitat)."
            )
        level = _level(self._mesh, self._y)
        if level is not None:
            self._floor = _floor(self._mesh, level, self.rig.agent_radius, self.rig.agent_height)
        footing = None if level is None else self._snap(episode.start)
        if footing is None:  # no floor at this height points to the options, and a start off it to this episode alone
            raise (InputError if level is None else EpisodeError)(
                f"{path}: episode {episode.id} starts at {episode.start}, where there is no free, level floor with "
                f"{self.up.upper()} up. Check --up and that the mesh is in metres; for stairs and ramps, use Habitat."
            )
        self._require_headroom(episode)
        self._goal = episode.goal and self._snap(episode.goal)
        self._stand(complex(episode.start[0], episode.start[2]), footing)
        return self._observe()

    def step(self, action: Action) -> Observation:
        action, collided = Action(action), False
        if action == Action.FORWARD:
            start = self._position
            end = self._floor.free.move(
                self._footing, start + self.rig.forward_step * heading(self._yaw), self.rig.sliding
            )
            collided = abs(end - start) ** 2 + 1e-5 < self.rig.forward_step**2
            if abs(end - start) > 1e-6:
                self._stand(end, end)
        elif action != Action.STOP:
            turn = math.radians(self.rig.turn_angle)
            self._yaw = math.remainder(self._yaw + (turn if action == Action.LEFT else -turn), math.tau)
        return self._observe(collided)

    def distance(self, start: Point, end: Point) -> float:
        return length(self._path(self._snap(start), self._snap(end)))

    def route(self, start: Point, end: Point) -> list[Point]:
        """The corners of the shortest path that keeps the expert's margin; empty if there is none."""
        roomy = self._floor.roomy
        if roomy.shape.is_empty:
            return []
        path = roomy.path(roomy.nearest(complex(start[0], start[2])), roomy.nearest(complex(end[0], end[2])))
        return [(point.real, self._y, point.imag) for point in path or []]

    def expert(self, target: Point, radius: float) -> Action:
        aim = self._snap(target)
        if aim is None:
            raise EpisodeError(f"The expert's target {target} is not on this floor.")
        radius = max(radius, 0.55 * self.rig.forward_step)  # any nearer, and a step would only overshoot
        if abs(aim - self._footing) < radius and length(self._path(self._footing, aim)) < radius:
            return Action.STOP
        return steer(self._floor, self.rig, self._footing, self._yaw, aim)

    def floor_plan(self) -> FloorPlan:
        parts = shapely.get_parts(self._floor.free.shape)
        own = shapely.intersects_xy(parts, self._footing.real, self._footing.imag)
        shape = shapely.multipolygons(parts[own | (shapely.area(parts) > SMALLEST_ROOM)])
        left, top, right, bottom = shape.bounds
        x, z = (np.arange(low + PLAN_CELL / 2, high, PLAN_CELL) for low, high in ((left, right), (top, bottom)))
        return FloorPlan(shapely.contains_xy(shape, x[None], z[:, None]), (left, top), PLAN_CELL)

    def versions(self) -> dict[str, str]:
        return {name: version(name) for name in ("embreex", "shapely", "trimesh")}

    def _require_headroom(self, episode: Episode) -> None:
        x, y, z = episode.start
        lowest = self._floor.level + LOWEST_CEILING
        room = lowest + float(self._mesh.caster.reach((x, lowest, z), UP)[0]) - y
        if room <= self.rig.camera_height:
            raise InputError(
                f"{self._mesh.path}: the ceiling is {room:.2f} m above the start of episode {episode.id}, so a "
                f"camera_height of {self.rig.camera_height:g} m is outside the room. Lower it in --rig."
            )

    def _snap(self, point: Point) -> complex | None:
        """The nearest place to stand, if there is one close by."""
        if not -2 * CLIMB < point[1] - self._floor.level < HOVER + 0.1 or self._floor.free.shape.is_empty:
            return None
        flat = complex(point[0], point[2])
        nearest = self._floor.free.nearest(flat)
        return nearest if abs(nearest - flat) <= SNAP else None

    def _path(self, start: complex | None, end: complex | None) -> list[complex] | None:
        return None if start is None or end is None else self._floor.free.path(start, end)

    def _stand(self, position: complex, footing: complex) -> None:
        """The two differ only at a start that is nearer to a wall than the agent's radius, as Habitat's can be."""
        self._position, self._footing = position, footing
        self._distance = length(self._path(footing, self._goal))

    def _observe(self, collided: bool = False) -> Observation:
        position = (self._position.real, self._y, self._position.imag)
        rgb, targets = self._camera.view(self._mesh, position, self._yaw, self._floor if self.targets else None)
        return Observation(rgb, position, self._yaw, self._distance, collided, targets)
