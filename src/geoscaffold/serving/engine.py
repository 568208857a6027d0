"""The navigator on a thread of its own. Frames that arrive while it is busy form the next batch."""

import asyncio
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from geoscaffold.errors import InputError
from geoscaffold.navigator import Decision, Navigator
from geoscaffold.schedule import MAX_TOKENS, check_instruction
from geoscaffold.serving.limits import Refusal
from geoscaffold.serving.places import Places, Progress


class _Job(NamedTuple):
    progress: Progress
    rgb: np.ndarray
    result: "Future[Decision]"


class Engine:
    def __init__(self, navigator: Navigator, max_prompt_tokens: int = MAX_TOKENS) -> None:
        self.navigator, self.max_prompt_tokens = navigator, max_prompt_tokens
        self.frames = self.batches = 0
        self._places = Places(navigator)
        self._waiting: deque[_Job] = deque()
        self._thread = ThreadPoolExecutor(1, "policy")

    async def warm_up(self) -> None:
        """Walk into a second window, so that no robot pays for a first pass of any kind."""
        rig, steps = self.navigator.rig, self.navigator.policy.settings.dialogue.window_steps + 1
        progress = Progress("go")
        for _ in range(steps):
            await self.decide(progress, np.zeros((rig.height, rig.width, 3), np.uint8))
        self.frames = self.batches = 0

    def checked(self, instruction: str) -> str:
        instruction = check_instruction(instruction)
        try:
            tokens, limit = len(self.navigator.policy.dialogue.first_step(instruction, 0)), self.max_prompt_tokens
        except InputError as error:  # too many for any command
            raise Refusal(413, str(error)) from None
        if tokens > limit:
            raise Refusal(413, f"The instruction's prompt has {tokens:,} tokens; the limit is {limit:,}.")
        return instruction

    async def decide(self, progress: Progress, rgb: np.ndarray) -> Decision:
        """The caller keeps to one frame at a time for each episode."""
        job = _Job(progress, rgb, Future())
        job.result.set_running_or_notify_cancel()  # a cancelled request must not break up the others' batch
        self._waiting.append(job)
        self._thread.submit(self._run)
        return await asyncio.wrap_future(job.result)

    def close(self) -> None:
        self._thread.shutdown()

    def _run(self) -> None:
        jobs = [self._waiting.popleft() for _ in range(min(len(self._waiting), self.navigator.streams))]
        if not jobs:
            return
        try:
            decisions = self._places.decide({job.progress: job.rgb for job in jobs})
        except Exception as error:
            for job in jobs:
                job.result.set_exception(error)
            return
        self.frames, self.batches = self.frames + len(jobs), self.batches + 1
        for job in jobs:
            job.result.set_result(decisions[job.progress])
