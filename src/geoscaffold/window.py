"""The two kinds of training sample, and a batch of them."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from geoscaffold.frames import fit_frame
from geoscaffold.rig import Rig
from geoscaffold.scans import PointSettings, Scan
from geoscaffold.schedule import DialogueSettings

IGNORED = -100  # a label that counts in no loss


@dataclass(frozen=True)
class Window:
    """The steps of a walk from `start` on, up to one window's worth."""

    name: str  # for error messages
    instruction: str
    start: int
    actions: tuple[int, ...]  # all that were taken, from the walk's first step to the window's last
    labels: tuple[int, ...]  # the expert's actions, from `start` on
    history_steps: tuple[int, ...]  # the steps whose frames open the window
    turn_steps: tuple[int, ...]  # the steps whose frames its turns show
    episode: str = ""  # the same for all samples of one walk
    scans: tuple[Scan | None, ...] = ()  # for each of `steps`, if a method reads points

    @property
    def steps(self) -> tuple[int, ...]:
        return self.history_steps + self.turn_steps

    def scanned(self, turns: int) -> list[Scan]:
        """The scans of the history and of that many first `turns`."""
        return [scan for scan in self.scans[: len(self.history_steps) + turns] if scan]

    @classmethod
    def cut(
        cls,
        settings: DialogueSettings,
        name: str,
        instruction: str,
        start: int,
        actions: np.ndarray,
        labels: np.ndarray,
    ) -> "Window":
        """The window that opens at `start`, of a whole walk's `actions` and `labels`."""
        stride, end = settings.actions_per_turn, min(start + settings.window_steps, len(actions))
        return cls(
            name=name,
            instruction=instruction,
            start=start,
            actions=tuple(actions[:end].tolist()),
            labels=tuple(labels[start:end].tolist()),
            history_steps=tuple(turn * stride for turn in settings.history_turns(start // stride)),
            turn_steps=tuple(range(start, end, stride)),
            episode=name,
        )


@dataclass(frozen=True)
class Exchange:
    """Questions about one video, with their answers."""

    name: str  # for error messages
    turns: tuple[tuple[str, str], ...]
    episode: str  # the same for all samples of one video
    steps: tuple[int, ...]  # tells its frames apart
    cloud: np.ndarray | None = None  # the scanned room, as `scans` describes points
    counted: bool = True


@dataclass(frozen=True)
class Needs:
    """What a model asks of its batches, beyond frames and targets."""

    points: PointSettings | None = None  # scans and clouds, where the data has them
    always_points: bool = False  # every trajectory must have them
    digests: bool = False
    plain_frames: bool = False  # it would not see any augmentation


@dataclass
class Batch:
    windows: Sequence[Window]
    frames: Tensor  # (frames, height, width, 3) uint8: every window's history, then every window's turns
    targets: dict[str, Tensor] = field(default_factory=dict)  # name to (turns, height, width)
    known: dict[str, Tensor] = field(default_factory=dict)  # name to (turns,): whether that turn has the target
    colour: Tensor | None = None  # (frames, 5) draws for the colour augmentation
    exchanges: Sequence[Exchange] = ()
    videos: Tensor | None = None  # (frames, height, width, 3) uint8: every exchange's frames
    plain: Tensor | None = None  # `frames` before augmentation, where that has changed them
    digests: Sequence[str] = ()  # of the pixels of `plain` and then `videos`, if frozen features are cached

    @property
    def samples(self) -> list[Window | Exchange]:
        return [*self.windows, *self.exchanges]

    @property
    def history_count(self) -> int:
        return sum(len(window.history_steps) for window in self.windows)

    def to(self, device: torch.device) -> "Batch":
        return self._map(lambda tensor: tensor.to(device, non_blocking=True))

    def pin_memory(self) -> "Batch":
        return self._map(Tensor.pin_memory)

    def _map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        held = {part.name: getattr(self, part.name) for part in fields(self)}
        changed: dict[str, Any] = {name: change(value) for name, value in held.items() if isinstance(value, Tensor)}
        for part in ("targets", "known"):
            changed[part] = {name: change(values) for name, values in held[part].items()}
        return replace(self, **changed)


def walk_key(scene: str, actions: np.ndarray) -> str:
    """Names a walk by what it is, since R2R lists one walk as several episodes, one for each instruction."""
    return f"{scene} {hashlib.sha1(actions.astype(np.uint8).tobytes()).hexdigest()}"


def squash_frame(rgb: np.ndarray, rig: Rig) -> np.ndarray:
    """A question's frame at the rig's size. It is stretched, because a crop could cut off what is asked about."""
    height, width, *_ = (*np.shape(rgb), 1, 1)
    rgb = fit_frame(rgb, replace(rig, width=width or 1, height=height or 1))
    return np.asarray(Image.fromarray(rgb).resize((rig.width, rig.height), Image.Resampling.BILINEAR))
