"""Recordings of served episodes, in StreamVLN's layout so that training reads them.

`episodes/N/` holds `episode.json`, `steps/STEP.json` for each step, and `rgb/STEP.png` for each step at which the robot
sent a frame. The layout implies a frame for every action and a STOP at the last, so only such an episode gets an
`annotations_N.json`.
"""

import secrets
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from threading import Lock

import numpy as np
from PIL import Image

from geoscaffold.errors import InputError
from geoscaffold.files import MANIFEST, atomic, check_format, matching, read_json, read_manifest, write_json
from geoscaffold.outputs import Kind, claim
from geoscaffold.provenance import Provenance
from geoscaffold.rig import Action, Rig

KIND, VERSION = "recording", 1
EPISODE_KIND, EPISODE_VERSION = "recorded episode", 2  # in version 1, every step has a frame of its own
HEADER = "episode.json"
OWNED = ("episodes", "annotations_*.json")


class Take:
    """One episode being recorded. Every step is on disk before its action is sent.

    If its files are moved away, the later steps go under the same names as ever, so that the two parts can be merged.
    """

    def __init__(self, recorder: "Recorder", instruction: str) -> None:
        self.recorder, self.folder = recorder, recorder.folder  # its own, from the first step on
        about = {"id": secrets.token_hex(8), "instruction": instruction, "export": recorder.export}
        self.header = {"kind": EPISODE_KIND, "version": EPISODE_VERSION, **about}
        self.actions, self.frame = bytearray(), 0

    def add(self, rgb: np.ndarray | None, action: Action, probabilities: tuple[float, ...]) -> None:
        """`rgb` is None for an action that was chosen from an earlier step's frame."""
        if not self.actions:
            self.folder = self.recorder.next_folder()
        if rgb is not None:
            self.frame = len(self.actions)
        step = {"action": int(action), "probabilities": probabilities, "frame": self.frame, "time": time.time()}
        try:
            self._write(rgb, step)
        except FileNotFoundError:  # moved in the middle of this step
            self._write(rgb, step)
        if action == Action.STOP and len(_numbered(self.folder / "rgb", "png")) == len(self.actions) + 1:
            number = self.folder.name
            entry = {"id": number, "video": f"episodes/{number}", "instructions": [self.header["instruction"]]}
            path = self.recorder.folder / f"annotations_{number}.json"
            write_json(path, [entry | {"actions": [-1, *self.actions]}], indent=None)
        self.actions.append(action)

    def _write(self, rgb: np.ndarray | None, step: dict[str, object]) -> None:
        self.recorder.hold()
        header, name = self.folder / HEADER, f"{len(self.actions):06}"
        if not header.exists():
            write_json(header, self.header)
        elif read_json(header).get("id") != self.header["id"]:
            raise InputError("another episode has been put in its place")
        write_json(self.folder / "steps" / f"{name}.json", step, indent=None)
        if rgb is not None:
            with atomic(self.folder / "rgb" / f"{name}.png") as scratch:  # last, so that every frame has its action
                Image.fromarray(rgb).save(scratch, "PNG", compress_level=1)
        header.stat()  # gone, if a write has made the folders anew


class Recorder:
    """Adds to the recordings in `folder`, which must all have one rig. Its takes may be written from any thread."""

    def __init__(self, folder: Path, rig: Rig, export: str) -> None:
        self.folder, self.rig, self.export = folder, rig, export
        self._claim, self._lock, self._count = ExitStack(), Lock(), 0
        self._take_over()

    def begin(self, instruction: str) -> Take:
        return Take(self, instruction)

    def next_folder(self) -> Path:
        self.hold()
        with self._lock:
            self._count += 1
            return self.folder / "episodes" / f"{self._count:06}"

    def hold(self) -> None:
        """Claim the folder again if it has been moved, emptied or replaced."""
        with self._lock:
            with suppress(FileNotFoundError):
                if self._stamp() == self._claimed:
                    return
            self.close()
            if (ours := matching(self.folder, OWNED)) and set(ours) == set(matching(self.folder, ["*"])):
                # A step that was being written has made the folder anew, and without a manifest it would be refused.
                write_json(self.folder / MANIFEST, {"kind": KIND, "version": VERSION, "settings": self._settings()})
            self._take_over()

    def close(self) -> None:
        self._claimed: tuple[int, int] | None = None
        self._claim.close()

    def _take_over(self) -> None:
        numbers = [int(path.name) for path in self.folder.glob("episodes/*") if path.name.isdecimal()]
        earlier = recorded_rig(self.folder) if numbers else None
        if earlier and (differences := self.rig.differences(earlier)):
            raise InputError(
                f"{self.folder}: holds recordings with another rig ({', '.join(differences)}). Choose a new folder."
            )
        self._claim.enter_context(claim(self.folder, Kind(KIND, VERSION), Provenance(self._settings())))
        self._claimed, self._count = self._stamp(), max([self._count, *numbers])

    def _settings(self) -> dict[str, object]:
        return {"rig": asdict(self.rig)}

    def _stamp(self) -> tuple[int, int]:
        found = (self.folder / MANIFEST).stat()
        return found.st_ino, found.st_mtime_ns


@contextmanager
def recording(folder: Path, rig: Rig, export: str) -> Iterator[Recorder]:
    with closing(Recorder(folder, rig, export)) as recorder:
        yield recorder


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
    seen: list[Path]  # for each action, the frame that it was chosen from


def read_recorded(folder: Path) -> Recorded | None:
    """None unless `folder` is one recorded episode."""
    if recorded_rig(folder):
        raise InputError(f"{folder}: holds many recordings. Name one of the folders in {folder / 'episodes'}.")
    if not (folder / HEADER).is_file():
        return None
    header = read_json(folder / HEADER)
    check_format(folder / HEADER, header, EPISODE_KIND, EPISODE_VERSION)
    written, frames = _numbered(folder / "steps", "json"), _numbered(folder / "rgb", "png")  # it may be growing
    if written and 0 not in written | frames:
        raise InputError(
            f"{folder}: begins at step {min(written)}. If the earlier steps were moved away during the walk, "
            "copy this folder's contents in with them."
        )
    try:
        steps = [read_json(folder / "steps" / f"{step:06}.json") for step in range(max({-1, *written, *frames}) + 1)]
        shown = [step["frame"] if header["version"] > 1 else number for number, step in enumerate(steps)]
        if shown and shown[-1] == len(shown) - 1 and shown[-1] not in frames:  # it was cut off before its frame
            del steps[-1], shown[-1]
        if missing := set(shown) - frames:
            raise ValueError(f"frame {min(missing):06} is missing")
        actions, seen = [Action(step["action"]) for step in steps], [folder / "rgb" / f"{n:06}.png" for n in shown]
        return Recorded(str(header["instruction"]), folder / "rgb", actions, seen)
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{folder}: is a damaged recording ({error}).") from None


def _numbered(folder: Path, suffix: str) -> set[int]:
    return {int(path.stem) for path in folder.glob(f"*.{suffix}") if path.stem.isdecimal()}
