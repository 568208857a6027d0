"""The frames of each trajectory, known by what they hold."""

from collections.abc import Iterator
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from geoscaffold.data.folders import Folders
from geoscaffold.data.layout import Layout
from geoscaffold.data.store import Store
from geoscaffold.digests import Files, of_groups
from geoscaffold.errors import InputError


class Footage(NamedTuple):
    hashes: np.ndarray  # (trajectories,) int64
    modified: float  # when the newest frame was written


_KNOWN: WeakKeyDictionary[Layout, Footage] = WeakKeyDictionary()


def footage(source: Layout) -> Footage:
    """Of a store or of folders, as they were when this was first asked of the open source."""
    if source not in _KNOWN:
        if isinstance(source, Store):
            _KNOWN[source] = Footage(source.pack.hashes("rgb"), max(source.pack.dates(), default=0))
        else:
            assert isinstance(source, Folders)
            hashes, modified = bytearray(), 0.0
            for content in of_groups(_frame_files(source)):
                hashes += bytes.fromhex(content.digest[:16])
                modified = max(modified, content.modified)
            _KNOWN[source] = Footage(np.frombuffer(hashes, "<i8"), modified)
    return _KNOWN[source]


def _frame_files(source: Folders) -> Iterator[Files]:
    for index in range(len(source)):
        try:
            folder, names = source.frames(index)
        except InputError:  # one of the source's `faults`
            yield []
        else:
            yield [f"{folder}/{name}" for name in names]
