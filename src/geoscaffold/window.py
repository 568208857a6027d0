"""A training sample, and a batch of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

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
        )


@dataclass
class Batch:
    windows: Sequence[Window]
    frames: Tensor  # (frames, height, width, 3) uint8: every window's history, then every window's turns
    targets: dict[str, Tensor] = field(default_factory=dict)  # name to (turns, height, width)
    known: dict[str, Tensor] = field(default_factory=dict)  # name to (turns,): whether that turn has the target
    colour: Tensor | None = None  # (frames, 5) draws for the colour augmentation

    @property
    def history_count(self) -> int:
        return sum(len(window.history_steps) for window in self.windows)

    def to(self, device: torch.device) -> "Batch":
        return self._map(lambda tensor: tensor.to(device, non_blocking=True))

    def pin_memory(self) -> "Batch":
        return self._map(Tensor.pin_memory)

    def _map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        return Batch(
            self.windows,
            change(self.frames),
            {name: change(values) for name, values in self.targets.items()},
            {name: change(values) for name, values in self.known.items()},
            None if self.colour is None else change(self.colour),
        )
