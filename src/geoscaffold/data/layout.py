"""What `check` and `annotate` need of a source of trajectories, beyond what training does."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator
from itertools import islice

import numpy as np

from geoscaffold.data.trajectories import Trajectories
from geoscaffold.errors import InputError


class Layout(Trajectories):
    kind: str
    digests: np.ndarray  # (trajectories,) see `packs.digest`

    @abstractmethod
    def episode_id(self, index: int) -> str:
        """The episode that this trajectory walked."""

    @abstractmethod
    def faults(self) -> Iterator[str]:
        """Every fault that shows without decoding a frame."""

    @abstractmethod
    def broken_frames(self, index: int) -> Iterator[str]:
        """Decode all of one trajectory, and describe each frame that fails."""

    def actions_are_labels(self) -> bool:
        """Whether this looks like DAgger data that is labelled with the policy's own actions."""
        return False

    def coverage(self, name: str) -> np.ndarray:
        """How many frames of each trajectory have a target, a "pose", or "labels" from our expert."""
        return np.zeros(len(self), np.int64)

    def generators(self, name: str) -> Counter[str]:
        """How many frames each generator made that for."""
        return Counter()

    def notes(self) -> list[str]:
        """What users should know about this data, short of a fault."""
        return []

    def verify(self) -> None:
        faults = list(islice(self.faults(), 4))
        if faults:
            more = f" There is more: `geoscaffold check {self.path}` lists everything." if faults[3:] else ""
            raise InputError(" ".join(faults[:3]) + more)
