"""Closed-loop scores during training."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from geoscaffold.data.episodes import Episode
from geoscaffold.evaluation.measures import measure_walk
from geoscaffold.evaluation.rollout import MAX_STEPS, by_scene, rollout
from geoscaffold.simulators.options import EMBEDDED, SimulatorOptions

if TYPE_CHECKING:
    from geoscaffold.navigator import Navigator


def closed_loop(
    navigator: "Navigator",
    episodes: Sequence[Episode],
    scenes: Path,
    options: SimulatorOptions = EMBEDDED,
    max_steps: int = MAX_STEPS,
    references: Mapping[str, np.ndarray] | None = None,
) -> list[dict[str, float]]:
    """The known measures of each episode, in order. nDTW and SDTW need `references`, from `read_references`."""
    measures = {}
    count = min(navigator.streams, len(episodes))
    with options.several(count, scenes, navigator.rig, navigator.senses) as simulators:
        for walk in rollout(by_scene(episodes), simulators, navigator=navigator, max_steps=max_steps):
            if walk.error is not None:
                warnings.warn(f"Episode {walk.episode.id} counts as a failure: {walk.error}", stacklevel=2)
            values = measure_walk(walk, (references or {}).get(walk.episode.id))
            measures[walk.episode.id] = {name: value for name, value in values.items() if isinstance(value, float)}
    return [measures[episode.id] for episode in episodes]
