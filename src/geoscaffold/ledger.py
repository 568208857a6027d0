"""The record of the files that we wrote in a folder. Nothing else there is ever deleted or replaced.

After a header, each line is a JSON list: a file's name, its digest, and for a large file the folder's inode and the
file's modification time. A line is on the disk before its file takes that name, and a file is ours if it matches any of
its lines, so a kill at any point leaves no file of ours unrecorded.
"""

import hashlib
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Concatenate, NamedTuple, ParamSpec

from filelock import FileLock

from geoscaffold.errors import InputError
from geoscaffold.files import atomic, check_format, naming_a_full_disk, scratch_beside, sha256, sync
from geoscaffold.text import printable

KIND, VERSION = "written files", 1
LEDGER, GUARD = ".written.txt", ".written.lock"
HEADER = json.dumps({"kind": KIND, "version": VERSION}).encode()
LARGE = 2**24  # bytes, above which a file is sampled instead of read
SAMPLES, SAMPLE_BYTES = 16, 2**16
ABSENT = "absent"  # in place of the digest of a file that was gone when it was recorded

P = ParamSpec("P")


class _Mark(NamedTuple):
    digest: str | None  # None stands for any content
    place: int | None = None
    modified: int | None = None

    def fits(self, now: "_Mark") -> bool:
        """A copy of the folder has dates of its own, so there only the digest can tell."""
        return self.digest in (None, now.digest) and (self.place != now.place or self.modified == now.modified)


class Ledger:
    """Any number of processes may write through it at once. Paths begin with `folder`."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.path = folder, folder / LEDGER

    def recorded(self) -> list[Path]:
        """The latest last, whether or not they are still there."""
        return list(self._read())

    def changed(self, paths: Iterable[Path]) -> list[Path]:
        """Those that are there, but not as we wrote them."""
        present = list(filter(os.path.lexists, paths))
        marks = self._read() if present else {}
        return [path for path in present if not self._fits(path, marks.get(path, []))]

    def matcher(self) -> Callable[[Path, Path], bool]:
        """A test of whether a second file holds what we have written as the first, as far as we know what that was."""
        marks = self._read()
        return lambda path, other: (
            path not in marks or marks[path][-1].digest == ABSENT or self._fits(other, marks[path])
        )

    def add(self, *paths: Path) -> None:
        """Record files that have been written in some other way. A folder stands for the files in it."""
        files = (file for path in paths for file in (_files_in(path) if path.is_dir() else [path]))
        self._append({file: self._mark(file) for file in files})

    def expect(self, *paths: Path) -> None:
        """Record files that a library is yet to write, or keeps adding to. They are ours whatever they hold."""
        self._append(dict.fromkeys(paths, _Mark(None)))

    @contextmanager
    def writing(self, path: Path) -> Iterator[Path]:
        """`files.atomic`, with the file recorded."""
        with scratch_beside(path) as scratch:
            yield scratch
            sync(scratch)
            self.move({scratch: path})

    def write(
        self, path: Path, writer: Callable[Concatenate[Path, P], object], *arguments: P.args, **options: P.kwargs
    ) -> None:
        """As in `write(path, write_json, value)`."""
        with self.writing(path) as scratch:
            writer(scratch, *arguments, **options)

    def move(self, moves: Mapping[Path, Path]) -> None:
        """Give whole files their places. What lies there and is not ours is set aside."""
        marks = {path: self._mark(scratch) for scratch, path in moves.items()}
        for path in self.changed(marks):
            if not self._fits(path, [marks[path]]):  # else nothing would be lost
                self.set_aside(path)
        self._append(marks)
        for scratch, path in moves.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            scratch.replace(path)

    def remove(self, *paths: Path) -> None:
        """Delete those that are as we wrote them, and the folders that this empties. Set the others aside."""
        with self.guarded():
            present = list(filter(os.path.lexists, paths))
            self.refuse_links(present)
            changed = set(self.changed(present))
            for path in present:
                if path in changed:
                    self.set_aside(path)
                else:
                    path.unlink()
                with suppress(OSError):
                    for parent in self._parents(path):
                        parent.rmdir()

    def clear(self, upto: int | None = None) -> None:
        """`remove` and forget all that is recorded, or all that only the ledger's first `upto` bytes record.

        The latest file goes first, since that is the one which marks a job as finished.
        """
        later = self._read(upto) if upto else {}
        self.remove(*(path for path in reversed(self.recorded()) if path not in later))
        kept = b"".join(self._line(path, mark) for path, marks in later.items() for mark in marks)
        with atomic(self.path) as scratch:
            scratch.write_bytes(HEADER + kept)

    def set_aside(self, path: Path) -> None:
        self.refuse_links([path])
        names = (path.with_name(f"{path.name}.kept{f'-{number}' * (number > 1)}") for number in count(1))
        kept = path.rename(next(name for name in names if not os.path.lexists(name)))
        print(printable(f"{path}: is not as geoscaffold wrote it, so it is kept as {kept.name}."), file=sys.stderr)

    def refuse_links(self, paths: Iterable[Path]) -> None:
        for path in paths:
            if link := next(filter(Path.is_symlink, self._parents(path)), None):
                raise InputError(
                    f"{link}: is a link, and nothing is deleted through one. Remove the link or "
                    f"{path.relative_to(link)} behind it, or choose another folder."
                )

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """Appending is not atomic on a network's file system."""
        with naming_a_full_disk(self.path), FileLock(self.folder / GUARD, is_singleton=True):
            yield

    def _parents(self, path: Path) -> list[Path]:
        return [self.folder / parent for parent in path.relative_to(self.folder).parents[:-1]]

    def _fits(self, path: Path, marks: list[_Mark]) -> bool:
        if not marks or path.is_symlink() or not path.is_file():
            return False
        now = self._mark(path)
        return any(mark.fits(now) for mark in marks)

    def _mark(self, path: Path) -> _Mark:
        if not path.is_file():
            return _Mark(ABSENT)
        if (status := path.stat()).st_size <= LARGE:
            return _Mark(sha256(path))
        digest = hashlib.sha256(str(status.st_size).encode())
        with path.open("rb") as file:
            for number in range(SAMPLES):
                file.seek((status.st_size - SAMPLE_BYTES) * number // (SAMPLES - 1))
                digest.update(file.read(SAMPLE_BYTES))
        return _Mark(digest.hexdigest(), self.folder.stat().st_ino, status.st_mtime_ns)

    def _line(self, path: Path, mark: _Mark) -> bytes:
        """It begins with the line break, which so ends a line that a kill cut short."""
        fields = [path.relative_to(self.folder).as_posix(), *(mark[:1] if mark.place is None else mark)]
        return b"\n" + json.dumps(fields).encode()

    def _append(self, marks: Mapping[Path, _Mark]) -> None:
        with self.guarded():
            if not self.path.exists():
                self.clear()
            with self.path.open("ab") as file:
                file.writelines(self._line(path, mark) for path, mark in marks.items())
                file.flush()
                os.fsync(file.fileno())

    def _read(self, start: int = 0) -> dict[Path, list[_Mark]]:
        marks: dict[Path, list[_Mark]] = {}
        data = self.path.read_bytes() if self.path.exists() else b""
        for line in data[start:].splitlines():
            try:
                fields = json.loads(line)
            except ValueError:  # cut short, so its file never took that name
                continue
            if not isinstance(fields, list):
                check_format(self.path, fields, KIND, VERSION)
            elif not Path(fields[0]).is_absolute() and ".." not in Path(fields[0]).parts:
                path = self.folder / fields[0]
                marks[path] = [*marks.pop(path, []), _Mark(*fields[1:])]
        return marks


def _files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())
