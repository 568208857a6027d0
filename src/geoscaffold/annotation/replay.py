"""Exact targets, poses and the expert's labels, from walking the stored actions again in a simulator."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from geoscaffold.annotation.jobs import Job, Made, Task
from geoscaffold.data.episodes import Episode, read_episodes
from geoscaffold.data.layers import Layer
from geoscaffold.data.layout import Layout
from geoscaffold.data.packs import Recording
from geoscaffold.digests import Content
from geoscaffold.errors import InputError
from geoscaffold.evaluation.pilots import Labelled, Replay
from geoscaffold.evaluation.rollout import Pilot, Walk, rollout
from geoscaffold.evaluation.selection import find_scenes, scene_inputs
from geoscaffold.files import MANIFEST, sha256
from geoscaffold.rig import Rig
from geoscaffold.simulators.base import EpisodeError, Simulator
from geoscaffold.simulators.options import SimulatorOptions
from geoscaffold.targets import TARGETS
from geoscaffold.workers import Worker, cores

TOLERANCE = 3.0
THUMBNAIL, JPEG_BLOCK = (32, 24), 8  # cells of a block or more average JPEG's noise away
WRONG_START = "Check --simulator, the camera in --rig, and --episodes: R2R-CE v1 and v1-3 start at other headings."
WRONG_STEP = "Check the step sizes and sliding in --rig."


def difference(first: np.ndarray, second: np.ndarray) -> float:
    """The mean absolute difference of two frames' thumbnails, in levels out of 255."""
    size = tuple(np.clip(np.array(second.shape[1::-1]) // JPEG_BLOCK, 1, THUMBNAIL).tolist())
    small = [np.array(Image.fromarray(rgb).resize(size, Image.Resampling.BOX), int) for rgb in (first, second)]
    return float(np.abs(small[0] - small[1]).mean())


def shared_targets(wanted: Sequence[str], source: Layout, folder: Path) -> tuple[str, ...]:
    """Replayed targets share one layer, so making `wanted` again means making those that it has already."""
    layer = Layer(folder / "replay", source) if (folder / "replay" / MANIFEST).is_file() else None
    held = layer.settings["targets"] if layer and len(layer.pack) else ()
    return tuple(name for name in TARGETS if name in wanted or name in held)


@dataclass(frozen=True)
class ReplayTask(Task):
    episode: Episode


@dataclass(frozen=True)
class ReplayJob(Job):
    targets: tuple[str, ...]
    relabel: bool
    episodes: Path | None
    scenes: Path
    rig: Rig
    options: SimulatorOptions
    tolerance: float
    title = "Replay"

    def layers(self) -> dict[str, tuple[str, ...]]:
        return {"replay": (*self.targets, "pose")} | ({"labels": ("labels",)} if self.relabel else {})

    def settings(self, layer: str) -> dict[str, Any]:
        # Not the tolerance: raising it lets more trajectories in, and changes none.
        settings = {**self.options.settings(), "targets": self.layers()[layer]}
        return settings | {"episodes": self.episodes and sha256(self.episodes)}

    def inputs(self, layer: str, tasks: Sequence[ReplayTask]) -> dict[str, Content]:
        return scene_inputs(self.scenes, [task.episode for task in tasks], self.options)

    def default_workers(self) -> int:
        return min(cores(), 8)

    def prepare(self, source: Layout, tasks: list[Task]) -> list[ReplayTask]:
        known = {episode.id: episode for episode in read_episodes(self.episodes)} if self.episodes else {}
        planned = [ReplayTask(task.index, task.layers, self._episode(source, task.index, known)) for task in tasks]
        find_scenes(self.scenes, [task.episode for task in planned])
        return sorted(planned, key=lambda task: task.episode.scene)

    def _episode(self, source: Layout, index: int, known: dict[str, Episode]) -> Episode:
        name = source.episode_id(index)
        if name in known:
            return known[name]
        if known:
            raise InputError(f"{self.episodes}: has no episode {name}, which {source[index].id} walked.")
        if (poses := source.poses(index)) is None:
            raise InputError(f"{source.path}: holds no poses, so a replay needs --episodes to know where to start.")
        x, y, z, yaw = poses[0].tolist()
        return Episode(name, source[index].scene, source[index].instructions[0], (x, y, z), yaw)

    def make(self, source: Layout, tasks: Sequence[ReplayTask], worker: Worker) -> Iterator[dict[str, Made] | str]:
        lacking = {name: source.coverage(name) < source.lengths for name in self.targets}
        with closing(self.options.placed(worker).open(self.scenes, self.rig, targets=True)) as simulator:
            for task in tasks:
                yield self._replay(source, task, simulator, [name for name in lacking if lacking[name][task.index]])

    def _replay(
        self, source: Layout, task: ReplayTask, simulator: Simulator, names: list[str]
    ) -> dict[str, Made] | str:
        actions = source[task.index].actions
        recording, bare = Recording(), Recording()

        def pilots(episode: Episode) -> Pilot:
            nonlocal recording
            recording = Recording()  # a crashed simulator starts the walk again
            return Labelled(episode, Replay(actions)) if "labels" in task.layers else Replay(actions)

        def record(walk: Walk) -> None:
            seen, step = walk.observation, len(walk.actions)
            try:
                self._verify(seen.rgb, source.rgb(task.index, [step])[0], step)
            except InputError as error:
                raise EpisodeError(error) from None
            targets = {name: seen.targets[name] for name in names if name in seen.targets}
            recording.append(pose=(*seen.position, seen.yaw), targets=targets)

        [walk] = rollout([task.episode], [simulator], pilots, max_steps=len(actions), record=record)
        if walk.error is not None:
            return walk.error
        for _ in actions:
            bare.append()
        name = self.options.simulator
        return {
            "replay": Made(recording, f"{name} replay"),
            "labels": Made(bare, f"{name} expert", np.array(walk.labels)),
        }

    def _verify(self, seen: np.ndarray, stored: np.ndarray, step: int) -> None:
        if (found := difference(seen, stored)) > self.tolerance:
            gap = f"frame {step} differs from its replay by {found:.1f} levels, over --tolerance {self.tolerance:g}."
            raise EpisodeError(f"{gap} {WRONG_STEP if step else WRONG_START}")
