"""What files hold, read once and then remembered for as long as they are untouched.

A file is untouched while its path, inode, size, modification time and change time stay the same. Programs can restore
the modification time, but not the change time. The memory is one SQLite file in the user's cache, so inputs may be
read-only, and deleting it costs only time.
"""

import hashlib
import os
import sqlite3
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from geoscaffold.errors import InputError

CACHE_VARIABLE = "GEOSCAFFOLD_CACHE"
SETTLED = 2.0  # seconds; within one tick of a file system's clock, a second write would leave the same times
BATCH = 128  # groups that are looked up together, and files in one group of a folder
THREADS = 8

Files = Sequence[str | Path]


class Content(NamedTuple):
    digest: str
    modified: float  # when the newest of its files was written


def combined(parts: Iterable[Content], about: str = "") -> Content:
    """The content of all `parts` in this order, and of any further text `about` them."""
    digest, modified = hashlib.sha256(os.fsencode(about)), 0.0
    for part in parts:
        digest.update(part.digest.encode())
        modified = max(modified, part.modified)
    return Content(digest.hexdigest(), modified)


def of_files(files: Iterable[Path]) -> Content:
    """Whatever their names."""
    return combined(of_groups([file] for file in files))


def of_path(path: Path) -> Content:
    """A file, or the names and bytes of all that is not hidden under a folder."""
    if not path.is_dir():
        return of_files([path])
    names, root = hashlib.sha256(), os.path.join(path, "")  # noqa: PTH118 (a Path for each file is slow)

    def groups() -> Iterator[Files]:
        for files in _listings(root, ()):
            names.update(os.fsencode("".join(f"{file.removeprefix(root)}\0" for file in files)))
            yield from (files[first : first + BATCH] for first in range(0, len(files), BATCH))

    return combined([combined(of_groups(groups()))], names.hexdigest())


def _listings(folder: str, above: tuple[str, ...]) -> Iterator[list[str]]:
    """The files of each folder. Links are followed, as readers follow them, except in a circle."""
    if (real := os.path.realpath(folder)) not in above:
        with os.scandir(folder) as found:
            entries = sorted((entry for entry in found if entry.name[0] != "."), key=lambda entry: entry.name)
        yield [entry.path for entry in entries if entry.is_file()]
        for inner in (entry.path for entry in entries if entry.is_dir()):
            yield from _listings(inner, (*above, real))


def of_groups(groups: Iterable[Files]) -> Iterator[Content]:
    """For each group, the SHA-256 of its files' bytes one after another. A group is remembered as a whole."""
    return (Content(*found) for found in remembered(groups, "sha256", _sha256))


def _sha256(files: Files) -> str:
    digest = hashlib.sha256()
    for name in files:
        with open(name, "rb", buffering=0) as file:  # noqa: PTH123
            while block := file.read(2**18):
                digest.update(block)
    return digest.hexdigest()


def remembered(groups: Iterable[Files], purpose: str, read: Callable[[Files], str]) -> Iterator[tuple[str, float]]:
    """For each group of files, what `read` makes of it, and when it was last modified.

    A `read` that comes to give other answers needs a new `purpose`.
    """
    waiting, pool = iter(groups), ThreadPoolExecutor(THREADS)
    bar = tqdm(desc="Reading inputs", unit="B", unit_scale=True, delay=2, leave=False)
    try:
        while batch := list(islice(waiting, BATCH)):
            stamps = [_stamp(purpose, files) for files in batch]
            keys = [stamp.key for stamp in stamps]
            known = dict(_query(f"SELECT state, value FROM known WHERE key IN ({','.join('?' * len(keys))})", [keys]))
            unread = {stamp: files for stamp, files in zip(stamps, batch, strict=True) if stamp.state not in known}
            for stamp, value in zip(unread, pool.map(read, unread.values()), strict=True):
                known[stamp.state] = value
                bar.update(stamp.size)
            if rows := [(stamp.key, stamp.state, known[stamp.state]) for stamp in unread if stamp.settled]:
                _query("REPLACE INTO known VALUES (?, ?, ?)", rows)
            yield from ((known[stamp.state], stamp.modified) for stamp in stamps)
    except OSError as error:
        raise InputError(f"{error.filename}: cannot be read ({error.strerror}).") from None
    finally:
        pool.shutdown(cancel_futures=True)
        bar.close()


class _Stamp(NamedTuple):
    key: bytes  # of the question, so that a new answer takes the place of the old one
    state: bytes
    size: int
    modified: float
    settled: bool


def _stamp(purpose: str, files: Files) -> _Stamp:
    found = list(map(os.stat, files))
    asked = os.fsencode("\0".join([purpose, *(os.path.abspath(first) for first in files[:1])]))  # noqa: PTH100
    state = repr([(each.st_ino, each.st_size, each.st_mtime_ns, each.st_ctime_ns) for each in found]).encode()
    return _Stamp(
        hashlib.sha256(asked).digest()[:16],
        hashlib.sha256(asked + state).digest()[:16],
        sum(each.st_size for each in found),
        max((each.st_mtime for each in found), default=0.0),
        all(each.st_ctime < time.time() - SETTLED for each in found),
    )


def _query(statement: str, rows: Iterable[Sequence[Any]]) -> list[Any]:
    """Run `statement` for each row of values. A cache that cannot be used remembers nothing."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "geoscaffold")
    path = Path(os.environ.get(CACHE_VARIABLE) or usual, "digests-1.sqlite")
    try:
        (path := path.expanduser()).parent.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(path, timeout=60)) as cache, cache:
            cache.execute("CREATE TABLE IF NOT EXISTS known (key BLOB PRIMARY KEY, state BLOB, value TEXT)")
            return [found for row in rows for found in cache.execute(statement, row)]
    except (OSError, RuntimeError, sqlite3.Error) as error:
        advice = f"Delete it, or set {CACHE_VARIABLE} to a folder that can be written."
        warnings.warn(f"{path}: cannot be used ({error}), so inputs are read in full. {advice}", stacklevel=1)
        return []
