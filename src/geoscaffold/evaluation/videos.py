"""First-person videos, made by replaying stored actions, so that they can be added to finished results."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from geoscaffold.evaluation.pilots import Replay
from geoscaffold.evaluation.rollout import Walk, rollout
from geoscaffold.evaluation.trials import Runner, Trial, view
from geoscaffold.frames import write_video
from geoscaffold.simulators.base import EpisodeError, Simulator
from geoscaffold.workers import Worker

FRAMES_PER_SECOND = 6


def video_path(out: Path, episode_id: str) -> Path:
    """An id is a data file's text, so it names the video only if it is plain."""
    plain = re.fullmatch(r"[a-z0-9][a-z0-9_.-]{0,99}", episode_id)
    return out / "videos" / f"{episode_id if plain else hashlib.sha256(episode_id.encode()).hexdigest()[:16]}.mp4"


def film(runner: Runner, out: Path, trials: Sequence[Trial], worker: Worker) -> Iterator[str | None]:
    """Write the video of each trial's actions, and yield what went wrong with it, if anything."""
    with runner.options.placed(worker).several(1, runner.scenes, runner.rig) as simulators:
        for trial in trials:
            try:
                _film(trial, simulators[0], video_path(out, trial.id))
                yield None
            except EpisodeError as error:
                yield f"Episode {trial.id} has no video: {error}"


def _film(trial: Trial, simulator: Simulator, path: Path) -> None:
    with write_video(path, simulator.rig.width, simulator.rig.height, FRAMES_PER_SECOND) as add:
        shown = 0

        def show(walk: Walk) -> None:
            nonlocal shown
            if len(walk.actions) == shown:  # a retry after a crash passes the same steps again
                add(view(walk))
                shown += 1

        (walk,) = rollout([trial], [simulator], lambda _: Replay(trial.actions), None, len(trial.actions), show)
        if walk.error is not None:
            raise EpisodeError(walk.error)
