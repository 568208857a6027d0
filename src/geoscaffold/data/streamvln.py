"""StreamVLN's layout, which JanusVLN's ScaleVLN and DAgger data and real videos use too.

`annotations.json` lists `id`, `video`, `instructions` and `actions`; the frames are in `<video>/rgb/`. Entry `i` of
`actions` led to frame `i`, so the first is a placeholder, and the STOP at the last frame is not written.
"""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from geoscaffold.data.episodes import MALFORMED, explain, identifier, instruction_text, path_text, read_document
from geoscaffold.data.folders import Entry, Folders, spans
from geoscaffold.data.foreign import foreign_document
from geoscaffold.errors import InputError
from geoscaffold.files import natural_key
from geoscaffold.frames import in_order
from geoscaffold.rig import Action, Rig

MOVES = {spelling: int(move) for move in Action if move != Action.STOP for spelling in (int(move), str(int(move)))}
NUMBER = re.compile(r"\d+")


def annotation_files(path: Path) -> list[Path]:
    """The file itself, a folder's merged file, or the one for each rank that StreamVLN's generator leaves."""
    if path.is_file():
        return [path]
    for pattern in (
        r"annotations\.json",
        r"annotations\.json\.gz",
        r"annotations_\d+\.json",
        r"annotations_\d+\.json\.gz",
    ):
        if found := [file for file in path.iterdir() if re.fullmatch(pattern, file.name, re.IGNORECASE)]:
            return sorted(found, key=natural_key)
    return []


class StreamVLN(Folders):
    kind = "streamvln"

    def __init__(self, path: Path, episodes: Path | None = None, rig: Rig | None = None) -> None:
        files = annotation_files(path)
        entries = [entry for file in files for entry in _read(file)]
        if not entries:
            raise InputError(f"{path}: lists no trajectories.")
        super().__init__(path, files[0].parent, entries, episodes, rig)

    def frame_names(self, names: list[str]) -> list[str]:
        return in_order(names)

    def frame_fault(self, names: list[str], steps: int) -> str | None:
        if len(names) == steps:
            return None
        fault = f"holds {len(names)} frames for {steps} actions"
        numbers = {int(NUMBER.findall(name)[-1]) for name in names}
        first = 0 if 0 in numbers else 1
        absent = sorted(set(range(first, first + steps)) - numbers)
        if len(absent) == steps - len(names):
            unsure = " (or 0, if they are numbered from 0)" if first and absent[-1] == steps else ""
            fault += f"; missing: {spans(absent)}{unsure}"
        return fault

    def notes(self) -> list[str]:
        read = annotation_files(self.path)
        others = sorted(file.name for file in self.path.glob("annotations_v*.json*") if file not in read)
        repeats = len(self) - len(np.unique(self.digests))
        notes = [f"Entries that repeat the video and actions of an earlier one: {repeats:,}."] if repeats else []
        notes += [
            f"This is {read[0].name}; {name} beside it is not read. To use that one, name the file or rename it. "
            "In StreamVLN's R2R, annotations.json goes with R2R-CE v1 and annotations_v1-3.json with v1-3."
            for name in others
        ]
        return notes + super().notes()

    def actions_are_labels(self) -> bool:
        """Expert data numbers its frames from 1, and DAgger data from 0."""
        for index in np.unique(np.linspace(0, len(self) - 1, 200, dtype=int)).tolist():
            with suppress(InputError):
                if any(int(NUMBER.findall(name)[-1]) == 0 for name in self.frames(index)[1][:1]):
                    return True
        return False


def _read(file: Path) -> list[Entry]:
    records = read_document(file)
    if other := foreign_document(records):
        raise InputError(f"{file}: {other}")
    if not isinstance(records, list):
        raise InputError(f'{file}: not an annotation file, which is a JSON list of objects with "video" and "actions".')
    for number, record in enumerate(records):
        try:
            records[number] = _entry(record)  # in place, so that the records are freed as the entries grow
        except MALFORMED as error:
            raise InputError(f"{file}: trajectory number {number + 1} {explain(error)}.") from None
    return records


def _entry(record: dict[str, Any]) -> Entry:
    video, instructions, actions = path_text(record, "video"), record["instructions"], record["actions"]
    if not isinstance(actions, list) or actions[:1] not in ([-1], ["-1"]):
        raise ValueError("its actions must be a list that begins with the placeholder -1")
    try:
        moves = bytes(map(MOVES.__getitem__, actions[1:]))
    except KeyError as error:
        raise ValueError(f"after the -1 its actions are 1, 2 or 3, not {error}; the final STOP is implied") from None
    if not isinstance(instructions, list):
        instructions = [instructions]
    if not instructions:
        raise ValueError("its list of instructions is empty")
    return Entry(
        id=video,
        episode=identifier(record["id"]),
        scene=video.rpartition("/")[2].rsplit("_", 2)[0],
        folder=f"{video}/rgb",
        instructions=[instruction_text(text) for text in instructions],
        actions=moves + bytes([Action.STOP]),
    )
