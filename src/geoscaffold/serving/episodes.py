"""The live episodes. Silence does not tell a robot that has gone from one that has paused, so a quiet episode is kept,
and only gives up its place on the navigator when another needs it.
"""

import asyncio
import hashlib
import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import numpy as np

from geoscaffold.errors import InputError
from geoscaffold.navigator import Decision
from geoscaffold.recording import Recorder, Take
from geoscaffold.rig import Action
from geoscaffold.serving.engine import Engine
from geoscaffold.serving.limits import ASIDE_BYTES, LEAST_BYTES, QUIET_SECONDS, Refusal, Upload
from geoscaffold.serving.places import Progress

log = logging.getLogger(__name__)


@dataclass
class Episode:
    id: str
    client: str
    instruction: str
    hfov: float | None
    used: float
    progress: Progress | None  # None after a STOP
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    steps: int = 0
    last: Decision | None = None
    digest: bytes = b""  # of the frame that led to `last`
    take: Take | None = None

    @property
    def idle_seconds(self) -> float:
        return 0 if self.lock.locked() else time.monotonic() - self.used


class Episodes:
    """Used from the event loop only."""

    def __init__(
        self, engine: Engine, idle_seconds: float, hfov: float | None = None, recorder: Recorder | None = None
    ) -> None:
        self.engine, self.idle_seconds, self.hfov, self.recorder = engine, idle_seconds, hfov, recorder
        self.capacity = engine.navigator.streams
        self._live: dict[str, Episode] = {}

    def live(self) -> dict[str, Episode]:
        """The latest to be heard from come first. Those that are over a limit end here, when someone looks."""
        kept: dict[str, Episode] = {}
        room = self.capacity * ASIDE_BYTES
        for episode in sorted(self._live.values(), key=lambda episode: (not episode.lock.locked(), -episode.used)):
            if len(kept) >= self.capacity:
                room -= max(LEAST_BYTES, episode.progress.nbytes if episode.progress else 0)
            if episode.lock.locked() or (room >= 0 and episode.idle_seconds < self.idle_seconds):
                kept[episode.id] = episode
        self._live = kept
        return kept

    def start(self, id: str, client: str, instruction: str, hfov: float | None = None, anew: bool = False) -> Episode:
        """Starting it again changes nothing, as long as it has seen no frame. With `anew` it replaces the earlier."""
        instruction, hfov, live = self.engine.checked(instruction), hfov or self.hfov, self.live()
        earlier = live.get(id)
        if earlier and not anew:
            if earlier.steps or (earlier.instruction, earlier.hfov) != (instruction, hfov):
                raise Refusal(409, "An episode with this id is already under way.")
            return earlier
        if not earlier and sum(episode.idle_seconds < QUIET_SECONDS for episode in live.values()) >= self.capacity:
            raise Refusal(
                429,
                f"All {self.capacity} episodes have had a request in the last {QUIET_SECONDS} s. "
                "Try again, end one (GET /episodes lists them), or raise --max-episodes.",
                {"Retry-After": str(QUIET_SECONDS)},
            )
        take = self.recorder.begin(instruction) if self.recorder else None
        live[id] = Episode(id, client, instruction, hfov, time.monotonic(), Progress(instruction), take=take)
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
                actions.append((await self._advance(episode, rgb, fresh=not actions)).action)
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

    async def _advance(self, episode: Episode, rgb: np.ndarray, fresh: bool = True) -> Decision:
        """A frame is `fresh` if the robot took it at this step. After a STOP the policy is not asked again."""
        if episode.progress:
            try:
                episode.last = await self.engine.decide(episode.progress, rgb)
            except Exception as error:
                del self._live[episode.id]  # its cache may be half written
                log.exception("The policy failed")
                raise Refusal(500, f"The policy failed, which ends this episode: {error}") from None
            action, probabilities = episode.last.action, episode.last.probabilities
            if action == Action.STOP:
                episode.progress = None
            if episode.take:
                try:
                    await asyncio.to_thread(episode.take.add, rgb if fresh else None, action, probabilities)
                except (OSError, InputError) as error:  # a full disk or a lost folder must not strand the robot
                    log.error("%s: the recording stops here (%s).", episode.take.folder, error)
                    episode.take = None
        assert episode.last
        episode.steps += 1
        return episode.last
