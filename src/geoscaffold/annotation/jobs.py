"""What all generators share: finding what is missing, spreading it over workers, and resuming."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from geoscaffold.data.layers import BOUND, FINISHED, LAYER, LAYERS, Layer, Layered, keys_of
from geoscaffold.data.layout import Layout
from geoscaffold.data.packs import Pack, PackWriter, Recording, action_bytes
from geoscaffold.digests import Content
from geoscaffold.errors import InputError
from geoscaffold.files import MANIFEST, write_json
from geoscaffold.outputs import BY_DATE, Output, another_job, claim
from geoscaffold.provenance import Provenance
from geoscaffold.workers import Worker, spread

HOPELESS = 20  # failures, with no success yet, that show the set-up to be wrong


@dataclass(frozen=True)
class Task:
    index: int  # of the trajectory
    layers: tuple[str, ...]  # that lack it


@dataclass(frozen=True)
class Made:
    recording: Recording
    generator: str
    labels: np.ndarray | None = None


class Job(ABC):
    """One generator, which fills one or more layers. It is pickled to the workers."""

    title: str

    @abstractmethod
    def layers(self) -> dict[str, tuple[str, ...]]:
        """Each layer that it fills, and with what."""

    @abstractmethod
    def settings(self, layer: str) -> dict[str, Any]:
        """All that decides the layer's contents, besides the source and the `inputs`."""

    @abstractmethod
    def inputs(self, layer: str, tasks: Sequence[Any]) -> dict[str, Content]:
        """The files that it reads for these prepared tasks, besides the source."""

    @abstractmethod
    def prepare(self, source: Layout, tasks: list[Task]) -> list[Any]:
        """Refuse what cannot work, before anything is replaced, and return the tasks as `make` wants them."""

    @abstractmethod
    def default_workers(self) -> int: ...

    @abstractmethod
    def make(self, source: Layout, tasks: Sequence[Any], worker: Worker) -> Iterator[dict[str, Made] | str]:
        """For each task in turn, what goes in each of its layers, or why it failed."""


def run_job(
    job: Job, source: Layout, folder: Path, workers: int | None, overwrite: bool, without: Sequence[int] = ()
) -> dict[int, str]:
    """Make what is missing, except for the trajectories `without`. Returns why each failure failed."""
    keys, wanted = keys_of(source), np.zeros(len(source), bool)
    wanted[np.unique(keys, return_index=True)[1]] = True  # a walk that is listed twice is done once
    wanted[list(without)] = False
    missing = {}
    for layer, names in job.layers().items():
        above = Layered(source, folder, source.path, LAYERS[: LAYERS.index(layer)])
        lacking = wanted & np.any([above.coverage(name) < source.lengths for name in names], axis=0)
        if lacking.any():
            missing[layer] = lacking
    if not missing:
        print(f"{job.title}: nothing to do.")
        return {}

    def tasks() -> list[Task]:
        indices = np.flatnonzero(np.any(list(missing.values()), axis=0)).tolist()
        return [Task(index, tuple(layer for layer in missing if missing[layer][index])) for index in indices]

    planned = job.prepare(source, tasks())
    failures: dict[int, str] = {}
    with ExitStack() as stack:
        writers = {}
        for layer in missing:
            fresh = overwrite or not len(Pack(folder / layer))  # a run that made nothing has nothing to lose
            rig = asdict(source.rig)
            if not fresh and (folder / layer / MANIFEST).exists():
                _bind(earlier := Layer(folder / layer, source))
                if not earlier.differences(source.rig):
                    rig = earlier.settings.get("rig", rig)
            made = Provenance(job.settings(layer) | {"rig": rig}, job.inputs(layer, planned))
            if not stack.enter_context(claim(folder / layer, LAYER, made, fresh)).replacing:
                missing[layer] &= Layer(folder / layer, source).rows < 0
            writers[layer] = stack.enter_context(PackWriter(folder / layer))
        todo = job.prepare(source, tasks())
        done = len(planned) - len(todo)
        results = spread(partial(_write, job, source, keys, folder), todo, workers or job.default_workers())
        with closing(results):
            for task, failure in tqdm(results, job.title, len(planned), initial=done, unit="trajectory"):
                if failure is None:
                    done += 1
                    continue
                name = source[task.index].id
                failures[task.index] = latest = f"{name}: {failure}"
                for layer in task.layers:
                    writers[layer].skip(int(keys[task.index]), name, failure)
                if not done and len(failures) >= min(HOPELESS, len(planned)):
                    raise InputError(f"{job.title}: none of the first {len(failures)} trajectories worked. {latest}")
        for layer, writer in writers.items():
            if not writer.output.replacing:
                writer.flush()
                writer.output.learn(job.inputs(layer, planned) if todo else {})
                writer.output.write(folder / layer / FINISHED, write_json, {"failed": len(failures)})
    return failures


def _bind(layer: Layer) -> None:
    """Tie rows that do not know their frames to those that are there now, unless the frames are newer."""
    if layer.doubtful:
        raise InputError(another_job(layer.folder, ["frames"]) + BY_DATE)
    if layer.unbound:
        Output(layer.folder).write(layer.folder / BOUND, write_json, layer.keys[layer.rows >= 0].tolist(), indent=None)


def _write(
    job: Job, source: Layout, keys: np.ndarray, folder: Path, tasks: Sequence[Task], worker: Worker
) -> Iterator[tuple[Task, str | None]]:
    """Store what each task makes, or yield why it failed."""
    with ExitStack() as stack:
        writers: dict[str, PackWriter] = {}
        for task, result in zip(tasks, job.make(source, tasks, worker), strict=True):
            if isinstance(result, str):
                yield task, result
                continue
            key, trajectory = int(keys[task.index]), source[task.index]
            for layer in task.layers:
                if layer not in writers:
                    writers[layer] = stack.enter_context(PackWriter(folder / layer))
                    if not writers[layer].output.replacing:
                        writers[layer].output.remove(folder / layer / FINISHED)
                made = result[layer]
                labels = None if made.labels is None else action_bytes(made.labels)
                writers[layer].write(key, trajectory, made.recording, made.generator, labels=labels)
            yield task, None
