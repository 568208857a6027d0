"""Loading samples in an order that any number of processes can share, and resume."""

import math
import multiprocessing.util
import os
import signal
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader

from geoscaffold.errors import InputError, require_within


@dataclass
class Source:
    """A folder of training data.

    Args:
        path: A collected store, or a StreamVLN or JanusVLN folder; for Stage I also a folder of depth images.
        weight: How many times each of its samples is seen in an epoch. With 0.25, a fresh quarter is drawn each time.
        episodes: The episode file that holds a JanusVLN folder's instructions.
        rig: The camera and steps of a folder that does not record them, such as `paper` or `rxr`.
    """

    path: Path
    weight: float = 1.0
    episodes: Path | None = None
    rig: str | None = None

    def __post_init__(self) -> None:
        if not 0 < self.weight < np.inf:
            raise InputError(f"{self.path}: its weight must be positive, not {self.weight}.")


class Draw(NamedTuple):
    source: int
    sample: int
    seed: tuple[int, ...] | None  # for augmentation; None in validation
    counted: bool  # false for the filler of a process that a pass has no sample for


def shrink(values: np.ndarray, side: int) -> np.ndarray:
    """The nearest pixels on a square grid. Averaging would invent depths across edges and holes."""
    rows, columns = ((2 * np.arange(side) + 1) * size // (2 * side) for size in values.shape[-2:])
    return values.take(rows, axis=-2).take(columns, axis=-1)


class SampleData(LightningDataModule):
    """Each epoch is one permutation, cut into batches that the processes take in turn."""

    train_set: Any  # has `sizes`, one for each source, and maps a list of draws to a batch
    val_set: Any
    default_batch_size: int  # where neither it nor a global batch is given

    def __init__(
        self,
        sources: Sequence[Source | Path],
        val_sources: Sequence[Source | Path],
        batch_size: int | None,
        workers: int,
        val_samples: int,
        global_batch: int | None,
    ) -> None:
        super().__init__()
        if not sources:
            raise InputError("data.sources is empty.")
        require_within("data", 1, math.inf, batch_size=batch_size, global_batch=global_batch, val_samples=val_samples)
        require_within("data", 0, math.inf, workers=workers)
        self.sources, self.val_sources = (
            [source if isinstance(source, Source) else Source(Path(source)) for source in group]
            for group in (sources, val_sources)
        )
        self.global_batch, self.workers, self.val_samples = global_batch, workers, val_samples
        self.batch_size: Any = batch_size or (None if global_batch else self.default_batch_size)  # None until planned
        self.seed, self.epoch, self.done = torch.initial_seed(), 0, 0  # `done` counts this epoch's samples

    @property
    def rank_and_count(self) -> tuple[int, int]:
        return (self.trainer.global_rank, self.trainer.world_size) if self.trainer else (0, 1)

    @property
    def passes(self) -> int:
        return self.trainer.accumulate_grad_batches if self.trainer else 1

    @property
    def step_size(self) -> int:
        """Samples in an optimiser step, over all processes and passes."""
        return self.global_batch or self.batch_size * self.rank_and_count[1] * self.passes

    def pass_start(self, index: int) -> int:
        """The place in an epoch at which a pass starts. A step's samples need not divide evenly among its passes."""
        return index * self.step_size // self.passes

    def pass_of(self, place: int) -> int:
        return ((place + 1) * self.passes - 1) // self.step_size

    @property
    def shares(self) -> list[int]:
        """How many samples each source gives to an epoch."""
        return [max(1, round(s.weight * size)) for s, size in zip(self.sources, self.train_set.sizes, strict=True)]

    @property
    def contents(self) -> list[str]:
        """A hash of each source, if there is a cheap one."""
        return []

    def train_dataloader(self) -> DataLoader[Any]:
        self.state_dict()  # hashes the sources now, so that no save waits for that or fails on it
        needed = math.ceil(self.step_size / self.rank_and_count[1] / self.passes)
        if self.batch_size and self.batch_size < needed:
            raise InputError(f"data.global_batch needs a data.batch_size of {needed}, or more accumulated batches.")
        self.batch_size = needed
        return self._loader(self.train_set, _Batches(self, sum(self.shares), training=True))

    def val_dataloader(self) -> DataLoader[Any]:
        return self._loader(self.val_set, self._validation_batches())

    def first_validation_batch(self) -> Any:
        return self.val_set[next(iter(self._validation_batches()))]

    def _validation_batches(self) -> "_Batches":
        count = min(sum(self.val_set.sizes), self.val_samples if self.val_sources else self.batch_size)
        return _Batches(self, count, training=False)

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        if isinstance(batch, InputError):
            raise batch
        if self.trainer and self.trainer.training:
            rank, self.done = self.rank_and_count[0], self.pass_start(self.pass_of(self.done) + 1)
            if self.done >= sum(self.shares):
                self.epoch, self.done = self.epoch + 1, 0
            # Dropout then depends on the place in the data alone, not on what was drawn before a restart.
            torch.manual_seed(hash((self.seed, self.epoch, self.done, rank)))
        return batch

    def state_dict(self) -> dict[str, Any]:
        place = {"seed": self.seed, "epoch": self.epoch, "done": self.done}
        return place | {"shares": self.shares, "contents": self.contents}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.seed, self.epoch, self.done = state["seed"], state["epoch"], state["done"]

    def _loader(self, dataset: Any, batches: "_Batches") -> DataLoader[Any]:
        leaving = multiprocessing.RawValue("b", 0)
        # Runs as this process ends, just before it sends SIGTERM to the workers that are left and waits for them.
        multiprocessing.util.Finalize(None, setattr, (leaving, "value", 1), exitpriority=0)
        return DataLoader(
            _Reported(dataset),
            sampler=batches,
            batch_size=None,
            collate_fn=_as_is,
            num_workers=self.workers,
            worker_init_fn=partial(_outlast_signals, leaving),
            pin_memory=bool(self.trainer and self.trainer.strategy.root_device.type == "cuda"),
            generator=torch.Generator(),
        )


class _Batches:
    def __init__(self, data: SampleData, samples: int, training: bool) -> None:
        self.data, self.samples, self.training = data, samples, training

    def __len__(self) -> int:
        return len(self._edges(0)) - 1

    def _edges(self, done: int) -> list[int]:
        """The places at which the passes start, and at which the last one ends."""
        data = self.data
        if not self.training:
            return [*range(0, self.samples, data.batch_size * data.rank_and_count[1]), self.samples]
        later = range(data.pass_of(done) + 1, data.pass_of(self.samples - 1) + 1)
        return [done, *map(data.pass_start, later), self.samples]

    def __iter__(self) -> Iterator[list[Draw]]:
        data, (rank, count) = self.data, self.data.rank_and_count
        epoch, done = data.epoch, data.done * self.training  # they move on while workers read ahead
        if self.training:
            sizes, random = data.train_set.sizes, np.random.default_rng([data.seed, epoch])
            starts = np.cumsum([0, *sizes])
            drawn = zip(starts, sizes, data.shares, strict=False)
            order = random.permutation(np.concatenate([a + np.resize(random.permutation(n), k) for a, n, k in drawn]))
        else:
            starts = np.cumsum([0, *data.val_set.sizes])
            order = np.random.default_rng(0).choice(starts[-1], self.samples, replace=False)
        for first, end in pairwise(self._edges(done)):
            places = range(first + rank, end, count)
            draws = []
            for place in places or [0]:
                source = int(np.searchsorted(starts, order[place], side="right")) - 1
                seed = (data.seed, epoch, place) if self.training else None
                draws.append(Draw(source, int(order[place] - starts[source]), seed, bool(places)))
            yield draws


class _Reported(torch.utils.data.Dataset[Any]):
    """Hands bad input to the main process as a value, since a worker would bury the message in its traceback."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __getitem__(self, draws: list[Draw]) -> Any:
        try:
            return self.dataset[draws]
        except InputError as error:
            return error


def _outlast_signals(leaving: Any, _: int) -> None:
    """A terminal or a scheduler signals every process, but the run still needs batches to finish its step and save."""
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0) if leaving.value else None)
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def _as_is(batch: Any) -> Any:
    return batch
