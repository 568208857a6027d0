"""The expert: which action follows the shortest way to a point, with room to spare.

Its aim depends on the position alone, so it never undoes a turn, and it can take over at any pose.
"""

import cmath
import math
from functools import lru_cache
from itertools import pairwise

from geoscaffold.rig import Action, Rig
from geoscaffold.simulators.base import EpisodeError
from geoscaffold.simulators.embedded.floor import Floor
from geoscaffold.simulators.embedded.region import length

LOOK_AHEAD = 0.6  # metres along the path
TOLERANCE = 0.8  # of a turn; over a half, so that a bearing between two headings does not cause a zigzag


def heading(yaw: float) -> complex:
    return complex(-math.sin(yaw), -math.cos(yaw))


def steer(floor: Floor, rig: Rig, here: complex, yaw: float, target: complex) -> Action:
    turn = math.radians(rig.turn_angle)
    aim = _aim(floor, here, target)
    error = cmath.phase(heading(yaw) / (aim - here))  # positive if the aim is on the left

    def clear(turns: int) -> bool:
        return floor.free.sees(here, here + rig.forward_step * heading(yaw + turns * turn))

    if abs(error) <= TOLERANCE * turn and clear(0):
        return Action.FORWARD
    turns = round(error / turn)
    if not clear(turns):
        turns = _squeeze(floor, rig, here, yaw, target)
    return Action.FORWARD if turns == 0 else Action.LEFT if turns > 0 else Action.RIGHT


@lru_cache(maxsize=16)
def _aim(floor: Floor, here: complex, target: complex) -> complex:
    """A point in sight, a little way along the path."""
    path = _roomy_path(floor, here, target) or floor.free.path(here, target)
    if path is None:
        raise EpisodeError("The expert finds no way to its target on this floor.")
    aim, left = path[-1], LOOK_AHEAD
    for a, b in pairwise(path):
        if abs(b - a) > left:
            aim = a + (b - a) * left / abs(b - a)
            break
        left -= abs(b - a)
    if aim != here and floor.free.sees(here, aim):
        return aim
    return next((point for point in floor.free.path(here, aim) or [] if abs(point - here) > 0.01), target)


def _roomy_path(floor: Floor, here: complex, target: complex) -> list[complex] | None:
    """The path that keeps a margin, from its nearest point; None if either end is in a nook far from it."""
    if floor.roomy.shape.is_empty or (abs(target - here) < LOOK_AHEAD and floor.free.sees(here, target)):
        return None
    entry, way_out = floor.roomy.nearest(here), _way_out(floor, target)
    if way_out is None or not floor.free.sees(here, entry):
        return None
    if way_out[0] != target and length(floor.free.path(here, target)) < length(way_out) + LOOK_AHEAD:
        return None
    path = floor.roomy.path(entry, way_out[0])
    return path and path + way_out[1:]


@lru_cache(maxsize=16)
def _way_out(floor: Floor, target: complex) -> list[complex] | None:
    """The last stretch, from the roomy region to a target that may lie beside a wall."""
    return floor.free.path(floor.roomy.nearest(target), target)


def _squeeze(floor: Floor, rig: Rig, here: complex, yaw: float, target: complex) -> int:
    """Beside an obstacle, try every heading: the number of left turns to the one whose step gains most."""
    half = int(180 // rig.turn_angle)

    def remaining(turns: int) -> float:
        end = here + rig.forward_step * heading(yaw + math.radians(turns * rig.turn_angle))
        reached = floor.free.move(here, end, rig.sliding)
        if abs(reached - here) < 0.01:
            return math.inf
        return round(length(floor.free.path(reached, target)) + abs(reached - end) / 2, 4)

    return min(sorted(range(-half, half + 1), key=abs), key=remaining)
