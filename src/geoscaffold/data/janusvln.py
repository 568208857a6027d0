"""JanusVLN's R2R and RxR layout: `<episode id>/step_0000_TURN_RIGHT.png`, with the instructions in the episode file."""

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from tqdm import tqdm

from geoscaffold.data.episodes import read_episodes
from geoscaffold.data.folders import Entry, Folders, spans
from geoscaffold.data.headings import arriving_turn
from geoscaffold.errors import InputError
from geoscaffold.files import natural_key
from geoscaffold.frames import is_image
from geoscaffold.rig import Action, Rig

LABELS = {"STOP": Action.STOP, "MOVE_FORWARD": Action.FORWARD, "TURN_LEFT": Action.LEFT, "TURN_RIGHT": Action.RIGHT}
FRAME = re.compile(r"step_(\d{1,6})_([a-z_]+)\.\w+", re.IGNORECASE)
TURNS = 15, 30  # degrees, in VLN-CE's R2R and RxR tasks


def find_root(path: Path) -> Path | None:
    """The folder that holds the episodes' folders. The archives put it one or two levels down."""
    for root in (path, path / "train", path / "images", path / "images" / "train"):
        if root.is_dir() and any(any(_steps(os.listdir(folder))) for folder in _subfolders(root)):  # noqa: PTH208
            return root
    return None


class JanusVLN(Folders):
    kind = "janusvln"

    def __init__(self, path: Path, root: Path, episodes: Path | None, rig: Rig | None = None) -> None:
        if episodes is None:
            raise InputError(f"{path}: JanusVLN's folders hold no instructions. Name their episode file as `episodes`.")
        known = {episode.id: episode for episode in read_episodes(episodes)}
        entries = []
        folders = sorted(_subfolders(root), key=lambda folder: natural_key(folder.name))
        for folder in tqdm(folders, "Reading labels", unit="trajectory", delay=2, leave=False):
            steps = sorted(_steps(os.listdir(folder)))  # noqa: PTH208
            episode = known.get(folder.name)
            if episode is None and steps:
                raise InputError(f"{folder}: {episodes} has no episode {folder.name}. Is it the right episode file?")
            if episode is None:
                continue
            for _, label, name in steps:
                if label not in LABELS:
                    raise InputError(f"{folder / name}: {label} is not one of {', '.join(LABELS)}.")
            actions = bytes(LABELS[label] for _, label, _ in steps)
            entries.append(Entry(episode.id, episode.id, episode.scene, folder.name, [episode.instruction], actions))
        self._absent = len(known) - len(entries)
        super().__init__(path, root, entries, episodes, rig)
        walks = [(known[entry.id], entry.actions) for entry in entries]
        self._turn = arriving_turn(walks, {*TURNS, self.rig.turn_angle}, self.rig.forward_step)
        if rig is None and self._turn:
            self.rig = replace(self.rig, turn_angle=self._turn)
        elif rig is None and any(episode.language for episode, _ in walks):  # only RxR's have one
            raise InputError(
                f"{path}: RxR is walked with turns of 30 or of 15 degrees, and the goals in {episodes} do not show "
                "which these have. Give a `rig`, such as paper,turn_angle=30."
            )

    def frame_names(self, names: list[str]) -> list[str]:
        return [name for _, _, name in sorted(_steps(names))]

    def frame_fault(self, names: list[str], steps: int) -> str | None:
        if not names:
            return "holds no frames"
        numbers, labels, _ = zip(*_steps(names), strict=True)
        faults = []
        if absent := sorted(set(range(numbers[-1])) - set(numbers)):
            faults.append(f"missing: {spans(absent)}")
        if len(set(numbers)) < len(numbers):
            faults.append("two frames have the same step number")
        if labels[-1] != "STOP":
            faults.append(f"the frames after {names[-1]} are missing, as it is not a STOP")
        if "STOP" in labels[:-1]:
            faults.append("a frame before the last is a STOP")
        if not faults and len(names) != steps:
            faults.append("its frames changed after it was opened")
        return "; ".join(faults) or None

    def faults(self) -> Iterator[str]:
        if self._turn not in (None, self.rig.turn_angle):
            yield (
                f"{self.path}: its labels lead to their goals with turns of {self._turn} degrees, "
                f"not the rig's {self.rig.turn_angle}. Add turn_angle={self._turn} to the rig."
            )
        yield from super().faults()

    def notes(self) -> list[str]:
        notes = [f"{self._absent:,} episodes of the episode file have no folder here."] if self._absent else []
        if self._turn not in (None, Rig.turn_angle):
            notes.append(
                f"Its labels lead to their goals with turns of {self._turn} degrees, "
                f"so it cannot be mixed with trajectories that turn by {Rig.turn_angle}."
            )
        return notes + super().notes()


def _subfolders(root: Path) -> Iterator[Path]:
    with os.scandir(root) as entries:
        yield from (Path(entry.path) for entry in entries if entry.is_dir() and not entry.name.startswith("."))


def _steps(names: list[str]) -> Iterator[tuple[int, str, str]]:
    """The number, label and name of each frame."""
    for name in names:
        if (found := FRAME.fullmatch(name)) and is_image(name):
            yield int(found[1]), found[2].upper(), name
