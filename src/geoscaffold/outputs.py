"""The one way to take an output folder: the same job resumes, and results are replaced only by results.

    with claim(out, kind, Provenance(settings, inputs), overwrite) as output:
        done = [] if output.replacing else what_is_in(out)
        output.write(out / "result.json", write_json, work())  # only now are another job's results deleted

Other processes write through an `Output(out)` of their own while the claim lasts.
"""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from geoscaffold.digests import Content
from geoscaffold.errors import InputError
from geoscaffold.files import (
    MANIFEST,
    check_format,
    locked,
    matching,
    read_json,
    sweep,
    write_json,
)
from geoscaffold.ledger import Ledger
from geoscaffold.provenance import Provenance, named

NEXT = ".next.json"  # the manifest of a job that has no result yet, while the folder holds another's
ADOPTED = "adopted"  # in the manifest of results that were begun without a ledger
BY_DATE = (
    " These results know their inputs only by date. If those were merely copied or touched, "
    "`touch` every file in the folder."
)


@dataclass(frozen=True)
class Kind:
    name: str
    version: int
    # For a folder without a ledger: the files that the command wrote there, with what marks it as finished last.
    written: Callable[[Path], Iterable[Path]] = lambda folder: ()


def exactly(*patterns: str) -> Callable[[Path], list[Path]]:
    """A `Kind.written` from regular expressions, each for a whole path with `/` between its parts."""

    def written(folder: Path) -> list[Path]:
        found: list[Path] = []
        for pattern in patterns:
            paths = [folder]
            for part in pattern.split("/"):
                inner = (path for parent in paths if parent.is_dir() for path in sorted(parent.iterdir()))
                paths = [path for path in inner if re.fullmatch(part, path.name)]
            found += filter(Path.is_file, paths)
        return found

    return written


class Output(Ledger):
    """A claimed folder. Writing a file through it first calls `replace`; `add` and `expect` do not."""

    @property
    def replacing(self) -> bool:
        """Whether what the folder holds is still another job's."""
        return (self.folder / NEXT).exists()

    def replace(self) -> None:
        """Say that there is a first result, and so delete the earlier job's. Any process may, any number of times."""
        if self.replacing:
            with self.guarded():
                if self.replacing:
                    coming = read_json(self.folder / NEXT)
                    self.clear(coming["earlier"])
                    write_json(self.folder / MANIFEST, coming["manifest"])
                    (self.folder / NEXT).unlink()

    def move(self, moves: Mapping[Path, Path]) -> None:
        self.replace()
        super().move(moves)

    def learn(self, inputs: Mapping[str, Content]) -> None:
        """Record further inputs of the results in the folder, such as weights that were fetched after the claim."""
        manifest = read_json(self.folder / MANIFEST)
        known = Provenance(inputs=inputs).record()["inputs"] | manifest["inputs"]
        write_json(self.folder / MANIFEST, manifest | {"inputs": known})


@contextmanager
def claim(
    folder: Path, kind: Kind, job: Provenance, overwrite: bool = False, reads: Iterable[Path | None] = ()
) -> Iterator[Output]:
    """Lock an output folder for a job. Another job's results are refused, naming what differs, unless `overwrite`.

    The files that the job `reads` must not be among the results.
    """
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder}: is a file, not a folder.")
    if folder.exists() and matching(folder, ["*"]) and not (folder / MANIFEST).exists():
        raise InputError(f"{folder}: holds other files. Choose a new or empty folder.")
    with locked(folder):
        output, earlier = Output(folder), _manifest(folder, kind)
        recorded = output.recorded()
        unrecorded = _unrecorded(output, kind, earlier, recorded)
        results = [path for path in (*recorded, *unrecorded) if os.path.lexists(path)]
        _refuse_reading(results, reads)
        manifest = {"kind": kind.name, "version": kind.version, **job.record()}
        if results and overwrite:
            output.refuse_links(results)
        elif results:
            _refuse_another(folder, job, earlier, results)
            manifest["inputs"] = earlier.get("inputs", {}) | manifest["inputs"]
            manifest |= {ADOPTED: True} if is_adopted(earlier) else {}
        (folder / NEXT).unlink(missing_ok=True)
        sweep(folder)
        if unrecorded and results:
            output.add(*unrecorded)
        elif recorded and not results:
            output.clear()
        try:
            if results and overwrite:
                write_json(folder / NEXT, {"manifest": manifest, "earlier": output.path.stat().st_size})
            elif manifest != earlier:
                write_json(folder / MANIFEST, manifest)
            yield output
        finally:
            (folder / NEXT).unlink(missing_ok=True)


def is_claimed_for(folder: Path, kind: Kind, job: Provenance) -> bool:
    """Whether `job` has claimed the folder before, so that a further process of it may write there."""
    earlier = _manifest(folder, kind)
    return "inputs" in earlier and not job.differences(earlier) and not Output(folder).replacing


def is_adopted(manifest: Mapping[str, Any]) -> bool:
    """Whether its results were begun by a release that kept neither a ledger nor digests."""
    return "inputs" not in manifest or ADOPTED in manifest


def discard(folder: Path, kind: Kind) -> None:
    """Delete the results in a folder, if it has any."""
    if (folder / MANIFEST).exists():
        with claim(folder, kind, Provenance(), overwrite=True) as output:
            output.clear()


def _manifest(folder: Path, kind: Kind) -> dict[str, Any]:
    if not (folder / MANIFEST).exists():
        return {}
    manifest = read_json(folder / MANIFEST)
    check_format(folder, manifest, kind.name, kind.version)
    return manifest


def _unrecorded(output: Output, kind: Kind, manifest: Mapping[str, Any], recorded: list[Path]) -> list[Path]:
    """The results of a release without a ledger, or of a folder that was copied without its hidden files."""
    if not manifest or ("inputs" in manifest and output.path.exists()):
        return []
    known = set(recorded)
    return [path for path in kind.written(output.folder) if path not in known]


def _refuse_reading(results: list[Path], reads: Iterable[Path | None]) -> None:
    for path in filter(None, reads):
        real = path.resolve()
        if any(result.name == real.name and result.resolve() == real for result in results):
            raise InputError(f"{path}: lies in --out, where it would be replaced. Choose another folder.")


def _refuse_another(folder: Path, job: Provenance, earlier: Mapping[str, Any], results: list[Path]) -> None:
    made = None if "inputs" in earlier else min(path.lstat().st_mtime for path in results)
    if changed := job.differences(earlier, made):
        raise InputError(another_job(folder, changed) + BY_DATE * (not job.differences(earlier)))


def another_job(folder: Path, differences: list[str]) -> str:
    return (
        f"{folder}: holds earlier results made with different {named(differences)}. "
        "Choose another folder, or pass --overwrite to replace them."
    )
