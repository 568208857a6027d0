"""Shares a navigator's streams among more episodes than it has. One that lost its stream goes on as if it had not."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from weakref import WeakValueDictionary

import numpy as np
import torch

from geoscaffold.navigator import Decision, Navigator, Walk
from geoscaffold.rig import Action


@dataclass(eq=False)
class Progress:
    """What rebuilds an episode's cache. The cache is dropped with each window, so this never spans more than one."""

    instruction: str
    opening: Walk | None = None  # as the navigator had it before this window, unless that is the first
    frames: list[np.ndarray] = field(default_factory=list)  # of this window's turns
    actions: list[Action] = field(default_factory=list)  # of its steps
    nbytes: int = 0
    used: float = 0


class Places:
    """Used from the policy's thread only."""

    def __init__(self, navigator: Navigator) -> None:
        self.navigator, self.dialogue = navigator, navigator.policy.settings.dialogue
        self._holders: WeakValueDictionary[int, Progress] = WeakValueDictionary()  # forgetting one frees its stream

    def decide(self, frames: Mapping[Progress, np.ndarray]) -> dict[Progress, Decision]:
        """One step of each, for at most as many as there are streams."""
        streams = {progress: stream for stream, progress in self._holders.items() if progress in frames}
        for progress in frames:
            if progress not in streams:
                spare = (stream for stream in range(self.navigator.streams) if stream not in streams.values())
                streams[progress] = min(spare, key=self._last_used)
                self._move_in(progress, streams[progress])
        decisions = self.navigator.decide({streams[progress]: rgb for progress, rgb in frames.items()})
        for progress, stream in streams.items():
            self._note(progress, stream, frames[progress], decisions[stream].action)
        return {progress: decisions[stream] for progress, stream in streams.items()}

    def _last_used(self, stream: int) -> float:
        return holder.used if (holder := self._holders.get(stream)) else -np.inf

    def _move_in(self, progress: Progress, stream: int) -> None:
        if (leaving := self._holders.get(stream)) and leaving.opening:
            leaving.opening = _copy(leaving.opening, torch.device("cpu"))
        self._holders[stream] = progress
        if progress.opening:
            self.navigator.walks[stream] = _copy(progress.opening, self.navigator.device)
        else:
            self.navigator.reset(progress.instruction, stream)
        for step, action in enumerate(progress.actions):
            self.navigator.act(progress.frames[step // self.dialogue.actions_per_turn], stream)
            self.navigator.override(action, stream)  # a near tie may round the other way in this batch

    def _note(self, progress: Progress, stream: int, rgb: np.ndarray, action: Action) -> None:
        if len(progress.actions) % self.dialogue.actions_per_turn == 0:
            progress.frames.append(rgb.copy())  # a crop would keep its whole frame alive
            progress.nbytes += rgb.nbytes
        progress.actions.append(action)
        progress.used = time.monotonic()
        if len(progress.actions) == self.dialogue.window_steps:
            walk = _copy(self.navigator.walks[stream], self.navigator.device)
            progress.opening, progress.frames, progress.actions = walk, [], []
            progress.nbytes = len(walk.actions) + sum(features.nbytes for features in walk.memory.values())


def _copy(walk: Walk, device: torch.device) -> Walk:
    """Features are never changed, so those already on `device` are shared."""
    memory = {turn: features.to(device) for turn, features in walk.memory.items()}
    return replace(walk, actions=walk.actions.copy(), memory=memory)
