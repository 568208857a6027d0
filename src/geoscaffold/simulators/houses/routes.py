"""Drawing episodes in a house, and having the expert walk them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations, pairwise
from pathlib import Path
from random import Random

import shapely

from geoscaffold.data.episodes import Episode, Point
from geoscaffold.rig import Action, Rig
from geoscaffold.simulators.embedded import EmbeddedSimulator
from geoscaffold.simulators.embedded.steering import heading
from geoscaffold.simulators.expert import RouteExpert
from geoscaffold.simulators.houses.instructions import Speaker, bearing, legs
from geoscaffold.simulators.houses.layout import HALLWAY, Furniture, House, Room

STANDING_HEIGHT = 0.2  # where Habitat's default navmesh lies, so that the camera is as high in both simulators
STAND_OFF = 0.55  # a goal lies this far short of its landmark, which so stays in view until the stop
START_CLEARANCE, GOAL_CLEARANCE, ROUTE_CLEARANCE = 0.4, 0.3, 0.22
LONG_RADIUS, LONG_LENGTH = 3.0, (5.0, 12.0)
SHORT_RADIUS, SHORT_LENGTH = 1.0, 2.5
NEAR_VIEW = 55  # degrees either side of the heading; the camera sees 39.5
RIVAL_GAP = 1.3  # between landmarks' goals, so that the expert's stop at one is a failure for the others
SAME_START = 0.3
MAX_STEPS = 200
TRIES = 5000


@dataclass(frozen=True)
class Route:
    episode: Episode
    landmark: str
    distance: float
    actions: list[int]
    locations: list[Point]

    def repeats(self, other: "Route") -> bool:
        return self.landmark == other.landmark and math.dist(self.episode.start, other.episode.start) < SAME_START


class RouteMaker:
    def __init__(self, house: House, scene: Path, random: Random) -> None:
        self.house, self.scene, self.random = house, scene, random
        self.speaker = Speaker(house, random)
        self.simulator = EmbeddedSimulator(scene.parent, Rig(width=1, height=1))  # only the motion matters
        self.starts = [(room, room.floor.grown(-START_CLEARANCE)) for room in house.rooms if room.kind != HALLWAY]
        self.simulator.reset(Episode("", scene.name, "", standing(house.doors[0].opening.centre), 0))

    def make(self, kind: str, avoid: Sequence[Route] = ()) -> Route | None:
        """A `long` or `short` route unlike those in `avoid`; None if the house seems to have none."""
        for _ in range(TRIES):
            room, floor = self.random.choice(self.starts)
            x, z = self.random.uniform(floor.x0, floor.x1), self.random.uniform(floor.z0, floor.z1)
            start = complex(round(x, 3), round(z, 3))
            if self._clearance(room, start) < START_CLEARANCE:
                continue
            route = self._long(room, start) if kind == "long" else self._short(room, start)
            if route and not any(route.repeats(other) for other in avoid):
                return route
        return None

    def _long(self, room: Room, start: complex) -> Route | None:
        landmark = self.random.choice(self.house.furniture)
        centre = landmark.footprint.centre
        if landmark.room == room.kind or abs(centre - start) > LONG_LENGTH[1] + 1:
            return None
        front = landmark.beside(centre + complex(*landmark.facing), STAND_OFF)
        corners = [flat(point) for point in self.simulator.route(standing(start), standing(front))]
        steps = ((a, b, 1 + int(abs(b - a) / 0.25)) for a, b in pairwise(corners))
        rooms = [room for room, _ in legs(self.house, [a + (b - a) * i / n for a, b, n in steps for i in range(n)])]
        if not rooms or rooms[-1].kind != landmark.room:
            return None
        doors = [self.house.door(a, b).opening.centre for a, b in pairwise(rooms)]
        goal = landmark.beside(doors[-1], STAND_OFF)
        if abs(doors[-1] - centre) < abs(goal - centre) + 1 or not self._has_room(rooms[-1], goal):
            return None
        if not LONG_LENGTH[0] <= self.simulator.distance(standing(start), standing(goal)) <= LONG_LENGTH[1]:
            return None
        yaw = self.random.uniform(-math.pi, math.pi)
        route = self._walk([start, *doors, goal], yaw, landmark, LONG_RADIUS, rooms)
        return route and _said(route, self.speaker.route([*map(flat, route.locations)], heading(yaw), landmark))

    def _short(self, room: Room, start: complex) -> Route | None:
        """Three landmarks that would each do, then a heading, and only then which one: the pose cannot tell."""
        goals = [(piece, piece.beside(start, STAND_OFF)) for piece in self.house.furniture_of(room)]
        goals = [(piece, goal) for piece, goal in goals if abs(goal - start) > SHORT_LENGTH + 0.01]
        trios = [
            trio
            for trio in combinations(goals, 3)
            if all(abs(a - b) >= RIVAL_GAP for (_, a), (_, b) in combinations(trio, 2))
        ]
        if not trios:
            return None
        trio = self.random.choice(trios)
        first = bearing(heading(0), trio[0][1] - start)
        angles = [first + bearing(trio[0][1] - start, goal - start) for _, goal in trio]
        least, most = max(angles) - NEAR_VIEW, min(angles) + NEAR_VIEW
        if least > most or not all(self._has_room(room, at) and self._in_sight(room, start, p) for p, at in trio):
            return None
        yaw = math.radians(self.random.uniform(least, most))
        landmark, goal = self.random.choice(trio)
        route = self._walk([start, goal], yaw, landmark, SHORT_RADIUS, [room])
        return route and _said(route, self.speaker.landmark(start, heading(yaw), landmark))

    def _has_room(self, room: Room, goal: complex) -> bool:
        return room.floor.grown(-GOAL_CLEARANCE).distance(goal) == 0 and self._clearance(room, goal) >= GOAL_CLEARANCE

    def _in_sight(self, room: Room, start: complex, piece: Furniture) -> bool:
        sight = shapely.LineString([(point.real, point.imag) for point in (start, piece.footprint.centre)])
        tall = [other for other in self.house.furniture_of(room) if other != piece and other.height > 1]
        return not any(sight.intersects(shapely.box(*other.footprint)) for other in tall)

    def _clearance(self, room: Room, point: complex) -> float:
        return min((piece.footprint.distance(point) for piece in self.house.furniture_of(room)), default=math.inf)

    def _walk(self, way: list[complex], yaw: float, piece: Furniture, radius: float, rooms: list[Room]) -> Route | None:
        """The expert's walk, unless it touches anything or strays from `rooms`."""
        path = tuple(map(standing, way))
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
        walked = legs(self.house, [*map(flat, locations)])
        if [room for room, _ in walked] != rooms:
            return None
        if any(self._clearance(room, point) < ROUTE_CLEARANCE for room, points in walked for point in points):
            return None
        return Route(episode, piece.name, first.distance, [*actions, int(Action.STOP)], locations)


def _said(route: Route, instruction: str) -> Route:
    return replace(route, episode=replace(route.episode, instruction=instruction))


def standing(point: complex) -> Point:
    return round(point.real, 3), STANDING_HEIGHT, round(point.imag, 3)


def flat(point: Point) -> complex:
    return complex(point[0], point[2])
