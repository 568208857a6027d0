"""Opens any source of trajectories."""

from itertools import islice
from pathlib import Path

from geoscaffold.data import janusvln, layers
from geoscaffold.data.foreign import DEPTH, foreign_folder
from geoscaffold.data.layers import Layered, Origin
from geoscaffold.data.layout import Layout
from geoscaffold.data.packs import SHARD_NAME
from geoscaffold.data.store import Store
from geoscaffold.data.streamvln import StreamVLN, annotation_files
from geoscaffold.errors import InputError
from geoscaffold.files import MANIFEST, taking_paths
from geoscaffold.outputs import exactly
from geoscaffold.recording import recorded_rig
from geoscaffold.rig import Rig

LOOKED_AT = 50  # folders at each depth, in search of a source


@taking_paths
def open_trajectories(path: Path, episodes: Path | None = None, rig: Rig | None = None) -> Layout:
    """A store, a StreamVLN folder or annotation file, or a JanusVLN folder, with whatever `annotate` has added.

    `path` may also be the `--out` of `annotate`, which stands for its source. JanusVLN's folders need `episodes`.
    Folders record no camera, so `rig` gives it. Both default to what `annotate` was told.
    """
    origin, folder = locate(path, episodes, rig)
    base = open_source(origin)
    return Layered(base, folder, path) if (folder / layers.ORIGIN).is_file() else base


def locate(
    path: Path, episodes: Path | None = None, rig: Rig | None = None, out: Path | None = None
) -> tuple[Origin, Path]:
    """How to open the source that `path` stands for, and where its targets folder is or would be."""
    if not path.exists():
        raise InputError(f"{path}: no such file or folder.")
    pointer = Origin.read(path)
    source = pointer.source if pointer else path
    if not source.exists():
        raise InputError(
            f"{path}: holds targets for {source}, which is gone. "
            f"If it has moved, run `geoscaffold annotate NEW_PLACE --out {path}` with the same options."
        )
    folder = out or (path if pointer else layers.default_folder(path))
    recorded = Origin.read(folder) or Origin(source, None, None)
    if out and recorded.source.exists() and not recorded.source.samefile(source):
        raise InputError(f"{out}: holds the targets of {recorded.source}. Choose another folder.")
    return Origin(source, episodes or recorded.episodes, rig or recorded.rig), folder


def holds_trajectories(folder: Path) -> bool:
    """Whether a folder is in one of other projects' layouts."""
    return bool(annotation_files(folder) or janusvln.find_root(folder))


def trajectories_below(folder: Path) -> str | None:
    """For a folder that is above the one to name, the rest of a sentence that says so."""
    for depth in range(1, DEPTH + 1):
        for inner in sorted(islice(folder.glob("[!.]*/" * depth), LOOKED_AT)):
            if _is_store(inner) or holds_trajectories(inner):
                return f"has trajectories only further down. Name one folder of them, such as {inner}."
    return None


def _is_store(folder: Path) -> bool:
    return (folder / MANIFEST).is_file() and bool(exactly(SHARD_NAME)(folder))


def open_source(origin: Origin) -> Layout:
    """The source alone, without layers."""
    path = origin.source
    if origin.episodes and not origin.episodes.is_file():
        raise InputError(f"{origin.episodes}: no such episode file.")
    if annotation_files(path):
        return StreamVLN(path, origin.episodes, origin.rig or recorded_rig(path))
    if recorded_rig(path):
        raise InputError(f"{path}: holds no recorded walk that ends in STOP and has a frame for every action.")
    if (path / MANIFEST).is_file():
        store = Store(path)
        if origin.rig and (differences := origin.rig.differences(store.rig)):
            raise InputError(f"{path}: was collected with another rig than the one given: {', '.join(differences)}.")
        return store
    if root := janusvln.find_root(path):
        return janusvln.JanusVLN(path, root, origin.episodes, origin.rig)
    if other := foreign_folder(path) or trajectories_below(path):
        raise InputError(f"{path}: {other}")
    raise InputError(
        f"{path}: holds no trajectories. Expected a store from `geoscaffold collect`, StreamVLN's annotations.json, "
        "or JanusVLN's EPISODE/step_0000_ACTION.png folders."
    )
