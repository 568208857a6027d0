"""Opens any source of trajectories."""

from pathlib import Path

from geoscaffold.data.layout import Layout
from geoscaffold.data.store import Store
from geoscaffold.rig import Rig


def open_trajectories(path: Path, episodes: Path | None = None, rig: Rig | None = None) -> Layout:
    return Store(path)
