"""What actions and positions show of the angles that their files do not state: the turn, and the start heading."""

import cmath
import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice

import numpy as np

from geoscaffold.data.episodes import Episode, GroundTruth
from geoscaffold.rig import Action

SAMPLE = 200  # walks from which a turn is measured
FULL_STEP = 0.0005  # metres; a step of any other length met a wall, and may have slid along it
AGREEMENT, TOLERANCE = math.radians(0.5), math.radians(5)  # among a path's steps, and with its episode
ARRIVAL = 1.0  # metres from the goal, for a walk that is followed with no walls


def other_headings(truth: Mapping[str, GroundTruth], episodes: Sequence[Episode]) -> str | None:
    """Sentences about the episodes that start at another heading than their ground truth's moves do, if any."""
    stride, turn = _step_sizes(islice(truth.values(), SAMPLE))
    gaps = {}
    for episode in episodes:
        if found := _start_heading(truth[episode.id], stride, turn):
            heading, doubt = found
            if (gap := abs(math.remainder(heading - episode.yaw, math.tau))) > TOLERANCE + doubt:
                gaps[episode.id] = math.degrees(gap)
    if not gaps:
        return None
    first, gap = next(iter(gaps.items()))
    return (
        f"Its moves begin at another start heading in {len(gaps):,} of {len(episodes):,} episodes, such as episode "
        f"{first}, by {gap:.0f} degrees. R2R-CE v1-2 and v1-3 differ in this way: take both files from one version."
    )


def arriving_turn(walks: Sequence[tuple[Episode, bytes]], angles: Iterable[float], stride: float) -> float | None:
    """The one of these turn `angles`, in degrees, with which clearly most walks' actions end at their goals."""
    sample = walks[:: 1 + len(walks) // SAMPLE]
    arrivals = {angle: np.array([_arrives(*walk, angle, stride) for walk in sample], bool) for angle in angles}
    best = max(arrivals, key=lambda angle: arrivals[angle].sum())
    ours, others = arrivals.pop(best), arrivals.values()
    # A straight walk arrives with any angle, so only those that tell two apart count.
    clear = all((ours & ~theirs).sum() > 3 * (theirs & ~ours).sum() for theirs in others)
    return best if clear and ours.mean() > 0.25 else None


def _arrives(episode: Episode, actions: bytes, angle: float, stride: float) -> bool:
    if episode.goal is None:
        return False
    yaws = episode.yaw + math.radians(angle) * _left_turns(list(actions))
    return abs(stride * np.exp(1j * yaws).sum() - _flat(np.subtract(episode.goal, episode.start))) < ARRIVAL


def _flat(offsets: np.ndarray) -> np.ndarray:
    """Seen from above, as complex numbers whose angle is the yaw that faces along them."""
    return -offsets[..., 2] - 1j * offsets[..., 0]


def _left_turns(actions: Sequence[int]) -> np.ndarray:
    """Left turns less right ones, from the start to each forward step."""
    taken = np.array(actions, int)
    return np.cumsum((taken == Action.LEFT).astype(int) - (taken == Action.RIGHT))[taken == Action.FORWARD]


def _steps(record: GroundTruth) -> tuple[np.ndarray, np.ndarray]:
    """Each forward step and the turns before it; none if the locations are not one for each such step."""
    steps, turns = _flat(np.diff(record.locations, axis=0)), _left_turns(record.actions)
    return (steps, turns) if len(steps) == len(turns) else (steps[:0], turns[:0])


def _step_sizes(records: Iterable[GroundTruth]) -> tuple[float, float | None]:
    """The metres of a forward step, and the radians of a turn if any path turns on its way."""
    walks = list(map(_steps, records))
    lengths = sorted(abs(step) for steps, _ in walks for step in steps)
    stride = lengths[int(0.9 * (len(lengths) - 1))] if lengths else math.inf  # walls shorten many, and lengthen few
    angles = []
    for steps, turns in walks:
        full = abs(abs(steps) - stride) < FULL_STEP
        steps, between = steps[full], np.diff(turns[full])
        few = np.isin(abs(between), (1, 2, 3))  # more might add up to over half a circle
        angles += (np.angle(steps[1:] * steps[:-1].conj())[few] / between[few]).tolist()
    return stride, float(np.median(angles)) if angles else None


def _start_heading(record: GroundTruth, stride: float, turn: float | None) -> tuple[float, float] | None:
    """The heading, and how far rounded locations may have put it off, in radians.

    Each step, less the turns before it, points along the start heading. There is no result unless most agree on it.
    """
    steps, turns = _steps(record)
    usable = (abs(abs(steps) - stride) < FULL_STEP) & ((turns == 0) | (turn is not None))
    if usable.sum() < 3:
        return None
    unturned = steps[usable] * np.exp(-1j * (turn or 0) * turns[usable])
    middle = complex(np.median(unturned.real), np.median(unturned.imag))
    agreeing = abs(unturned - middle) < AGREEMENT * stride
    if agreeing.mean() <= 0.5:
        return None
    places = next((places for places in (1, 2, 3) if (record.locations.round(places) == record.locations).all()), 9)
    return cmath.phase(middle), 3 * 0.1**places / stride * (1 + abs(turns[usable][agreeing]).min())
