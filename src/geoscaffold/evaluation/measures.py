"""The measures of one episode, as VLN-CE defines them. One that cannot be known is None, never NaN."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from geoscaffold.data.episodes import Episode, GroundTruth, Point, find_ground_truth, read_ground_truth
from geoscaffold.data.headings import other_headings
from geoscaffold.errors import InputError
from geoscaffold.evaluation.rollout import Walk


@dataclass(frozen=True)
class Metric:
    measure: str  # the per-episode value that it is the mean of
    title: str
    rate: bool = True  # between 0 and 1


METRICS = {
    "sr": Metric("success", "SR"),
    "spl": Metric("spl", "SPL"),
    "ne": Metric("ne", "NE (m)", rate=False),
    "os": Metric("os", "OS"),
    "ndtw": Metric("ndtw", "nDTW"),
    "sdtw": Metric("sdtw", "SDTW"),
    "path_length": Metric("path_length", "Length (m)", rate=False),
}
OUTCOMES = ("success", "stopped early", "passed the goal", "never stopped", "stuck", "unreachable", "error")
STUCK_STEPS, STUCK_RADIUS = 30, 0.5  # more steps than a full turn takes, and metres
START_TOLERANCE = 1.0  # metres between an episode's start and that of a path said to be its own


def measure(
    episode: Episode,
    positions: Sequence[Point],
    distances: Sequence[float] | None,
    stopped: bool,
    reference: np.ndarray | None = None,
    failed: bool = False,
) -> dict[str, Any]:
    """`distances` are geodesic, from each position to the goal. `reference` is the ground truth's locations.

    A `failed` episode scores 0 on every rate.
    """
    values: dict[str, Any] = dict.fromkeys([*(metric.measure for metric in METRICS.values()), "outcome"])
    if failed:
        values["outcome"] = "error"
    else:
        values["path_length"] = path_length(positions)
    if reference is not None:
        values["ndtw"] = 0.0 if failed else ndtw(positions, reference, episode.radius)
    if distances is None or episode.goal is None:
        return values
    values.update(success=0.0, spl=0.0, os=0.0)
    if not failed:
        first, last = float(distances[0]), float(distances[-1])
        success, seen = stopped and last < episode.radius, min(distances) < episode.radius
        longer = max(first, values["path_length"])
        values.update(success=float(success), os=float(seen), ne=last if math.isfinite(last) else None)
        if success and math.isfinite(first):
            values["spl"] = first / longer if longer else 1.0
        values["outcome"] = "success" if success else _failure(positions, last, stopped, seen)
    if reference is not None:
        values["sdtw"] = values["success"] * values["ndtw"]
    return values


def measure_walk(walk: Walk, reference: np.ndarray | None = None) -> dict[str, Any]:
    return measure(walk.episode, walk.positions, walk.distances, walk.stopped, reference, walk.error is not None)


def _failure(positions: Sequence[Point], distance: float, stopped: bool, seen: bool) -> str:
    if not math.isfinite(distance):
        return "unreachable"
    if stopped:
        return "passed the goal" if seen else "stopped early"
    still = all(math.dist(position, positions[-1]) < STUCK_RADIUS for position in positions[-STUCK_STEPS - 1 :])
    return "stuck" if still and len(positions) > STUCK_STEPS else "never stopped"


def path_length(positions: Iterable[Point]) -> float:
    return math.fsum(math.dist(*pair) for pair in pairwise(positions))


def without_repeats(positions: Iterable[Point]) -> list[Point]:
    return [position for position, _ in groupby(positions)]


def ndtw(positions: Sequence[Point], reference: np.ndarray, radius: float) -> float:
    return math.exp(-dtw(np.array(without_repeats(positions)), reference) / (radius * len(reference)))


def dtw(first: np.ndarray, second: np.ndarray) -> float:
    """Exact dynamic time warping with Euclidean costs."""
    shorter, longer = sorted((first, second), key=len)
    best = np.full(len(longer) + 1, np.inf)
    best[0] = 0
    for point in shorter:
        costs = np.linalg.norm(longer - point, axis=1)
        entering = costs + np.minimum(best[:-1], best[1:])
        # The best way to a cell enters this row at some column and runs along it: a running minimum finds which.
        along = np.cumsum(costs)
        best[0], best[1:] = np.inf, along + np.minimum.accumulate(entering - along)
    return max(0.0, float(best[-1]))


def tabulate(rows: Sequence[Mapping[str, Any]]) -> tuple[np.ndarray, np.ndarray]:
    """Values and whether each is known, both `(rows, METRICS)`. Unknown values are 0, so columns can be summed."""
    values = np.array([[row.get(metric.measure) for metric in METRICS.values()] for row in rows], dtype=np.float64)
    values = values.reshape(len(rows), len(METRICS))
    known = np.isfinite(values)
    return np.where(known, values, 0.0), known


def read_references(
    episodes_path: Path, gt: Path | None, episodes: Sequence[Episode]
) -> tuple[Path | None, dict[str, np.ndarray]]:
    """The ground-truth file, named or found beside the episodes, and its locations for each episode."""
    gt = gt or find_ground_truth(episodes_path)
    if gt is None:
        return None, {}
    truth = read_ground_truth(gt)
    require_own_truth(gt, truth, episodes_path, episodes)
    return gt, {episode.id: truth[episode.id].locations for episode in episodes}


def require_own_truth(
    gt: Path, truth: Mapping[str, GroundTruth], episodes_path: Path, episodes: Sequence[Episode]
) -> None:
    for episode in episodes:
        # Ids repeat across splits, so only the start shows that the file is the wrong one.
        if episode.id not in truth or math.dist(truth[episode.id].locations[0], episode.start) > START_TOLERANCE:
            cause = "starts elsewhere in it" if episode.id in truth else "is not in it"
            raise InputError(f"{gt}: not the ground truth of {episodes_path}, since episode {episode.id} {cause}.")
    if fault := other_headings(truth, episodes):
        raise InputError(f"{gt}: not the ground truth of {episodes_path}. {fault}")
