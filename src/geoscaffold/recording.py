"""Recordings of served episodes, in StreamVLN's layout so that training reads them.

`episodes/N/` holds `episode.json`, and `rgb/STEP.png` and `steps/STEP.json` for each step. The layout implies a STOP at
the last frame, so only an episode that ended in one gets an `annotations_N.json`.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image

from geoscaffold.errors import InputError
from geoscaffold.files import MANIFEST, atomic, check_format, read_json, read_manifest, write_json
from geoscaffold.outputs import Kind, claim
from geoscaffold.provenance import Provenance
from geoscaffold.rig import Action, Rig

KIND, EPISODE_KIND, VERSION = "recording", "recorded episode", 1
HEADER = "episode.json"


@dataclass
class Take:
    """One episode being recorded. Every step is on disk before its action is sent."""

    folder: Path
    instruction: str
    export: str
    actions: bytearray = field(default_factory=bytearray)

    def add(self, rgb: np.ndarray, action: Action, probabilities: tuple[float, ...]) -> None:
        name = f"{len(self.actions):06}"
        if not self.actions:
            about = {"instruction": self.instruction, "export": self.export}
            write_json(self.folder / HEADER, {"kind": EPISODE_KIND, "version": VERSION, **about})
        step = {"action": int(action), "probabilities": probabilities, "time": time.time()}
        write_json(self.folder / "steps" / f"{name}.json", step, indent=None)
        with atomic(self.folder / "rgb" / f"{name}.png") as scratch:  # last, so that every frame has its action
            Image.fromarray(rgb).save(scratch, "PNG", compress_level=1)
        if action == Action.STOP:
            number = self.folder.name
            entry = {"id": number, "video": f"episodes/{number}", "instructions": [self.instruction]}
            path = self.folder.parent.parent / f"annotations_{number}.json"
            write_json(path, [entry | {"actions": [-1, *self.actions]}], indent=None)
        self.actions.append(action)


class Recorder:
    def __init__(self, folder: Path, export: str) -> None:
        self.folder, self.export = folder, export
        self._count = max((int(path.name) for path in folder.glob("episodes/*") if path.name.isdecimal()), default=0)

    def begin(self, instruction: str) -> Take:
        self._count += 1
        return Take(self.folder / "episodes" / f"{self._count:06}", instruction, self.export)


@contextmanager
def recording(folder: Path, rig: Rig, export: str) -> Iterator[Recorder]:
    """Add to the recordings in `folder`, which must all have one rig."""
    earlier = recorded_rig(folder) if any(folder.glob("episodes/*")) else None
    if earlier and (differences := rig.differences(earlier)):
        raise InputError(
            f"{folder}: holds recordings with another rig ({', '.join(differences)}). Choose a new folder."
        )
    with claim(folder, Kind(KIND, VERSION), Provenance({"rig": asdict(rig)})):
        yield Recorder(folder, export)


def recorded_rig(folder: Path) -> Rig | None:
    """None unless `folder` holds recordings."""
    header = read_json(folder / MANIFEST) if (folder / MANIFEST).is_file() else None
    if not isinstance(header, dict) or header.get("kind") != KIND:
        return None
    return Rig(**read_manifest(folder, KIND, VERSION)["rig"])


@dataclass(frozen=True)
class Recorded:
    instruction: str
    frames: Path
    actions: list[Action]


def read_recorded(folder: Path) -> Recorded | None:
    """None unless `folder` is one recorded episode."""
    if recorded_rig(folder):
        raise InputError(f"{folder}: holds many recordings. Name one of the folders in {folder / 'episodes'}.")
    if not (folder / HEADER).is_file():
        return None
    header = read_json(folder / HEADER)
    check_format(folder / HEADER, header, EPISODE_KIND, VERSION)
    try:
        count = sum(1 for _ in (folder / "rgb").glob("[0-9]*.png"))
        names = [f"{step:06}" for step in range(count)]
        for name in names:
            if not (folder / "rgb" / f"{name}.png").is_file():
                raise ValueError(f"frame {name} is missing")
        actions = [Action(read_json(folder / "steps" / f"{name}.json")["action"]) for name in names]
        return Recorded(str(header["instruction"]), folder / "rgb", actions)
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{folder}: is a damaged recording ({error}).") from None
