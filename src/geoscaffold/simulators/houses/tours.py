"""A walk through one to three rooms, with a look around each."""

import math
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from random import Random

import numpy as np
import shapely

from geoscaffold.frames import spaced, write_video
from geoscaffold.simulators.houses.instructions import legs
from geoscaffold.simulators.houses.layout import HALLWAY, Furniture, Room
from geoscaffold.simulators.houses.routes import flat, standing
from geoscaffold.simulators.houses.sight import Eye, Pose, yaw_of

MOST_ROOMS = 3
STRIDE, TURN = 0.4, math.radians(20)  # the most from one frame to the next
FRAMES_PER_SECOND = 6
SAMPLED = 32  # VSI-Bench's usual number of frames
CLEARANCE = 0.5


@dataclass(frozen=True)
class Tour:
    poses: list[Pose]
    rooms: list[Room]  # without the hallway
    # The furniture of those rooms that is clear in a sampled frame: the first frame with any of it, and that frame.
    seen: dict[Furniture, tuple[int, int]]

    def film(self, eye: Eye, path: Path) -> None:
        with write_video(path, eye.rig.width, eye.rig.height, FRAMES_PER_SECOND) as add:
            for pose in self.poses:
                add(eye.picture(pose))


def draw_tour(eye: Eye, random: Random) -> Tour:
    spots = {room: _draw_spot(eye, room, random) for room in eye.house.rooms if room.kind != HALLWAY}
    rooms = [random.choice(list(spots))]
    poses = [(spots[rooms[0]], random.uniform(-math.pi, math.pi))]
    _turn(poses, random.choice([-1, 1]) * math.tau)
    for _ in range(random.randrange(MOST_ROOMS)):
        ways = {room: _way(eye, poses[-1][0], spot) for room, spot in spots.items() if room not in rooms}
        room = min(ways, key=lambda room: len(ways[room]) or math.inf)
        if {passed for passed, _ in legs(eye.house, ways[room]) if passed in spots} - {*rooms} != {room}:
            break
        for start, end in pairwise(ways[room]):
            _turn(poses, math.remainder(yaw_of(end - start) - poses[-1][1], math.tau), stop=False)
            poses.append((end, yaw_of(end - start)))
        _turn(poses, random.choice([-1, 1]) * math.tau)
        rooms.append(room)

    sampled, kinds = spaced(len(poses), SAMPLED), [room.kind for room in rooms]
    glimpsed: dict[Furniture, int] = {}
    seen: dict[Furniture, tuple[int, int]] = {}
    for index, view in enumerate(map(eye.view, poses)):
        for piece in view.glimpsed:
            glimpsed.setdefault(piece, index)
            if index in sampled and piece in view.clear and piece.room in kinds:
                seen.setdefault(piece, (glimpsed[piece], index))
    return Tour(poses, rooms, seen)


def _draw_spot(eye: Eye, room: Room, random: Random) -> complex:
    """Near the middle, unless a table stands there."""
    reach = 0.4
    while True:
        spot = room.floor.centre + reach * complex(random.uniform(-1, 1), random.uniform(-1, 1))
        if eye.is_free(room, spot, CLEARANCE):
            return spot
        reach = min(reach + 0.05, abs(room.floor.size) / 2)


def _way(eye: Eye, start: complex, end: complex) -> list[complex]:
    """The expert's path, in equal strides."""
    corners = [flat(point) for point in eye.simulator.route(standing(start), standing(end))]
    if not corners:
        return []
    line = shapely.LineString([(corner.real, corner.imag) for corner in corners])
    stops = line.interpolate(np.linspace(0, line.length, 1 + math.ceil(line.length / STRIDE)))
    return [complex(x, z) for x, z in shapely.get_coordinates(stops).tolist()]


def _turn(poses: list[Pose], angle: float, stop: bool = True) -> None:
    """Turn on the spot. Without `stop`, the last part of the turn is left to the next stride."""
    (point, yaw), steps = poses[-1], math.ceil(abs(angle) / TURN - 1e-9)
    poses += [(point, yaw + angle * step / steps) for step in range(1, steps + stop)]
