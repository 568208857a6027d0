"""The trajectory store that `collect` writes.

    with claim_store(folder, rig, split, total, settings, inputs) as progress:  # once, in the parent process
        todo = [key for key in range(total) if key not in progress.done]
        with StoreWriter(folder) as writer:  # in any number of processes
            recording = Recording()
            recording.append(rgb, (x, y, z, yaw), targets)  # for each frame
            writer.add(key, trajectory, recording, generator)  # or writer.skip(key, episode_id, reason)

Readers see trajectories in the order of their keys.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from geoscaffold.data.layout import Layout
from geoscaffold.data.packs import SHARD_NAME, Pack, PackWriter, Recording, action_array, action_bytes
from geoscaffold.data.splits import known_splits
from geoscaffold.data.trajectories import Trajectory
from geoscaffold.digests import Content
from geoscaffold.files import MANIFEST, read_json, read_manifest
from geoscaffold.outputs import Kind, claim, exactly, is_adopted
from geoscaffold.provenance import Provenance
from geoscaffold.rig import Rig
from geoscaffold.targets import TARGETS

KIND, VERSION = "store", 1
STORE = Kind(KIND, VERSION, exactly(SHARD_NAME))
HELD_OUT = "held_out"  # the setting for an evaluation split that the name or folder of the episode file gives


@dataclass(frozen=True)
class Progress:
    done: frozenset[int]  # the keys that were added or skipped
    skipped: dict[int, tuple[str, str]]  # key -> id and reason; adding such a key later replaces the record


@contextmanager
def claim_store(
    folder: Path,
    rig: Rig,
    split: str | None,
    total: int,
    settings: Mapping[str, Any],
    inputs: Mapping[str, Content] | None = None,
    overwrite: bool = False,
) -> Iterator[Progress]:
    """Start or resume a store, which counts as finished once `total` keys have been added or skipped."""
    whole = {**settings, "rig": asdict(rig), "split": split, "total": total}
    job = Provenance(whole, inputs or {}, {HELD_OUT: whole.get(HELD_OUT)})  # a store that lacks it may still resume
    with claim(folder, STORE, job, overwrite) as output:
        if output.replacing:
            yield Progress(frozenset(), {})
        else:
            pack = Pack(folder)
            yield Progress(frozenset(pack.numbers("key").tolist()).union(pack.failures()), pack.failures())


class StoreWriter(PackWriter):
    def add(self, key: int, trajectory: Trajectory, recording: Recording, generator: str) -> None:
        """`generator` names the simulator."""
        if None in recording.maps["rgb"]:
            raise ValueError(f"Trajectory {trajectory.id} has a step without a frame.")
        self.write(
            key,
            trajectory,
            recording,
            generator,
            episode=trajectory.id,
            scene=trajectory.scene,
            instructions=trajectory.instructions,
            instruction_count=len(trajectory.instructions),
            actions=action_bytes(trajectory.actions),
            labels=action_bytes(trajectory.labels),
        )


class Store(Layout):
    kind = KIND

    def __init__(self, path: Path) -> None:
        self.path = path
        self.settings = read_manifest(path, KIND, VERSION)
        self.pack, self.adopted = Pack(path), is_adopted(read_json(path / MANIFEST))
        self.rig = Rig(**self.settings["rig"])
        split = self.settings["split"]
        self.splits = known_splits(split, self.settings.get(HELD_OUT, split))
        self.lengths = self.pack.numbers("steps")
        self.instruction_counts = self.pack.numbers("instruction_count")
        self.digests = self.pack.numbers("digest")
        self.targets = frozenset(name for name in (*TARGETS, "pose") if self.coverage(name).any())

    def __getitem__(self, index: int) -> Trajectory:
        name, scene, instructions, actions, labels = (
            self.pack.value(column, index) for column in ("id", "scene", "instructions", "actions", "labels")
        )
        return Trajectory(name, scene, tuple(instructions), action_array(actions), action_array(labels))

    def rgb(self, index: int, steps: Sequence[int]) -> list[np.ndarray]:
        return self.pack.maps("rgb", index, steps)

    def target(self, name: str, index: int, steps: Sequence[int]) -> list[np.ndarray | None]:
        return self.pack.maps(name, index, steps)

    def poses(self, index: int) -> np.ndarray | None:
        return self.pack.poses(index)

    def episode_id(self, index: int) -> str:
        return self.pack.value("episode", index)

    def coverage(self, name: str) -> np.ndarray:
        return self.pack.numbers(f"{name}_frames")

    def generators(self, name: str) -> Counter[str]:
        return self.pack.generators(name, np.arange(len(self)), self.coverage(name))

    def broken_frames(self, index: int) -> Iterator[str]:
        return self.pack.broken_frames(index)

    def notes(self) -> list[str]:
        return [f"Episode {name} was left out: {reason}" for name, reason in self.pack.failures().values()]

    def faults(self) -> Iterator[str]:
        done, total = len(self.pack) + len(self.pack.skipped), self.settings["total"]
        if done < total:
            yield f"{self.path}: unfinished, with {done:,} of {total:,} episodes. Run the same `collect` to finish it."
        elif not len(self):
            yield f"{self.path}: holds no trajectories, as all {total:,} episodes were left out."
