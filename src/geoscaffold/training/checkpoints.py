"""Checkpoint files: written atomically, read without unpickling objects, and marked with their kind and version.

A sharded `NAME.ckpt` holds placeholders for its large tensors, whose rows are in `NAME.shards/`, one file a process.
"""

import json
import pickle
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from geoscaffold.bundle import refuse_code
from geoscaffold.errors import InputError
from geoscaffold.files import atomic, check_format
from geoscaffold.ledger import Ledger
from geoscaffold.outputs import Output

HEADER = "geoscaffold"  # the key under which a checkpoint describes itself
SHARDS = "shards"  # the key under which it names its shards, if it has any
POLICY, TOKENIZER = "policy-checkpoint", "tokenizer-checkpoint"
VERSION = 1
LAST = Path("checkpoints", "last.ckpt")  # within a run's folder


@dataclass
class _Split:
    """A tensor whose rows are still in the shards."""

    parts: list[Tensor]


def checkpoint_file(path: Path) -> Path:
    """A run's folder stands for its last checkpoint."""
    return path / LAST if (path / LAST).exists() else path


def read_checkpoint(path: Path, kind: str | None = None) -> dict[str, Any]:
    """A checkpoint with whole weights. The optimiser's state costs nothing unless it is `joined` and used."""
    checkpoint = open_checkpoint(path, kind)
    for name, text in checkpoint[HEADER].get("backbone_files", {}).items():
        if Path(name).name.lower() == "config.json":
            refuse_code(path, json.loads(text))
    return checkpoint | {"state_dict": joined(checkpoint["state_dict"])}


def open_checkpoint(path: Path, kind: str | None = None) -> dict[str, Any]:
    """Memory-mapped, with sharded tensors still to be `joined`. `path` may be a run's folder."""
    if not (path := checkpoint_file(path)).is_file():
        raise InputError(f"{path}: no such checkpoint.")
    checkpoint = _load(path)
    header = checkpoint.get(HEADER) if isinstance(checkpoint, dict) else None
    is_tokenizer = isinstance(header, dict) and header.get("kind") == TOKENIZER
    check_format(path, header, kind or (TOKENIZER if is_tokenizer else POLICY), VERSION)
    if not (shards := checkpoint.pop(SHARDS, None)):
        return checkpoint
    files = [_shard_file(path, shards["name"], rank) for rank in range(shards["count"])]
    for missing in (file for file in files if not file.is_file()):
        raise InputError(f"{path}: is sharded, and {missing} is missing. The file and its folder move together.")
    rows = zip(*map(_load, files), strict=True)
    return map_tensors(lambda tensor: _Split(list(next(rows))) if tensor.is_meta else tensor, checkpoint)


def damaged_files(path: Path) -> list[str]:
    """A sentence for the checkpoint and each shard that fails its own checksums, which loading does not look at."""
    path, faults = checkpoint_file(path), []
    for file in (path, *sorted(path.with_suffix(".shards").glob("*/[0-9]*.pt"))):
        try:
            with zipfile.ZipFile(file) as archive:
                cause = archive.testzip() and "its bytes differ from their checksum"
        except zipfile.BadZipFile as error:
            cause = str(error)
        if cause:
            faults.append(f"{file}: is damaged ({cause}).")
    return faults


def joined(stored: Any) -> Any:
    """Any part of a checkpoint, with its tensors whole."""
    return tree_map_only(_Split, lambda split: torch.cat(split.parts), stored)


def map_tensors(change: Callable[[Tensor], Any], checkpoint: dict[str, Any]) -> dict[str, Any]:
    """In a fixed order, by which a checkpoint's shards are matched to its placeholders."""
    return tree_map_only(Tensor, change, checkpoint)


def write_checkpoint(checkpoint: dict[str, Any], path: Path, run: Output) -> None:
    ledger, path = _ledger(path, run)
    with ledger.writing(path) as scratch:
        _save(checkpoint, scratch)
    run.replace()
    _remove_shards(path, ledger, keep=checkpoint.get(SHARDS, {}).get("name"))


def write_shard(rows: list[Tensor], path: Path, name: str, rank: int, run: Output) -> None:
    """It is no result until the checkpoint that names it is written."""
    ledger, path = _ledger(path, run)
    ledger.expect(file := _shard_file(path, name, rank))
    with atomic(file) as scratch:
        _save(rows, scratch)


def remove_checkpoint(path: Path, run: Output) -> None:
    ledger, path = _ledger(path, run)
    ledger.remove(path)
    _remove_shards(path, ledger)


def _ledger(path: Path, run: Output) -> tuple[Ledger, Path]:
    """The ledger that records `path`, and `path` as that knows it. A folder outside the run has one of its own."""
    for folder in (run.folder.absolute(), run.folder.resolve()):
        if path.absolute().is_relative_to(folder) and ".." not in (inner := path.absolute().relative_to(folder)).parts:
            return run, run.folder / inner
    path.parent.mkdir(parents=True, exist_ok=True)
    return Ledger(path.parent), path


def _remove_shards(path: Path, ledger: Ledger, keep: str | None = None) -> None:
    """Those of the checkpoints that were at `path` before, and of any whose writing was cut short."""
    if (folder := path.with_suffix(".shards")).exists():
        stale = (file for file in ledger.recorded() if file.parent.parent == folder and file.parent.name != keep)
        ledger.remove(*stale)


def _shard_file(path: Path, name: str, rank: int) -> Path:
    return path.with_suffix(".shards") / Path(name).name / f"{rank}.pt"


def _save(value: Any, path: Path) -> None:
    with path.open("wb") as file:
        torch.save(value, file)


def _load(path: Path) -> Any:
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:
        raise InputError(f"{path}: holds pickled objects, which geoscaffold never writes and will not run.") from None
    except (RuntimeError, EOFError, OSError):
        raise InputError(f"{path}: is not a checkpoint, or is cut short.") from None
