"""What `annotate` adds to a source. The source itself is never changed.

A targets folder holds `source.json`, which says what it belongs to, and one pack for each layer. A row's key is made of
its trajectory's id, actions and frames, so it survives moving, reordering or thinning the source, and is never read
beside other frames.

Version 1 of a layer left the frames out of its keys. Such rows are taken on trust until `annotate` lists, in
`bound.json`, the full keys for which they stand.
"""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np

from geoscaffold.data.footage import footage
from geoscaffold.data.layout import Layout
from geoscaffold.data.packs import ADDITIONS, SHARD_NAME, Pack, action_array
from geoscaffold.data.store import Store
from geoscaffold.data.trajectories import Trajectory
from geoscaffold.files import MANIFEST, read_json, read_manifest, write_json
from geoscaffold.outputs import Kind, Output, exactly
from geoscaffold.provenance import is_later
from geoscaffold.rig import Rig
from geoscaffold.targets import TARGETS

LAYERS = ("replay", "labels", *TARGETS)  # where two have a target the earlier counts, so a simulator beats a model
ORIGIN, SHEET, FINISHED, BOUND = "source.json", "sheet.png", "finished.json", "bound.json"
FOLDER = Kind("targets", 1, exactly(ORIGIN, SHEET))
LAYER = Kind("layer", 2, exactly(BOUND, SHARD_NAME, FINISHED))


def default_folder(source: Path) -> Path:
    return (source.parent if source.is_file() else source) / "targets"


@dataclass(frozen=True)
class Origin:
    """How `annotate` opened the source."""

    source: Path
    episodes: Path | None
    rig: Rig | None

    def write(self, folder: Path) -> None:
        def spellings(path: Path | None) -> list[str]:  # one holds if both are moved, the other if only we are
            return [] if path is None else [os.path.relpath(path.resolve(), folder.resolve()), str(path.resolve())]

        paths = {"source": spellings(self.source), "episodes": spellings(self.episodes)}
        Output(folder).write(folder / ORIGIN, write_json, paths | {"rig": self.rig and asdict(self.rig)})

    @classmethod
    def read(cls, folder: Path) -> "Origin | None":
        if not (folder / ORIGIN).is_file():
            return None
        read_manifest(folder, FOLDER.name, FOLDER.version)
        record = read_json(folder / ORIGIN)

        def find(spellings: list[str]) -> Path | None:
            return next(((folder / path).resolve() for path in spellings if (folder / path).exists()), None)

        source = find(record["source"]) or Path(record["source"][-1])
        return cls(source, find(record["episodes"]), record["rig"] and Rig(**record["rig"]))


def keys_of(source: Layout) -> np.ndarray:
    """The key of each trajectory's row in a layer."""
    return source.digests ^ footage(source).hashes


class Layer:
    def __init__(self, folder: Path, source: Layout) -> None:
        self.settings = read_manifest(folder, LAYER.name, LAYER.version)
        self.folder, self.pack = folder, Pack(folder)
        self.keys, stored = keys_of(source), self.pack.numbers("key")
        self.unbound = read_json(folder / MANIFEST)["version"] == 1 and not (folder / BOUND).exists()
        if self.unbound:  # a store that this release began is newer than any such layer
            self.trusted = np.full(len(source), not isinstance(source, Store) or source.adopted)
        else:
            self.trusted = np.isin(self.keys, read_json(folder / BOUND) if (folder / BOUND).exists() else [])
        self.doubtful = self.unbound and is_later(footage(source).modified, min(self.pack.dates(), default=np.inf))
        self._walks = source.digests
        trusted_rows = np.where(self.trusted, _find(source.digests, stored), -1)
        self.rows = np.where((rows := _find(self.keys, stored)) < 0, trusted_rows, rows)  # of each trajectory

    def differences(self, rig: Rig) -> list[str]:
        """How the rig that it was made for differs from this one, in what matters to it."""
        made_for = Rig(**self.settings.get("rig", asdict(rig)))
        if self.folder.name in TARGETS:  # a model made it from each frame alone
            made_for = replace(made_for, turn_angle=rig.turn_angle)
        return made_for.differences(rig)

    def coverage(self, name: str) -> np.ndarray:
        return np.append(self.pack.numbers(f"{name}_frames"), 0)[self.rows]

    def hashes(self, name: str) -> np.ndarray:
        return np.append(self.pack.hashes(name), 0)[self.rows]

    def failures(self) -> dict[int, tuple[str, str]]:
        """The id and the reason of each trajectory that failed with the frames that it has now."""
        failed, found = self.pack.failures(), {}
        for index in np.flatnonzero(self.rows < 0).tolist() if failed else []:
            if failure := failed.get(self.keys[index]) or (self.trusted[index] and failed.get(self._walks[index])):
                found[index] = failure
        return found

    def outdated(self, name: str) -> np.ndarray:
        """Which trajectories it has `name` for, but only as made from other frames."""
        walks = self.pack.numbers("digest")[self.pack.numbers(f"{name}_frames") > 0]
        outdated = np.isin(self._walks, walks) & (self.rows < 0)
        outdated[list(self.failures())] = False
        return outdated


def _find(keys: np.ndarray, stored: np.ndarray) -> np.ndarray:
    """Where each key is among the sorted `stored` ones, or -1."""
    return np.where(np.isin(keys, stored), np.searchsorted(stored, keys), -1)


class Layered(Layout):
    """A source seen through the layers of a targets folder."""

    def __init__(self, base: Layout, folder: Path, path: Path, names: Sequence[str] = LAYERS) -> None:
        self.base, self.path = base, path
        self.layers: list[Layer] = []
        self.stale: list[str] = []  # why each layer that was made for another rig is not read
        for layer in (Layer(folder / name, base) for name in names if (folder / name / MANIFEST).is_file()):
            if not (differences := layer.differences(base.rig)):
                self.layers.append(layer)
            elif len(layer.pack):
                self.stale.append(
                    f"{layer.folder}: was made for another rig than the trajectories' ({', '.join(differences)}). "
                    "Make it again with `annotate --overwrite`, or delete this folder."
                )
        self.kind, self.rig, self.splits, self.digests = base.kind, base.rig, base.splits, base.digests
        self.lengths = base.lengths
        self._labels = next(
            (layer for layer in self.layers if layer.folder.name == "labels" and layer.pack.files), None
        )
        # A walk that --relabel did not reach still has the policy's mistakes as labels. Training draws each walk once
        # for each of its instructions, so counting none leaves it out.
        self._mislabelled = (self.coverage("labels") < self.lengths) & (self._labels is not None)
        self.instruction_counts = np.where(self._mislabelled, 0, base.instruction_counts)
        self.targets = frozenset(name for name in (*TARGETS, "pose") if self.coverage(name).any())

    def _rows(self, index: int) -> Iterator[tuple[Pack, int]]:
        return ((layer.pack, int(layer.rows[index])) for layer in self.layers if layer.rows[index] >= 0)

    def __getitem__(self, index: int) -> Trajectory:
        for pack, row in self._rows(index):
            if labels := pack.value("labels", row):
                return replace(self.base[index], labels=action_array(labels))
        return self.base[index]

    def rgb(self, index: int, steps: Sequence[int]) -> list[np.ndarray]:
        return self.base.rgb(index, steps)

    def target(self, name: str, index: int, steps: Sequence[int]) -> list[np.ndarray | None]:
        maps = self.base.target(name, index, steps)
        for pack, row in self._rows(index):
            if gaps := [place for place, values in enumerate(maps) if values is None]:
                for place, values in zip(gaps, pack.maps(name, row, [steps[place] for place in gaps]), strict=True):
                    maps[place] = values
        return maps

    def poses(self, index: int) -> np.ndarray | None:
        found = [self.base.poses(index), *(pack.poses(row) for pack, row in self._rows(index))]
        return next((poses for poses in found if poses is not None), None)

    def episode_id(self, index: int) -> str:
        return self.base.episode_id(index)

    def coverage(self, name: str) -> np.ndarray:
        return np.max([self.base.coverage(name), *(layer.coverage(name) for layer in self.layers)], axis=0)

    def generators(self, name: str) -> Counter[str]:
        counts, covered = self.base.generators(name), self.base.coverage(name)
        for layer in self.layers:
            added = (layer.coverage(name) - covered).clip(min=0)
            counts += layer.pack.generators(name, layer.rows[added > 0], added[added > 0])
            covered = covered + added
        return counts

    def notes(self) -> list[str]:
        notes = self.base.notes()
        if count := self._mislabelled.sum():
            notes.append(f"Left out of training, as --relabel gave them no labels: {count:,} of {len(self):,} walks.")
        for layer in self.layers:
            failures = dict.fromkeys(layer.failures().values())
            notes += [f"Trajectory {name} has no {layer.folder.name}: {why}" for name, why in failures]
            if layer.doubtful:
                notes.append(f"{layer.folder}: is older than the frames. If they have changed, `annotate --overwrite`.")
        return notes

    def actions_are_labels(self) -> bool:
        return self.base.actions_are_labels() and self._labels is None

    def faults(self) -> Iterator[str]:
        yield from self.stale
        if self._labels and self._mislabelled.all():
            yield f"{self._labels.folder}: --relabel labelled no trajectory. Run it again, or delete this folder."
        for layer in self.layers:
            if len(layer.pack) and not (layer.folder / FINISHED).exists():
                yield f"{layer.folder}: unfinished. Run the same `annotate` to finish it, or delete this folder."
        yield from self.base.faults()
        for layer in self.layers:
            lost = np.any([layer.outdated(name) & (self.coverage(name) < self.lengths) for name in ADDITIONS], axis=0)
            if lost.any():
                yield (
                    f"{layer.folder}: was made from other frames than {lost.sum():,} of the trajectories have now, "
                    f"such as {self.base[int(lost.argmax())].id}. Run `annotate` again, or delete this folder."
                )

    def broken_frames(self, index: int) -> Iterator[str]:
        yield from self.base.broken_frames(index)
        for pack, row in self._rows(index):
            yield from pack.broken_frames(row)
