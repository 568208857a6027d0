"""A results folder, which a killed run resumes and several shards share."""

import hashlib
import re
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock

from geoscaffold.errors import InputError
from geoscaffold.files import locked, read_jsonl, write_json, write_jsonl
from geoscaffold.outputs import Kind, Output, claim, exactly, is_claimed_for
from geoscaffold.provenance import Provenance
from geoscaffold.workers import Worker

KIND, VERSION = "results", 1
PARTS, SUMMARY = "parts", "summary.json"
PART_NAME = rf"{PARTS}/\d+-[0-9a-f]{{12}}\.jsonl\.gz"
SHARD_LOCK, GATE = ".shard-", ".gate"
PART_SECONDS = 0.25  # results that come faster share a file

Row = dict[str, Any]


def video_path(out: Path, episode_id: str) -> Path:
    """An id is a data file's text, so it names the video only if it is plain."""
    plain = re.fullmatch(r"[a-z0-9][a-z0-9_.-]{0,99}", episode_id)
    return out / "videos" / f"{episode_id if plain else hashlib.sha256(episode_id.encode()).hexdigest()[:16]}.mp4"


def _written(folder: Path) -> list[Path]:
    rows = saved(folder) if (folder / "videos").exists() else ()
    videos = dict.fromkeys(video_path(folder, row["episode_id"]) for row in rows)
    others = exactly(PART_NAME, r"submission\.jsonl?", r"report\.html", r"episodes\.jsonl", SUMMARY)(folder)
    return [*filter(Path.is_file, videos), *others]


RESULTS = Kind(KIND, VERSION, _written)


def parse_shard(text: str) -> Worker:
    found = re.fullmatch(r"(\d+)/(\d+)", text.strip())
    if not found or int(found[1]) >= int(found[2]):
        raise InputError(f"--shard is i/n with i from 0 to n - 1, such as 0/4, not {text!r}.")
    return Worker(int(found[1]), int(found[2]))


def gate(folder: Path) -> FileLock:
    """Shards wait here for each other, to join the folder and to total it."""
    return FileLock(folder / GATE)


@contextmanager
def claim_results(
    folder: Path, job: Provenance, shard: Worker | None, overwrite: bool, reads: Iterable[Path | None] = ()
) -> Iterator[Output]:
    """`claim`, except that the shards of one job may hold the folder together."""

    @contextmanager
    def alone() -> Iterator[None]:
        with ExitStack() as shards:
            for lock in folder.glob(f"{SHARD_LOCK}*"):
                shards.enter_context(locked(folder, lock.name))
            with claim(folder, RESULTS, job, overwrite, reads):
                shards.close()  # a shard joins only by way of the folder's own lock
                yield

    with ExitStack() as held:
        if shard is None:
            held.enter_context(alone())
        elif overwrite:
            raise InputError("--overwrite with --shard would delete the other shards' results. Choose another folder.")
        else:
            with gate(folder):
                # Claiming sweeps up unfinished files, so a shard must not do it while others of its job are writing.
                joining = is_claimed_for(folder, RESULTS, job)
                with locked(folder) if joining else alone():
                    held.enter_context(locked(folder, f"{SHARD_LOCK}{shard.index}-of-{shard.count}"))
        yield Output(folder)


def write_totals(path: Path, rows: Iterable[Row], summary: Row) -> None:
    """The summary marks the folder as finished, so it is never there beside other rows than its own."""
    output = Output(path.parent)
    with output.writing(path.with_name(SUMMARY)) as new_summary, output.writing(path) as new_rows:
        write_json(new_summary, summary)
        write_jsonl(new_rows, rows)
        output.remove(path.with_name(SUMMARY))


def save(folder: Path, rows: Iterable[Row], versions: Mapping[str, str], is_result: Callable[[Row], bool]) -> list[Row]:
    """Store rows as they come, with the `versions` that made them, in small files that appear whole or never.

    Another job's results give way only to a row that `is_result`. If none comes, the rows are returned unsaved.
    """
    output, since = Output(folder), 0.0
    unsaved: list[Row] = []
    allowed = not output.replacing
    try:
        for row in rows:
            unsaved.append(row | {"versions": versions})
            allowed = allowed or is_result(row)
            if allowed and time.monotonic() - since > PART_SECONDS:
                _write_part(output, unsaved)
                unsaved, since = [], time.monotonic()
    finally:
        if allowed and unsaved:
            _write_part(output, unsaved)
    return [] if allowed else unsaved


def made_with(rows: Iterable[Row]) -> dict[str, str]:
    """Take the versions out of saved rows. A library that changed between them shows each of its versions."""
    seen: dict[str, set[str]] = {}
    for row in rows:
        for name, number in row.pop("versions", {}).items():
            seen.setdefault(name, set()).add(number)
    return {name: " and ".join(sorted(numbers)) for name, numbers in seen.items()}


def require_versions(folder: Path, rows: Iterable[Row], versions: Mapping[str, str]) -> None:
    """Refuse to add to `rows` that were made with other `versions`."""
    earlier = made_with(rows)
    if changes := [
        f"{name} {earlier[name]}, not {now}" for name, now in versions.items() if earlier.get(name, now) != now
    ]:
        raise InputError(
            f"{folder}: holds unfinished results made with {'; '.join(changes)}. "
            "Resume with those versions, choose another folder, or pass --overwrite to start again."
        )


def _write_part(output: Output, rows: list[Row]) -> None:
    output.write(output.folder / PARTS / f"{time.time_ns()}-{uuid.uuid4().hex[:12]}.jsonl.gz", write_jsonl, rows)


def parts(folder: Path) -> list[Path]:
    """The earliest first."""
    return exactly(PART_NAME)(folder)


def saved(folder: Path) -> Iterator[Row]:
    return (row for part in parts(folder) for row in read_jsonl(part))


def load(folder: Path) -> dict[tuple[str, str], Row]:
    """One result for each run and episode. An attempt that ended in an error gives way to a later one."""
    rows: dict[tuple[str, str], Row] = {}
    for row in saved(folder):
        key = row.pop("run"), row["episode_id"]
        if key not in rows or rows[key]["error"] is not None:
            rows[key] = row
    return rows
