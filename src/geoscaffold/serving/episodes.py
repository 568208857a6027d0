"""The live episodes: each holds one of the navigator's streams until it ends or lies idle too long."""

import asyncio
import hashlib
import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import numpy as np

from geoscaffold.navigator import Decision
from geoscaffold.recording import Recorder, Take
from geoscaffold.rig import Action
from geoscaffold.serving.engine import Engine
from geoscaffold.serving.limits import Refusal, Upload

log = logging.getLogger(__name__)


@dataclass
class Episode:
    id: str
    stream: int
    instruction: str
    hfov: float | None
    used: float = field(default_factory=time.monotonic)
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    steps: int = 0
    last: Decision | None = None
    digest: bytes = b""  # of the frame that led to `last`
    take: Take | None = None


class Episodes:
    """Used from the event loop only."""

    def __init__(
        self, engine: Engine, idle_seconds: float, hfov: float | None = None, recorder: Recorder | None = None
    ) -> None:
        self.engine, self.idle_seconds, self.hfov, self.recorder = engine, idle_seconds, hfov, recorder
        self.capacity = engine.navigator.streams
        self._live: dict[str, Episode] = {}

    def live(self) -> dict[str, Episode]:
        """Streams are a fixed pool, so an idle episode costs nothing until someone looks."""
        oldest = time.monotonic() - self.idle_seconds
        self._live = {id: kept for id, kept in self._live.items() if kept.used > oldest or kept.lock.locked()}
        return self._live

    def start(self, id: str, instruction: str, hfov: float | None = None) -> Episode:
        """Starting it again changes nothing, as long as it has seen no frame."""
        instruction, hfov, live = self.engine.checked(instruction), hfov or self.hfov, self.live()
        if earlier := live.get(id):
            if earlier.steps or (earlier.instruction, earlier.hfov) != (instruction, hfov):
                raise Refusal(409, "An episode with this id is already under way.")
            return earlier
        free = set(range(self.capacity)) - {episode.stream for episode in live.values()}
        if not free:
            raise Refusal(429, f"All {self.capacity} episodes are in use. End one, or raise --max-episodes.")
        take = self.recorder.begin(instruction) if self.recorder else None
        live[id] = Episode(id, min(free), instruction, hfov, take=take)
        return live[id]

    async def end(self, id: str) -> None:
        async with self._held(id):
            del self._live[id]

    async def step(self, id: str, step: int, data: bytes) -> Decision:
        """The decision for frame number `step`. The last request may be repeated, and gets the same decision."""
        async with self._held(id) as episode:
            digest = hashlib.sha256(data).digest()
            if episode.last and step == episode.steps - 1:
                if digest != episode.digest:
                    raise Refusal(409, f"Step {step} was answered for another frame. The next is {episode.steps}.")
                return episode.last
            if step != episode.steps:
                raise Refusal(409, f"The next step of this episode is {episode.steps}, not {step}.")
            decision = await self._advance(episode, await self.decode(Upload(data, episode.hfov)))
            episode.digest = digest
            return decision

    async def turn(self, id: str, rgb: np.ndarray) -> list[Action]:
        """All the actions that the policy chooses from one frame, up to a STOP."""
        actions: list[Action] = []
        async with self._held(id) as episode:
            count = self.engine.navigator.policy.settings.dialogue.actions_per_turn
            while len(actions) < count and Action.STOP not in actions:
                actions.append((await self._advance(episode, rgb)).action)
        return actions

    async def decode(self, upload: Upload) -> np.ndarray:
        return await upload.decode(self.engine.navigator.rig)

    @asynccontextmanager
    async def _held(self, id: str) -> AsyncIterator[Episode]:
        gone = f"No such episode. It may have ended, or expired after {self.idle_seconds:g} idle seconds."
        if not (episode := self.live().get(id)):
            raise Refusal(404, gone)
        async with episode.lock:
            if self._live.get(id) is not episode:
                raise Refusal(404, gone)
            try:
                yield episode
            finally:
                episode.used = time.monotonic()

    async def _advance(self, episode: Episode, rgb: np.ndarray) -> Decision:
        """After a STOP the policy is not asked again, so the robot stays stopped."""
        if episode.last is None or episode.last.action != Action.STOP:
            try:
                opening = None if episode.steps else episode.instruction
                episode.last = await self.engine.decide(episode.stream, rgb, opening)
            except Exception as error:
                del self._live[episode.id]  # its cache may be half written
                log.exception("The policy failed")
                raise Refusal(500, f"The policy failed, which ends this episode: {error}") from None
            if episode.take:
                try:
                    await asyncio.to_thread(episode.take.add, rgb, episode.last.action, episode.last.probabilities)
                except OSError as error:  # a full disk must not strand the robot
                    log.error("%s: the recording stops here (%s).", episode.take.folder, error)
                    episode.take = None
        episode.steps += 1
        return episode.last
