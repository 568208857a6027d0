"""The R2R-CE and RxR-CE submission files."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from geoscaffold.data.episodes import Episode, Point, explain, identifier, unique_keys
from geoscaffold.data.questions.rows import read_rows
from geoscaffold.errors import InputError
from geoscaffold.evaluation.measures import without_repeats
from geoscaffold.evaluation.results import Row
from geoscaffold.files import natural_key, read_json, read_text, write_json, write_jsonl
from geoscaffold.outputs import Output

MAX_STATES = 100_000  # in one path


@dataclass(frozen=True)
class Submitted:
    positions: list[Point]
    stopped: bool


def write_submission(folder: Path, episodes: Sequence[Episode], rows: Sequence[Row]) -> Path:
    """In RxR's format if the episodes have its instruction ids, and otherwise in R2R's."""
    if all(episode.instruction_id for episode in episodes):
        path, lines = folder / "submission.jsonl", []
        for episode, row in zip(episodes, rows, strict=True):
            name, positions = str(episode.instruction_id), without_repeats(pose[:3] for pose in row["poses"])
            lines.append({"instruction_id": int(name) if name.isdecimal() else name, "path": positions})
        Output(folder).write(
            path, write_jsonl, sorted(lines, key=lambda line: natural_key(str(line["instruction_id"])))
        )
    else:
        path = folder / "submission.json"
        Output(folder).write(path, write_json, {row["episode_id"]: _states(row) for row in rows}, indent=None)
    return path


def _states(row: Row) -> list[dict[str, Any]]:
    states = [
        {"position": pose[:3], "heading": math.remainder(pose[3], math.tau), "stop": False} for pose in row["poses"]
    ]
    states[-1]["stop"] = row["stopped"]
    return states


def read_submission(path: Path, episodes: Sequence[Episode]) -> dict[str, Submitted]:
    """Paths by episode id. RxR's format has no stop flag, so each of its paths counts as stopped."""
    entries: Sequence[Any]
    if _is_rxr(path):
        names = {episode.instruction_id: episode.id for episode in episodes if episode.instruction_id}
        kind, entries, parse = "instruction", read_rows(path, "paths"), _rxr_entry
    else:
        document = read_json(path, object_pairs_hook=unique_keys)
        if not isinstance(document, dict) or not document:
            raise InputError(
                f"{path}: not a submission, which is a JSON object from episode ids to lists of states (R2R), "
                'or JSON Lines of "instruction_id" and "path" (RxR).'
            )
        names = {episode.id: episode.id for episode in episodes}
        kind, entries, parse = "episode", list(document.items()), _r2r_entry
    paths = {}
    for number, entry in enumerate(entries, start=1):
        try:
            name, submitted = parse(entry)
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            raise InputError(f"{path}: path number {number} {explain(error)}.") from None
        if name not in names:
            raise InputError(f"{path}: {kind} {name} is not in the episode file. Are they of the same split?")
        if names[name] in paths:
            raise InputError(f"{path}: {kind} {name} has two paths.")
        paths[names[name]] = submitted
    return paths


def _is_rxr(path: Path) -> bool:
    """By its content, whatever the file's name. R2R's format has no such key."""
    return '"instruction_id"' in (text := read_text(path)) and '"path"' in text


def _rxr_entry(entry: Any) -> tuple[str, Submitted]:
    return identifier(entry["instruction_id"]), Submitted(_positions(entry["path"]), True)


def _r2r_entry(entry: Any) -> tuple[str, Submitted]:
    name, states = entry
    if not isinstance(states, list) or not all(isinstance(state, dict) for state in states):
        raise ValueError('a path is a list of objects with "position" and "stop"')
    positions = _positions([state["position"] for state in states])
    if states[-1]["stop"] not in (True, False):
        raise ValueError('"stop" is true or false')
    return name, Submitted(positions, bool(states[-1]["stop"]))


def _positions(values: Any) -> list[Point]:
    if not 0 < len(values) <= MAX_STATES:
        raise ValueError(f"a path has from 1 to {MAX_STATES:,} positions")
    positions = [(float(x), float(y), float(z)) for x, y, z in values]
    if not all(math.hypot(*position) < 1e9 for position in positions):
        raise ValueError("a position is not finite, or is out of range")
    return positions
