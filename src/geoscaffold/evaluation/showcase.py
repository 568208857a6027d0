"""The episodes that the report plays back. They are replayed for it, so evaluation itself stores no frames."""

import base64
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from io import BytesIO
from itertools import chain, zip_longest
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from PIL import Image

from geoscaffold.evaluation.measures import OUTCOMES
from geoscaffold.evaluation.pilots import Replay
from geoscaffold.evaluation.results import Row
from geoscaffold.evaluation.rollout import Walk, by_scene, rollout
from geoscaffold.evaluation.trials import Runner, Trial, trial_of, view
from geoscaffold.pictures import target_picture
from geoscaffold.rig import Action
from geoscaffold.simulators.base import EpisodeError, FloorPlan

if TYPE_CHECKING:
    from geoscaffold.training.agents import ScaffoldedNavigator

# These bound the report's size, whatever the number of episodes.
EPISODES = 12
FRAMES = 40
FRAME_SIDE, GEOMETRY_SIDE, PLAN_SIDE = 256, 96, 512  # pixels
MARGIN = 1.5  # metres around the paths


def pick(trials: Sequence[Trial], rows: Sequence[Row]) -> list[tuple[Trial, Row]]:
    """Each outcome in turn, and evenly spread within it, so that no one chooses the episodes for their looks."""
    groups = defaultdict(list)
    for trial, row in zip(trials, rows, strict=True):
        if row["error"] is None and row["actions"]:
            groups[row["outcome"]].append((Trial.of(trial, actions=tuple(row["actions"])), row))
    ordered = [groups[outcome] for outcome in (*OUTCOMES, None) if outcome in groups]
    turns = [
        index for index in chain(*zip_longest(*([n] * len(g) for n, g in enumerate(ordered)))) if index is not None
    ]
    return [
        group[place]
        for index, group in enumerate(ordered)
        for place in _evenly(len(group), turns[:EPISODES].count(index))
    ]


def _evenly(total: int, count: int) -> list[int]:
    return np.linspace(0, total - 1, min(total, count)).round().astype(int).tolist()


def replay(picked: Sequence[tuple[Trial, Row]], runner: Runner) -> Iterator[dict[str, Any]]:
    """What the page shows of each episode. A checkpoint watches the replay, to decode its geometry."""
    rows = {trial.id: row for trial, row in picked}
    steps = {trial.id: _evenly(len(trial.actions), FRAMES) for trial, _ in picked}
    navigator = runner.policy.navigator() if runner.policy and runner.policy.is_checkpoint else None
    if navigator:
        cast("ScaffoldedNavigator", navigator).decode_geometry = True
    latest: dict[str, dict[str, np.ndarray]] = {name: {} for name in rows}

    def snapshot(walk: Walk) -> dict[str, Image.Image] | None:
        geometry = latest[walk.episode.id]
        if walk.decision:  # with several actions per turn, only the first has geometry
            geometry |= walk.decision.geometry
        if len(walk.actions) not in steps[walk.episode.id]:
            return None
        frame = Image.fromarray(view(walk))
        frame.thumbnail((FRAME_SIDE, FRAME_SIDE))
        small = [max(1, side * GEOMETRY_SIDE // max(frame.size)) for side in frame.size]
        decoded = {name: Image.fromarray(target_picture(name, values)) for name, values in geometry.items()}
        return {"camera": frame, **{name: image.resize((small[0], small[1])) for name, image in decoded.items()}}

    count = min(navigator.streams, len(picked)) if navigator else 1
    rig = runner.rig
    if not navigator:  # render no larger than the page shows
        scale = min(1, FRAME_SIDE / max(rig.width, rig.height))
        rig = replace(rig, width=math.ceil(rig.width * scale), height=math.ceil(rig.height * scale))
    with runner.options.several(count, runner.scenes, rig, bool(navigator and navigator.senses)) as simulators:
        trials = {trial.id: trial for trial, _ in picked}
        walks = rollout(
            by_scene(trials.values()), simulators, lambda episode: Replay(trials[episode.id].actions), navigator,
            runner.max_steps, snapshot, view,
        )  # fmt: skip
        for walk in walks:
            yield _card(walk, rows[walk.episode.id], steps[walk.episode.id])


def _card(walk: Walk, row: Row, steps: list[int]) -> dict[str, Any]:
    trial, poses = trial_of(walk), np.array(row["poses"])
    path = poses[:, [0, 2]]
    route = np.array(trial.reference_path if trial.reference is None else trial.reference).reshape(-1, 3)[:, [0, 2]]
    goal = np.array(trial.goal or ()).reshape(-1, 3)[:, [0, 2]]
    points = np.concatenate([path, route, goal - trial.radius, goal + trial.radius])
    side = float(np.ptp(points, axis=0).max()) + 2 * MARGIN
    corner = (points.min(0) + points.max(0) - side) / 2
    card = {
        "trial": trial,
        "row": row,
        "box": [*corner.round(2).tolist(), round(side, 2)],
        "path": _polyline(path),
        "route": _polyline(route),
        "error": walk.error,
    }
    if walk.error is None:
        with suppress(EpisodeError):  # the paths still read without the floor under them
            card["plan"] = _plan(walk.simulator.floor_plan(), corner, side)
        snapshots = [walk.records[step] for step in steps]
        card["strips"] = {name: _strip([snapshot[name] for snapshot in snapshots]) for name in snapshots[0]}
        card["frames"] = [
            [
                step + 1,
                Action(trial.actions[step]).name.lower(),
                *path[step].round(2).tolist(),
                round(math.degrees(poses[step, 3])),
            ]
            for step in steps
        ]
    return card


def _polyline(points: np.ndarray) -> str:
    return " ".join(f"{x:.2f},{z:.2f}" for x, z in points[_evenly(len(points), 1000)])


def _plan(plan: FloorPlan, corner: np.ndarray, side: float) -> str:
    """The square of the floor plan that the paths are drawn over."""
    left, top = (corner - plan.origin) / plan.cell
    square = (left, top, left + side / plan.cell, top + side / plan.cell)
    free = Image.fromarray(plan.free.astype(np.uint8)).transform((PLAN_SIDE,) * 2, Image.Transform.EXTENT, square)
    free.putpalette([203, 208, 216, 255, 255, 255])
    return _embed(free, "png")


def _strip(frames: Sequence[Image.Image]) -> dict[str, Any]:
    """All frames side by side in one picture, of which the page shows one at a time."""
    image = Image.fromarray(np.concatenate([np.asarray(frame) for frame in frames], axis=1))
    width, height = frames[0].size
    # Small frames cost little, and are shown enlarged, where JPEG's blocks would hide them.
    source = (
        _embed(image, "jpeg", quality=60) if width > GEOMETRY_SIDE else _embed(image, "jpeg", quality=90, subsampling=0)
    )
    return {"source": source, "width": width, "height": height}


def _embed(image: Image.Image, kind: str, **options: Any) -> str:
    buffer = BytesIO()
    image.save(buffer, kind, **options)
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"
