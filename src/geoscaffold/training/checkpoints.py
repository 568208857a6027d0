"""Checkpoint files: written atomically, read without unpickling objects, and marked with their kind and version."""

import pickle
from pathlib import Path
from typing import Any

import torch

from geoscaffold.errors import InputError
from geoscaffold.files import atomic, check_format

HEADER = "geoscaffold"  # the key under which a checkpoint describes itself
POLICY, TOKENIZER = "policy-checkpoint", "tokenizer-checkpoint"
VERSION = 1
LAST = Path("checkpoints", "last.ckpt")  # within a run's folder


def read_checkpoint(path: Path, kind: str | None = None) -> dict[str, Any]:
    """Memory-mapped, so that the optimiser's state costs nothing unless it is used. `path` may be a run's folder."""
    if (path / LAST).exists():
        path = path / LAST
    if not path.is_file():
        raise InputError(f"{path}: no such checkpoint.")
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:
        raise InputError(f"{path}: holds pickled objects, which geoscaffold never writes and will not run.") from None
    except (RuntimeError, EOFError, OSError):
        raise InputError(f"{path}: is not a checkpoint, or is cut short.") from None
    header = checkpoint.get(HEADER) if isinstance(checkpoint, dict) else None
    is_tokenizer = isinstance(header, dict) and header.get("kind") == TOKENIZER
    check_format(path, header, kind or (TOKENIZER if is_tokenizer else POLICY), VERSION)
    return checkpoint


def write_checkpoint(checkpoint: dict[str, Any], path: Path) -> None:
    with atomic(path) as scratch, scratch.open("wb") as file:
        torch.save(checkpoint, file)


def differences(ours: Any, theirs: Any, name: str = "") -> list[str]:
    """The dotted names of the settings on which two nested dicts disagree."""
    if not (isinstance(ours, dict) and isinstance(theirs, dict)):
        return [] if ours == theirs else [name]
    keys = sorted(ours.keys() | theirs.keys())
    return [found for key in keys for found in differences(ours.get(key), theirs.get(key), f"{name}.{key}".lstrip("."))]
