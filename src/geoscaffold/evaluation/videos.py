"""First-person videos, made by replaying stored actions, so that they can be added to finished results."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from geoscaffold.evaluation.pilots import Replay
from geoscaffold.evaluation.results import video_path
from geoscaffold.evaluation.rollout import Walk, rollout
from geoscaffold.evaluation.trials import Runner, Trial, view
from geoscaffold.frames import write_video
from geoscaffold.outputs import Output
from geoscaffold.simulators.base import EpisodeError, Simulator
from geoscaffold.workers import Worker

FRAMES_PER_SECOND = 6


def film(runner: Runner, out: Path, trials: Sequence[Trial], worker: Worker) -> Iterator[str | None]:
    """Write the video of each trial's actions, and yield what went wrong with it, if anything."""
    with runner.options.placed(worker).several(1, runner.scenes, runner.rig) as simulators:
        for trial in trials:
            try:
                Output(out).write(video_path(out, trial.id), _film, trial, simulators[0])
                yield None
            except EpisodeError as error:
                yield f"Episode {trial.id} has no video: {error}"


def _film(path: Path, trial: Trial, simulator: Simulator) -> None:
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
