"""A model's record of what it was trained on, and how much of a benchmark is in it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from geoscaffold.data.identities import Identities
from geoscaffold.errors import InputError
from geoscaffold.text import counted

KEY = "trained_on"  # in a checkpoint, a summary and a validation's scores
KINDS = "episodes", "questions", "scenes"


@dataclass(frozen=True)
class TrainedOn:
    marks: Mapping[str, np.ndarray]  # of each kind, sorted
    complete: bool  # false if some of the training left no record

    @classmethod
    def of(cls, sources: Iterable[Identities]) -> "TrainedOn":
        record = NOTHING
        for source in sources:
            record |= cls({kind: getattr(source, kind).marks for kind in KINDS}, source.complete)
        return record

    def __or__(self, other: "TrainedOn") -> "TrainedOn":
        marks = {kind: np.union1d(self.marks[kind], other.marks[kind]) for kind in KINDS}
        return TrainedOn(marks, self.complete and other.complete)

    def arrays(self) -> dict[str, np.ndarray]:
        return {**self.marks, "complete": np.array([self.complete])}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Any]) -> "TrainedOn":
        return cls({kind: np.asarray(arrays[kind]).copy() for kind in KINDS}, bool(arrays["complete"][0]))

    @classmethod
    def in_checkpoint(cls, checkpoint: Mapping[str, Any]) -> "TrainedOn":
        return cls.from_arrays(checkpoint[KEY]) if KEY in checkpoint else UNKNOWN

    @classmethod
    def read(cls, path: Path) -> "TrainedOn":
        try:
            return cls.from_arrays(load_file(path)) if path.exists() else UNKNOWN
        except (OSError, SafetensorError, KeyError, IndexError) as error:
            raise InputError(f"{path}: is damaged ({error}). Copy or export it again.") from None

    def write(self, path: Path) -> None:
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(save(self.arrays()))

    def overlap(self, scored: Identities) -> dict[str, Any]:
        """For each kind that is scored, how many it was trained on and `of` how many.

        Without a complete record a count is a lower bound, and None rather than 0.
        """
        counts: dict[str, Any] = {"complete": self.complete, "of": {}}
        for kind in KINDS:
            if items := getattr(scored, kind):
                count = int(items.among(self.marks[kind]).sum())
                counts[kind], counts["of"][kind] = count if count or self.complete else None, len(items)
        return counts


NOTHING = TrainedOn({kind: np.zeros(0, np.int64) for kind in KINDS}, complete=True)
UNKNOWN = TrainedOn(NOTHING.marks, complete=False)


def statement(overlap: Mapping[str, Any] | None) -> str:
    """An `overlap` in words. None stands for results that are older than the record."""
    shares = [
        f"{overlap[kind]:,} of the {counted(overlap['of'][kind], kind.removesuffix('s'))}"
        for kind in KINDS
        if overlap and overlap.get(kind) is not None
    ]
    if not (overlap and shares):
        return "It is not known how much of this data the model trained on: its training was not recorded in full."
    if overlap["complete"]:
        return f"The model trained on {' and '.join(shares)}."
    return f"The model trained on at least {' and '.join(shares)}. The rest is not known: its record is incomplete."
