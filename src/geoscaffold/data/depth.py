"""Stage I's data: depth maps from trajectories, or from any folder of depth images."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from geoscaffold.data.held_out import Part, folder_part, refuse_held_out, refuse_shared
from geoscaffold.data.identities import hashed, marked
from geoscaffold.data.loading import Draw, SampleData, Source, shrink
from geoscaffold.data.sources import holds_trajectories
from geoscaffold.data.windows import open_for_training
from geoscaffold.digests import of_groups
from geoscaffold.errors import InputError
from geoscaffold.files import MANIFEST, natural_key
from geoscaffold.frames import DEPTH_MODES, is_image, open_image, spaced
from geoscaffold.targets import FAR, SIZE

PLAUSIBLE = (0.1, 100.0)  # metres, for the median of a series of maps
SCALES = "0.001 for millimetres, 1 for metres, 10 for Habitat's 0-1."
SERIES, MAPS = 64, 8  # how many series, and how many maps of each, are read to check the scale
LEAST_SIDE = 8  # a narrower array is a camera matrix, a list of poses or a colour picture


class DepthBatch(NamedTuple):
    metres: Tensor  # (maps, SIZE, SIZE), 0 where invalid
    counted: Tensor  # (maps,)
    names: list[str]


class TrajectoryDepths:
    def __init__(self, source: Source) -> None:
        self.trajectories = open_for_training(source, ["depth"])
        self._starts = np.cumsum([0, *self.trajectories.lengths])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def read(self, number: int) -> tuple[np.ndarray | None, str]:
        index = int(np.searchsorted(self._starts, number, side="right")) - 1
        step = number - int(self._starts[index])
        name = f"{self.trajectories.path}, trajectory number {index}, step {step}"
        return self.trajectories.target("depth", index, [step])[0], name

    def part(self, compared: bool, held_out: bool = False) -> Part:
        return Part.walked(self.trajectories)


class DepthImages:
    """The `.npy` arrays and 16-bit or float images under a folder; failing those, its 8-bit grey ones."""

    def __init__(self, folder: Path, scale: float | None) -> None:
        shown = (path for path in folder.rglob("*") if not any(p[0] == "." for p in path.relative_to(folder).parts))
        modes = {path: _mode(path) for path in sorted(shown, key=natural_key) if not path.is_dir()}
        paths = [path for path, mode in modes.items() if mode.startswith(DEPTH_MODES)]
        paths = paths or [path for path, mode in modes.items() if mode == "L"]
        if not paths:
            raise InputError(f"{folder}: holds neither trajectories nor single-channel depth images.")
        self.folder, self.scale = folder, scale or 1.0
        self._names = np.array([str(path.relative_to(folder)) for path in paths])
        self._check_scale(stated=scale is not None)

    def part(self, compared: bool, held_out: bool = False) -> Part:
        """Its files are hashed only if they are to be `compared` with others."""
        files = of_groups([self.folder / name] for name in self._names) if compared else ()
        # Maps that are all holes are alike wherever they were taken. It is enough to drop them on one side.
        maps = marked(hashed(file.digest) for n, file in enumerate(files) if not held_out or self.read(n)[0].any())
        part = folder_part(self.folder, self._names)
        return replace(part, holds=replace(part.holds, maps=maps))

    def _check_scale(self, stated: bool) -> None:
        """In each series of names on its own, since a folder may join data sets, or hold label maps too."""
        series = defaultdict(list)
        for number, name in enumerate(self._names):
            series[re.sub(r"\d+", "0", name)].append(number)
        groups, found = list(series.values()), {}
        for group in (groups[index] for index in spaced(len(groups), SERIES)):
            maps = np.stack([self.read(group[index])[0] for index in spaced(len(group), MAPS)])
            if maps.any():
                found[self._names[group[0]]] = maps[maps > 0]
        if not found:
            raise InputError(f"{self.folder}: its depth maps hold nothing but holes.")
        metres = np.concatenate(list(found.values()))
        if not stated:
            raise InputError(
                f"{self.folder}: depth files do not state their unit (a typical value here is {np.median(metres):g}). "
                f"Set data.depth_scale to the metres in one unit: {SCALES}"
            )
        for name, values in found.items():
            if not PLAUSIBLE[0] <= (median := np.median(values)) <= PLAUSIBLE[1]:
                raise InputError(
                    f"{self.folder}: with data.depth_scale {self.scale:g}, a typical depth is {median:g} m in files "
                    f"such as {name}. Check the scale, and that the folder holds only depth maps of one unit."
                )
        if not 1 < metres.max() <= PLAUSIBLE[1] or np.median(metres) > FAR:  # possible, so only doubted
            rank_zero_warn(
                f"{self.folder}: with data.depth_scale {self.scale:g}, a typical depth is {np.median(metres):.2g} m "
                f"and the farthest {metres.max():.4g} m, which is not like a room. The usual scales are {SCALES}"
            )

    def __len__(self) -> int:
        return len(self._names)

    def read(self, number: int) -> tuple[np.ndarray, str]:
        path = self.folder / self._names[number]
        if path.suffix.lower() == ".npy":
            raw = _array(path)
        else:
            with open_image(path) as image:
                raw = np.array(image)
        if raw.ndim != 2:
            raise InputError(f"{path}: a depth map has two axes, but this has shape {raw.shape}.")
        raw = shrink(raw, SIZE)
        valid = np.isfinite(raw) & (raw > 0) & (raw != 65535)  # sensors mark holes with 0 or the largest value
        return np.where(valid, raw * self.scale, 0).astype(np.float32), str(path)


def _array(path: Path) -> np.ndarray:
    try:
        return np.lib.format.open_memmap(path, "r").squeeze()
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"{path}: not a readable array ({error}).") from None


def _mode(path: Path) -> str:
    if path.suffix.lower() == ".npy":
        array = _array(path)
        return "F" if array.ndim > 1 and min(array.shape[-2:]) >= LEAST_SIDE and array.dtype.kind in "iuf" else ""
    if not is_image(path.name) or path.suffix.lower() in (".jpg", ".jpeg"):
        return ""
    with open_image(path) as image:
        return image.mode


class DepthMaps:
    def __init__(self, sources: Sequence[TrajectoryDepths | DepthImages]) -> None:
        self.sources, self.sizes = sources, [len(source) for source in sources]

    def __getitem__(self, draws: Sequence[Draw]) -> DepthBatch:
        maps, names = zip(*(self.sources[draw.source].read(draw.sample) for draw in draws), strict=True)
        metres = np.stack([np.zeros((SIZE, SIZE), np.float32) if m is None else shrink(m, SIZE) for m in maps])
        counted = metres.any((1, 2)) & np.array([draw.counted for draw in draws])
        return DepthBatch(torch.from_numpy(metres), torch.from_numpy(counted), list(names))

    def largest(self, size: int) -> list[DepthBatch]:
        return [self[[Draw(0, 0, None, True)] * size]]


class DepthData(SampleData):
    """Depth maps for the tokenizer.

    Args:
        sources: Folders to train on: trajectories with depth, or depth images.
        val_sources: Held-out folders.
        depth_scale: Metres in one unit of the depth images, such as 0.001 for millimetres.
        batch_size: Maps in one pass, on each device; null for its share of `global_batch`.
        workers: Loader processes for each device.
        val_samples: Most maps in one validation.
        global_batch: Maps in one optimiser step, on any number of devices.
        allow_held_out: Train even on an evaluation split, or on what validation uses, as for a final model.
    """

    default_batch_size = 64

    def __init__(
        self,
        sources: list[Source | Path],
        val_sources: list[Source | Path] | None = None,
        depth_scale: float | None = None,
        batch_size: int | None = None,
        workers: int = 4,
        val_samples: int = 2048,
        global_batch: int | None = None,
        allow_held_out: bool = False,
    ) -> None:
        super().__init__(sources, val_sources or [], batch_size, workers, val_samples, global_batch)
        if depth_scale is not None and not 0 < depth_scale < math.inf:
            raise InputError(f"data.depth_scale must be positive, not {depth_scale}: {SCALES}")
        self.depth_scale, self.allow_held_out = depth_scale, allow_held_out

    def setup(self, stage: str) -> None:
        train, val = ([self._open(source) for source in group] for group in (self.sources, self.val_sources))
        if self.depth_scale is not None and not any(isinstance(found, DepthImages) for found in train + val):
            raise InputError("data.depth_scale applies to folders of depth images; trajectories are in metres already.")
        if not self.allow_held_out:
            compared = all(any(isinstance(found, DepthImages) for found in group) for group in (train, val))
            refuse_held_out(parts := [found.part(compared) for found in train])
            for found in val:
                refuse_shared(parts, found.part(compared, held_out=True), "data.val_sources")
        self.train_set = DepthMaps(train)
        self.val_set = DepthMaps(val) if val else self.train_set

    def _open(self, source: Source) -> TrajectoryDepths | DepthImages:
        if not source.path.is_dir() or (source.path / MANIFEST).exists() or holds_trajectories(source.path):
            return TrajectoryDepths(source)
        return DepthImages(source.path, self.depth_scale)
