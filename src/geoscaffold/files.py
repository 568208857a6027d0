"""Reading users' JSON, and the one way to write a file safely."""

import errno
import gzip
import hashlib
import inspect
import json
import os
import re
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from filelock import FileLock, Timeout

from geoscaffold.errors import InputError

MAX_TEXT_BYTES = 2**31
MANIFEST = "manifest.json"
LOCK = ".lock"
PARTIAL = ".partial-"
NO_ROOM = errno.ENOSPC, errno.EDQUOT, errno.EFBIG

P = ParamSpec("P")
T = TypeVar("T")


class NoRoomError(OSError):
    def __str__(self) -> str:
        return f"{self.filename}: a write failed ({self.strerror}). Make room, and run the same command again."


def taking_paths(function: Callable[P, T]) -> Callable[P, T]:
    """Let Python callers give a string for each parameter that is a `Path`, as they would on the command line."""
    signature = inspect.signature(function)
    paths = [name for name, parameter in signature.parameters.items() if parameter.annotation in (Path, Path | None)]

    @wraps(function)
    def call(*arguments: P.args, **options: P.kwargs) -> T:
        bound = signature.bind(*arguments, **options)
        bound.arguments.update({name: Path(value) for name in paths if (value := bound.arguments.get(name))})
        return function(*bound.args, **bound.kwargs)

    return call


def read_text(path: Path, limit: int = MAX_TEXT_BYTES) -> str:
    """UTF-8 text of at most `limit` bytes, gzipped or not: browsers unpack a download and keep its name."""
    try:
        with path.open("rb") as raw:
            file = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
            if file is not raw:  # real text packs about 20 to 1
                limit = min(limit, max(2**28, 100 * path.stat().st_size))
            file.seek(limit)  # measures the text without holding it
            if file.read(1):
                raise InputError(f"{path}: holds more than the limit of {limit >> 20:,} MiB of text.")
            file.seek(0)
            return file.read().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: is not UTF-8 text (at byte {error.start:,}). Save it as UTF-8.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path}: cannot be read ({getattr(error, 'strerror', None) or error}).") from None


def read_json(path: Path, **options: Any) -> Any:
    """`options` go to `json.loads`."""
    return _parse(read_text(path), str(path), **options)


def read_jsonl(path: Path) -> list[Any]:
    lines = enumerate(read_text(path).split("\n"), start=1)
    return [_parse(line, f"{path}, line {number}") for number, line in lines if line.strip()]


def _parse(text: str, where: str, **options: Any) -> Any:
    try:
        return json.loads(text, **options)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{where}: not valid JSON ({error}).") from None


@contextmanager
def naming_a_full_disk(path: Path) -> Iterator[None]:
    """A failed write names no file. Torch buries it under another error, and libraries in Rust give only its text."""
    try:
        yield
    except Exception as error:
        for cause in (error, error.__context__):
            from_rust = re.search(r"\(os error (\d+)\)$", str(cause))
            code = int(from_rust[1]) if from_rust else getattr(cause, "errno", None)
            if code in NO_ROOM:
                raise NoRoomError(code, os.strerror(code), str(path)) from None
        raise


@contextmanager
def scratch_beside(path: Path) -> Iterator[Path]:
    """Yield a hidden path at which to prepare `path`, and delete whatever is left there."""
    scratch = path.with_name(f"{PARTIAL}{os.getpid()}-{path.name}")
    with naming_a_full_disk(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield scratch
        finally:
            remove(scratch)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` only once the block has finished writing it."""
    with scratch_beside(path) as scratch:
        yield scratch
        sync(scratch)
        scratch.replace(path)


def sweep(folder: Path) -> None:
    """Delete the scratch files that killed runs left, but not behind links or in folders that other commands lock."""
    for parent, folders, files in os.walk(folder):
        if parent != str(folder) and {LOCK, MANIFEST} & {*files}:
            folders.clear()
            continue
        for name in (*folders, *files):
            if re.match(rf"{re.escape(PARTIAL)}\d+-", name):
                remove(Path(parent, name))


def sync(path: Path) -> None:
    """Wait until a file, or every file under a folder, is on the disk."""
    for written in path.rglob("*") if path.is_dir() else [path]:
        if written.is_file():
            with written.open("rb+") as file:
                os.fsync(file.fileno())


def write_text(path: Path, text: str) -> None:
    """Atomic, and gzipped if the name ends in `.gz`."""
    data = text.encode(errors="backslashreplace")  # a path need not be UTF-8
    with atomic(path) as scratch:
        scratch.write_bytes(gzip.compress(data, 6, mtime=0) if path.suffix == ".gz" else data)


def write_json(path: Path, value: Any, indent: int | None = 2) -> None:
    write_text(path, json.dumps(value, indent=indent, ensure_ascii=False, allow_nan=False) + "\n")


def write_jsonl(path: Path, rows: Iterable[Any]) -> None:
    write_text(path, "".join(json.dumps(row, ensure_ascii=False, allow_nan=False) + "\n" for row in rows))


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def content_hash(records: Iterable[Any]) -> str:
    """The SHA-256 of what was read from a file, which its layout and compression do not change."""
    digest = hashlib.sha256()
    for record in records:
        digest.update(json.dumps(record).encode())
    return digest.hexdigest()


def natural_key(name: str | Path) -> list[Any]:
    """Sorts `2.jpg` before `10.jpg`."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", str(name).lower()))]


def check_format(where: Path, header: Any, kind: str, version: int) -> None:
    """Refuse a header that is not of this `kind`, or is of a version newer than we read."""
    if not isinstance(header, Mapping) or header.get("kind") != kind or not isinstance(header.get("version"), int):
        found = header.get("kind") if isinstance(header, Mapping) else None
        raise InputError(f"{where}: expected geoscaffold's {kind} format, found {found or 'something else'}.")
    if header["version"] > version:
        raise InputError(
            f"{where}: {kind} format version {header['version']} is newer than this geoscaffold reads "
            f"({version}). Upgrade geoscaffold."
        )


def read_manifest(folder: Path, kind: str, version: int) -> dict[str, Any]:
    """The settings that `outputs.claim` recorded for a folder."""
    if not (folder / MANIFEST).is_file():
        cause = f"it has no {MANIFEST}" if folder.is_dir() else "no such folder"
        raise InputError(f"{folder}: expected geoscaffold's {kind} format, but {cause}.")
    manifest = read_json(folder / MANIFEST)
    check_format(folder, manifest, kind, version)
    return manifest["settings"]


@contextmanager
def locked(folder: Path, name: str = LOCK) -> Iterator[None]:
    """Keep a second run out of `folder`. The system frees the lock if this process is killed."""
    with naming_a_full_disk(folder):
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / name)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise InputError(f"{folder}: another run is writing here.") from None
        try:
            yield
        finally:
            lock.release()


def matching(folder: Path, patterns: Sequence[str]) -> list[Path]:
    """The entries that match, in the order of the patterns, less hidden ones."""
    return [path for pattern in patterns for path in folder.glob(pattern) if not path.name.startswith(".")]


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
