"""Trajectories that are kept as one folder of images each."""

import os
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from tqdm import tqdm

from geoscaffold.data.episodes import SPLITS, split_of, training_fault
from geoscaffold.data.layout import Layout
from geoscaffold.data.packs import action_array, digest
from geoscaffold.data.splits import known_splits, named_split
from geoscaffold.data.trajectories import Trajectory
from geoscaffold.errors import InputError
from geoscaffold.frames import read_rgb
from geoscaffold.rig import Rig


class Entry(NamedTuple):
    id: str
    episode: str
    scene: str
    folder: str  # of its frames, relative to the root
    instructions: list[str]
    actions: bytes  # one for each frame


TEXT = pa.large_string()
COLUMNS = dict(zip(Entry._fields, (TEXT, TEXT, TEXT, TEXT, pa.list_(TEXT), pa.large_binary()), strict=True))


class Folders(Layout):
    """The entries live in Arrow arrays. Reading those changes no reference count, so forked workers share the pages."""

    targets = frozenset()

    def __init__(self, path: Path, root: Path, entries: list[Entry], episodes: Path | None, rig: Rig | None) -> None:
        self.path, self.root = path, root
        self._left_out: list[str] = []
        entries = list(filter(None, map(self._usable, entries)))
        if self._left_out and not entries:
            raise InputError(f"{path}: no trajectory can be used. {self._left_out[0]}")
        self._columns = {
            name: pa.array([entry[number] for entry in entries], kind)
            for number, (name, kind) in enumerate(COLUMNS.items())
        }
        self.lengths = np.array([len(entry.actions) for entry in entries], np.int64)
        self.instruction_counts = np.array([len(entry.instructions) for entry in entries], np.int64)
        self.digests = np.array([digest(entry.id, entry.actions) for entry in entries], np.int64)
        named = root.resolve().name
        self.splits = known_splits(split_of(episodes), named_split(episodes)) if episodes else frozenset()
        self.splits |= known_splits(named if SPLITS.fullmatch(named) else None, named_split(root, not self.splits))
        self.rig = rig or self._default_rig()

    def _usable(self, entry: Entry) -> Entry | None:
        """Less the instructions that training would refuse."""
        faults = list(map(training_fault, entry.instructions))
        if not any(faults):
            return entry
        self._left_out += [f"An episode of trajectory {entry.id} is left out: {fault}" for fault in faults if fault]
        kept = [text for text, fault in zip(entry.instructions, faults, strict=True) if not fault]
        return entry._replace(instructions=kept) if kept else None

    def notes(self) -> list[str]:
        return list(self._left_out)

    @abstractmethod
    def frame_names(self, names: list[str]) -> list[str]:
        """Those of a folder's file names that are frames, in order."""

    @abstractmethod
    def frame_fault(self, names: list[str], steps: int) -> str | None:
        """What is wrong with these frames, for a trajectory of so many steps."""

    def __getitem__(self, index: int) -> Trajectory:
        entry = Entry(*(column[index].as_py() for column in self._columns.values()))
        actions = action_array(entry.actions)
        return Trajectory(entry.id, entry.scene, tuple(entry.instructions), actions, actions.copy())

    def episode_id(self, index: int) -> str:
        return self._columns["episode"][index].as_py()

    def frames(self, index: int) -> tuple[Path, list[str]]:
        """A trajectory's folder and the frames that are in it now."""
        folder = self.root / self._columns["folder"][index].as_py()
        try:
            return folder, self.frame_names(os.listdir(folder))  # noqa: PTH208 (a Path for each frame is slow)
        except OSError as error:
            raise InputError(f"{folder}: all {self.lengths[index]} frames are missing ({error.strerror}).") from None
        except ValueError as error:
            raise InputError(f"{folder}: {error}.") from None

    def _complete_frames(self, index: int) -> tuple[Path, list[str]]:
        folder, names = self.frames(index)
        if fault := self.frame_fault(names, int(self.lengths[index])):
            raise InputError(f"{folder}: {fault}.")
        return folder, names

    def rgb(self, index: int, steps: Sequence[int]) -> list[np.ndarray]:
        folder, names = self._complete_frames(index)
        return [read_rgb(folder / names[step]) for step in steps]

    def target(self, name: str, index: int, steps: Sequence[int]) -> list[np.ndarray | None]:
        return [None] * len(steps)

    def poses(self, index: int) -> np.ndarray | None:
        return None

    def faults(self) -> Iterator[str]:
        for index in tqdm(range(len(self)), "Finding frames", unit="trajectory", delay=2, leave=False):
            try:
                self._complete_frames(index)
            except InputError as error:
                yield str(error)

    def broken_frames(self, index: int) -> Iterator[str]:
        try:
            folder, names = self.frames(index)
        except InputError:  # one of `faults`
            return
        for name in names:
            try:
                height, width, _ = read_rgb(folder / name).shape
            except InputError as error:
                yield str(error)
                continue
            if abs(width / height * self.rig.height / self.rig.width - 1) > 0.02:
                yield f"{folder / name}: is {width}x{height}, not the shape of {self.rig.width}x{self.rig.height}."

    def _default_rig(self) -> Rig:
        """These layouts record no camera. Their authors used the paper's."""
        for index in range(len(self)):
            try:
                folder, names = self.frames(index)
                for name in names:
                    height, width, _ = read_rgb(folder / name).shape
                    return replace(Rig(), width=width, height=height)
            except InputError:  # left for `faults` and `broken_frames` to report
                continue
        return Rig()


def spans(numbers: Sequence[int]) -> str:
    """`[1, 2, 3, 7]` as "1-3, 7"."""
    runs = np.split(np.array(numbers), np.flatnonzero(np.diff(numbers) != 1) + 1)
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
