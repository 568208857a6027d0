"""Drawing episodes in a house, and having the expert walk them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations, pairwise
from pathlib import Path
from random import Random

import numpy as np
import shapely

from geoscaffold.data.episodes import Episode, Point
from geoscaffold.rig import Action, Rig
from geoscaffold.simulators.embedded import EmbeddedSimulator
from geoscaffold.simulators.embedded.steering import heading
from geoscaffold.simulators.expert import RouteExpert
from geoscaffold.simulators.houses.catalogue import SHAPES
from geoscaffold.simulators.houses.instructions import Speaker, bearing, legs
from geoscaffold.simulators.houses.layout import HALLWAY, Furniture, House, Room

STANDING_HEIGHT = 0.2  # where Habitat's default navmesh lies, so that the camera is as high in both simulators
STAND_OFF = 0.6  # from a landmark's front to its goal
START_CLEARANCE, ROUTE_CLEARANCE = 0.4, 0.22
LONG_RADIUS, LONG_LENGTH = 3.0, (5.0, 12.0)
SHORT_RADIUS, SHORT_LENGTH = 1.0, 2.5
NEAR_VIEW = 55  # degrees either side of the heading; the camera sees 39.5
RIVAL_GAP = 1.3  # between landmarks' goals, so that the expert's stop at one is a failure for the others
SAME_START = 0.3
MAX_STEPS = 200
TRIES = 20_000


@dataclass(frozen=True)
class Route:
    episode: Episode
    landmark: str
    distance: float
    actions: list[int]
    locations: list[Point]


class RouteMaker:
    def __init__(self, house: House, scene: Path, random: Random) -> None:
        self.house, self.scene, self.random = house, scene, random
        self.speaker = Speaker(house, random)
        self.simulator = EmbeddedSimulator(scene.parent, Rig(width=1, height=1))  # only the motion matters
        self.rooms = [room for room in house.rooms if room.kind != HALLWAY]
        self.goals = [piece for piece in house.furniture if not SHAPES[piece.kind].freestanding]
        self.simulator.reset(Episode("", scene.name, "", _point(house.doors[0].opening.centre), 0))

    def make(self, kind: str, avoid: Sequence[Route] = ()) -> Route | None:
        """A `long` or `short` route unlike those in `avoid`; None if the house seems to have none."""
        for _ in range(TRIES):
            room = self.random.choice(self.rooms)
            floor = room.floor.grown(-START_CLEARANCE)
            x, z = self.random.uniform(floor.x0, floor.x1), self.random.uniform(floor.z0, floor.z1)
            start, yaw = complex(round(x, 3), round(z, 3)), self.random.uniform(-math.pi, math.pi)
            goal = self.random.choice(self.goals) if kind == "long" else self._among_rivals(room, start, yaw)
            if goal is None or self._clearance(room, start) < START_CLEARANCE:
                continue
            if any(r.landmark == goal.name and abs(_flat(r.episode.start) - start) < SAME_START for r in avoid):
                continue
            if route := (self._long if kind == "long" else self._short)(room, start, yaw, goal):
                return route
        return None

    def _long(self, room: Room, start: complex, yaw: float, goal: Furniture) -> Route | None:
        ends = _point(start), _point(goal.in_front(STAND_OFF))
        if goal.room == room.kind or not LONG_LENGTH[0] <= self.simulator.distance(*ends) <= LONG_LENGTH[1]:
            return None
        corners = [_flat(point) for point in self.simulator.route(*ends)]
        dense = [p for a, b in pairwise(corners) for p in np.linspace(a, b, 2 + int(abs(b - a) / 0.5)).tolist()]
        rooms = [room for room, _ in legs(self.house, dense)]
        if not rooms or len(set(rooms)) < len(rooms):
            return None
        doors = [self.house.door(a, b) for a, b in pairwise(rooms)]
        route = self._walk([start, *(door.opening.centre for door in doors)], yaw, goal, LONG_RADIUS, rooms)
        return route and _said(route, self.speaker.route([*map(_flat, route.locations)], heading(yaw), goal))

    def _short(self, room: Room, start: complex, yaw: float, goal: Furniture) -> Route | None:
        route = self._walk([start], yaw, goal, SHORT_RADIUS, [room])
        return route and _said(route, self.speaker.landmark(start, heading(yaw), goal))

    def _among_rivals(self, room: Room, start: complex, yaw: float) -> Furniture | None:
        """One of three or more landmarks that would each do as the goal, so the pose does not tell which it is."""
        facing = heading(yaw)
        near = [
            piece
            for piece in self.goals
            if piece.room == room.kind
            and abs(bearing(facing, piece.footprint.centre - start)) <= NEAR_VIEW
            and abs(piece.in_front(STAND_OFF) - start) >= SHORT_LENGTH + 0.01
        ]
        if len(near) < 3:
            return None
        rivals = [piece for piece in near if self._in_sight(room, start, piece)]
        apart = [
            trio
            for trio in combinations(rivals, 3)
            if all(abs(a.in_front(STAND_OFF) - b.in_front(STAND_OFF)) >= RIVAL_GAP for a, b in combinations(trio, 2))
        ]
        return self.random.choice(self.random.choice(apart)) if apart else None

    def _in_sight(self, room: Room, start: complex, piece: Furniture) -> bool:
        sight = shapely.LineString([(point.real, point.imag) for point in (start, piece.footprint.centre)])
        tall = [other for other in self.house.furniture_of(room) if other != piece and other.height > 1]
        return not any(sight.intersects(shapely.box(*other.footprint)) for other in tall)

    def _clearance(self, room: Room, point: complex) -> float:
        return min((piece.footprint.distance(point) for piece in self.house.furniture_of(room)), default=math.inf)

    def _walk(self, way: list[complex], yaw: float, goal: Furniture, radius: float, rooms: list[Room]) -> Route | None:
        """The expert's walk, unless it touches anything or strays from `rooms`."""
        path = tuple(map(_point, [*way, goal.in_front(STAND_OFF)]))
        episode = Episode("", self.scene.name, "", path[0], yaw, path[-1], radius, path)
        observation = first = self.simulator.reset(episode)
        expert, actions, locations = RouteExpert(episode), [], [first.position]
        while (action := expert.action(self.simulator, observation)) != Action.STOP:
            observation = self.simulator.step(action)
            actions.append(int(action))
            if observation.collided or len(actions) >= MAX_STEPS:
                return None
            if action == Action.FORWARD:
                locations.append(observation.position)
        walked = legs(self.house, [*map(_flat, locations)])
        if [room for room, _ in walked] != rooms:
            return None
        if any(self._clearance(room, point) < ROUTE_CLEARANCE for room, points in walked for point in points):
            return None
        return Route(episode, goal.name, first.distance, [*actions, int(Action.STOP)], locations)


def _said(route: Route, instruction: str) -> Route:
    return replace(route, episode=replace(route.episode, instruction=instruction))


def _point(flat: complex) -> Point:
    return round(flat.real, 3), STANDING_HEIGHT, round(flat.imag, 3)


def _flat(point: Point) -> complex:
    return complex(point[0], point[2])
