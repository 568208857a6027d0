"""The deployed question answerer: the frames of a video and prompts in, text out. It imports no training code."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from geoscaffold.bundle import load_policy
from geoscaffold.dialogue import ANSWER, VIDEO, Script
from geoscaffold.errors import InputError, require_positive
from geoscaffold.navigator import default_device
from geoscaffold.policy import Policy
from geoscaffold.streaming import Streams
from geoscaffold.window import squash_frame

MAX_FRAMES = 256
FRAMES_AT_ONCE = 4  # so that the mask grows with the length of the video, not with its square
TOKENS_AT_ONCE = 4096  # of the prompts and replies that are decoded together


class Answerer:
    """A video is encoded and read once. Its questions are then decoded side by side, and none sees another."""

    def __init__(self, policy: Policy) -> None:
        self.policy, self.device = policy, policy.device
        self.frames = policy.settings.dialogue.question_frames  # how many it was trained with
        self._decoder = Streams(policy, 1)
        # The methods' tokens, such as the queries, are only ever inputs.
        added = {token for method in policy.methods.values() for segment in method.turn for token in segment.ids}
        self._unsaid = sorted(added & {*policy.backbone.tokenizer.get_added_vocab().values()} - {policy.dialogue.end})

    @classmethod
    def load(cls, export: str | Path, device: str | torch.device | None = None) -> "Answerer":
        return cls(load_policy(export, default_device(device)))

    @torch.inference_mode()
    def answer(self, frames: Sequence[np.ndarray], prompts: Sequence[str], max_tokens: int = 16) -> list[str]:
        """The greedy reply to each prompt, about `(height, width, 3)` uint8 frames of any size."""
        require_positive(max_tokens=max_tokens)
        if not 0 < len(frames) <= MAX_FRAMES:
            raise InputError(f"A question takes 1 to {MAX_FRAMES} frames, not {len(frames)}.")
        if isinstance(prompts, str):
            raise TypeError("`prompts` is a list of questions, not one string.")
        scripts = [self.policy.dialogue.question(prompt) for prompt in prompts]
        if not scripts:
            return []
        self._watch(frames)
        together = max(1, TOKENS_AT_ONCE // (max(map(len, scripts)) + max_tokens))
        groups = (scripts[start : start + together] for start in range(0, len(scripts), together))
        return [reply for group in groups for reply in self._reply(group, max_tokens)]

    def _watch(self, frames: Sequence[np.ndarray]) -> None:
        policy = self.policy
        fitted = torch.from_numpy(np.stack([squash_frame(rgb, policy.settings.rig) for rgb in frames]))
        self._decoder.reserve(len(policy.dialogue.video(len(frames))))
        for number, part in enumerate(fitted.split(FRAMES_AT_ONCE)):
            script, features = policy.dialogue.video(len(part), opens=not number), self._decoder.encode(part)
            self._decoder.extend([0], [script], {VIDEO: policy.pool(features, VIDEO)}, [], opens=not number)

    def _reply(self, questions: Sequence[Script], max_tokens: int) -> list[str]:
        dialogue, branches = self.policy.dialogue, self._decoder.branch(0)
        replies: list[list[int]] = [[] for _ in questions]
        going = dict(enumerate(questions))
        for _ in range(max_tokens):
            logits = self.policy.backbone.model.get_output_embeddings()(branches.extend(going)[ANSWER])
            logits[:, self._unsaid] = -torch.inf
            best, tokens = logits.max(1)
            if not best.isfinite().all():
                raise FloatingPointError("The policy's output is not finite; its weights are damaged.")
            said = {index: token for index, token in zip(going, tokens.tolist(), strict=True) if token != dialogue.end}
            for index, token in said.items():
                replies[index].append(token)
            if not (going := {index: dialogue.said(token) for index, token in said.items()}):
                break
        return [self.policy.backbone.tokenizer.decode(ids, skip_special_tokens=True).strip() for ids in replies]
