"""A folder of Arrow IPC shards with one row per trajectory, which several processes may add to at once.

Stores and the layers that `annotate` adds are both packs. A shard appears whole or not at all, and never changes.
"""

import base64
import hashlib
import struct
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa

from geoscaffold.data import codecs
from geoscaffold.data.trajectories import Trajectory
from geoscaffold.digests import Files, remembered
from geoscaffold.errors import InputError
from geoscaffold.outputs import Output, exactly
from geoscaffold.targets import TARGETS

SHARD_BYTES = 2**27
SHARD_SECONDS = 60  # of work that a kill may cost
MAPPED_SHARDS = 4096  # Linux allows a process 65,530 mappings

SHARD_NAME = r"[0-9a-f]{20}\.arrow"
ADDITIONS = (*TARGETS, "pose", "labels")
HASHED = ("rgb", *TARGETS, "pose")
INDEX = pa.schema(
    [
        ("key", pa.int64()),
        ("digest", pa.int64()),
        ("id", pa.string()),
        ("skipped", pa.string()),
        ("steps", pa.int32()),
        ("instruction_count", pa.int32()),
        *((f"{name}_frames", pa.int32()) for name in ADDITIONS),
        *((f"{name}_generator", pa.string()) for name in ADDITIONS),
    ]
)
SCHEMA = pa.schema(
    [
        *INDEX,
        ("episode", pa.string()),
        ("scene", pa.string()),
        ("instructions", pa.list_(pa.string())),
        ("actions", pa.binary()),
        ("labels", pa.binary()),
        ("pose", pa.binary()),
        *((name, pa.list_(pa.large_binary())) for name in ("rgb", *TARGETS)),
    ]
)


def digest(name: str, actions: bytes) -> int:
    """What ties added targets to a walk, wherever it stands in its source."""
    return int.from_bytes(hashlib.blake2b(name.encode() + b"\0" + actions, digest_size=8).digest(), signed=True)


def action_bytes(actions: np.ndarray) -> bytes:
    return np.asarray(actions, np.uint8).tobytes()


def action_array(data: bytes) -> np.ndarray:
    return np.frombuffer(data, np.uint8).astype(np.int64)


class Recording:
    """What goes with each frame of one trajectory, compressed as it arrives."""

    def __init__(self) -> None:
        self.steps = 0
        self.poses: list[Sequence[float]] = []
        self.maps: dict[str, list[bytes | None]] = {name: [] for name in ("rgb", *TARGETS)}

    def append(
        self,
        rgb: np.ndarray | None = None,
        pose: Sequence[float] | None = None,
        targets: Mapping[str, np.ndarray] | None = None,
    ) -> None:
        """One frame. `pose` is x, y, z and yaw. Targets that are left out are marked missing."""
        given = {"rgb": rgb, **(targets or {})}
        for name, frames in self.maps.items():
            values = given.get(name)
            frames.append(None if values is None else codecs.encode(name, values))
        if pose is not None:
            self.poses.append(pose)
        self.steps += 1


class PackWriter:
    """One process's writer. Leaving the `with` block, even on an error, saves the rows that were finished.

    Skipped rows are no results, so they wait until a result has replaced any earlier job's.
    """

    def __init__(self, folder: Path, shard_bytes: int = SHARD_BYTES) -> None:
        self.output, self.shard_bytes = Output(folder), shard_bytes
        self._rows: list[dict[str, Any]] = []
        self._bytes, self._since, self._has_result = 0, time.monotonic(), False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.flush()

    def write(self, key: int, trajectory: Trajectory, recording: Recording, generator: str, **columns: Any) -> None:
        """`generator` says what made the recording's targets and poses, and any `labels` among the other columns."""
        steps = len(trajectory.actions)
        if not 0 < steps == recording.steps == len(trajectory.labels) or len(recording.poses) not in (0, steps):
            raise ValueError(f"Trajectory {trajectory.id} needs one frame, label and pose for each of {steps} actions.")
        row = {"key": key, "id": trajectory.id, "steps": steps, **columns}
        row["digest"] = digest(trajectory.id, action_bytes(trajectory.actions))
        row["pose"] = np.array(recording.poses, "<f8").tobytes() or None
        counts = {"pose": len(recording.poses), "labels": len(row.get("labels") or b"")}
        for name, frames in recording.maps.items():
            counts[name] = steps - frames.count(None)
            row[name] = frames if counts[name] else None
            self._bytes += sum(len(frame or b"") for frame in frames)
        for name in ADDITIONS:
            row[f"{name}_frames"], row[f"{name}_generator"] = counts[name], generator if counts[name] else None
        self._has_result = True
        self._append(row)

    def skip(self, key: int, name: str, reason: str) -> None:
        """Record that this key is done and yielded nothing, and why."""
        self._append({"key": key, "id": name, "skipped": reason or "no reason given"})

    def _append(self, row: dict[str, Any]) -> None:
        self._rows.append(row)
        if self._bytes >= self.shard_bytes or time.monotonic() - self._since >= SHARD_SECONDS:
            self.flush()

    def flush(self) -> None:
        if not (rows := self._rows) or (self.output.replacing and not self._has_result):
            return
        # Named after its rows, so that a shard can only ever be replaced by its equal.
        name = hashlib.blake2b(repr([(row["key"], row.get("skipped")) for row in rows]).encode(), digest_size=10)
        path = self.output.folder / f"{name.hexdigest()}.arrow"
        with self.output.writing(path) as scratch, scratch.open("wb") as file, pa.ipc.new_file(file, SCHEMA) as shard:
            shard.write_batch(pa.RecordBatch.from_pylist(rows, SCHEMA))
        self._rows, self._bytes, self._since = [], 0, time.monotonic()  # only now, in case that write is interrupted


class Pack:
    """The rows of a pack in the order of their keys, whoever wrote them and when. It holds no file open."""

    def __init__(self, folder: Path) -> None:
        self.files = exactly(SHARD_NAME)(folder)
        batches = [_read_index(path) for path in self.files]
        table = pa.Table.from_batches(batches, INDEX).combine_chunks()
        sizes = np.array([len(batch) for batch in batches], np.int64)
        keys, failed = table["key"].to_numpy(), table["skipped"].is_valid().to_numpy()

        # A key is written twice when a failure is retried, and then the success counts.
        order = np.lexsort((failed, keys))
        order = order[np.unique(keys[order], return_index=True)[1]]
        kept = order[~failed[order]]
        self.index = table.take(kept)
        self.skipped = table.select(["key", "id", "skipped"]).take(order[failed[order]])
        self._shard = np.repeat(np.arange(len(sizes)), sizes)[kept]
        self._kept, self._row = kept, kept - (np.cumsum(sizes) - sizes)[self._shard]
        self._mapped: dict[int, _Shard] = {}

    def __len__(self) -> int:
        return len(self._row)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_mapped": {}}

    def numbers(self, column: str) -> np.ndarray:
        return self.index[column].to_numpy().astype(np.int64)

    def hashes(self, name: str) -> np.ndarray:
        """Of each row's frames, targets or poses, or 0 where it has none. They do not depend on the sharding."""
        return self._hashes[:, HASHED.index(name)]

    @cached_property
    def _hashes(self) -> np.ndarray:
        found = remembered(([path] for path in self.files), f"hashes of {' '.join(HASHED)}", _hash_rows)
        data = b"".join(base64.b64decode(text) for text, _ in found)
        return np.frombuffer(data, "<i8").reshape(-1, len(HASHED))[self._kept]

    def dates(self) -> list[float]:
        """When each shard was written."""
        return [path.stat().st_mtime for path in self.files]

    def generators(self, name: str, rows: np.ndarray, frames: np.ndarray) -> Counter[str]:
        """The given rows' `frames`, summed by the generator that made `name` for them."""
        counts: Counter[str] = Counter()
        for generator, count in zip(self.index[f"{name}_generator"].take(rows).to_pylist(), frames, strict=True):
            counts[generator] += int(count)
        return +counts

    def failures(self) -> dict[int, tuple[str, str]]:
        """The id and the reason of each skipped key."""
        return {row["key"]: (row["id"], row["skipped"]) for row in self.skipped.to_pylist()}

    def value(self, column: str, index: int) -> Any:
        return self._open(index).batch.column(column)[self._row[index]].as_py()

    def poses(self, index: int) -> np.ndarray | None:
        data = self.value("pose", index)
        return None if data is None else np.frombuffer(data, "<f8").reshape(-1, 4).copy()

    def maps(self, name: str, index: int, steps: Sequence[int]) -> list[Any]:
        """Decoded frames or targets; None where missing."""
        shard, row = self._open(index), self._row[index]
        rows, offsets, data = shard.column(name)
        first, count = int(rows[row]), int(rows[row + 1] - rows[row])
        if not count:
            return [None] * len(steps)
        maps = []
        for step in steps:
            if not 0 <= step < count:
                raise IndexError(f"Step {step} of a trajectory of {count}.")
            blob = data[offsets[first + step] : offsets[first + step + 1]]
            try:
                maps.append(codecs.decode(name, blob) if len(blob) else None)
            except (OSError, ValueError, struct.error):
                where = f"step {step} of trajectory {self.value('id', index)}"
                raise _damaged(shard.path, f"the {name} at {where} cannot be decoded") from None
        return maps

    def broken_frames(self, index: int) -> Iterator[str]:
        for name in ("rgb", *TARGETS):
            for step in range(self.index["steps"][index].as_py()):
                try:
                    self.maps(name, index, [step])
                except InputError as error:
                    yield str(error)

    def _open(self, index: int) -> "_Shard":
        number = int(self._shard[index])
        if number not in self._mapped:
            if len(self._mapped) >= MAPPED_SHARDS:
                del self._mapped[next(iter(self._mapped))]
            self._mapped[number] = _Shard(self.files[number])
        return self._mapped[number]


class _Shard:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._columns: dict[str, tuple[np.ndarray, np.ndarray, memoryview]] = {}
        try:
            with pa.memory_map(str(path)) as file:  # the mapping outlives the descriptor
                self.batch = pa.ipc.open_file(file).get_batch(0)
            self.batch.validate(full=True)
        except (OSError, pa.ArrowException) as error:
            raise _damaged(path, error) from None

    def column(self, name: str) -> tuple[np.ndarray, np.ndarray, memoryview]:
        """Each row's first frame, each frame's first byte, and the bytes."""
        if name not in self._columns:
            lists = self.batch.column(name)
            _, offsets, data = lists.values.buffers()
            self._columns[name] = (
                lists.offsets.to_numpy(),
                np.frombuffer(offsets or b"", "<i8"),
                memoryview(data or b""),
            )
        return self._columns[name]


def _hash_rows(files: Files) -> str:
    shard, hashes = _Shard(Path(files[0])), []
    for row, pose in enumerate(shard.batch.column("pose").to_pylist()):
        for rows, offsets, data in map(shard.column, HASHED[:-1]):
            hashes.append(_hash(data[offsets[rows[row]] : offsets[rows[row + 1]]] if len(data) else b""))
        hashes.append(_hash(pose or b""))
    return base64.b64encode(b"".join(hashes)).decode()


def _hash(data: bytes | memoryview) -> bytes:
    return hashlib.sha256(data).digest()[:8] if len(data) else bytes(8)


def _read_index(path: Path) -> pa.RecordBatch:
    options = pa.ipc.IpcReadOptions(included_fields=list(range(len(INDEX))), use_threads=False)
    try:
        with pa.OSFile(str(path)) as file:
            batch = pa.ipc.open_file(file, options=options).get_batch(0)
        batch.validate(full=True)
    except (OSError, ValueError, pa.ArrowException) as error:
        raise _damaged(path, error) from None
    if batch.schema != INDEX:
        raise _damaged(path, "it has other columns")
    return batch


def _damaged(path: Path, cause: object) -> InputError:
    return InputError(f"{path}: damaged ({cause}). Delete this file and run the command that wrote it again.")
