"""The deployed question answerer: the frames of a video and prompts in, text out. It imports no training code."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from geoscaffold.backbones.loading import SMALL
from geoscaffold.bundle import load_policy, locate, read_header
from geoscaffold.dialogue import ANSWER, VIDEO, Script
from geoscaffold.errors import InputError, require_positive
from geoscaffold.frames import as_array
from geoscaffold.navigator import default_device
from geoscaffold.policy import Policy
from geoscaffold.streaming import Streams
from geoscaffold.window import squash_frame

MAX_FRAMES = 256
FRAMES_AT_ONCE = 4  # so that the mask grows with the length of the video, not with its square
TOKENS_AT_ONCE = 4096  # of the prompts and replies that are decoded together
PROBE, PROBE_TOKENS = "Which room is this?", 16  # no action is an answer to it


class Answerer:
    """A video is encoded and read once. Its questions are then decoded side by side, and none sees another."""

    def __init__(self, policy: Policy) -> None:
        self.policy, self.device = policy, policy.device
        self.frames = policy.settings.dialogue.question_frames  # how many it was trained with
        self._decoder = Streams(policy, 1)
        # The methods' tokens, such as the queries, are only ever inputs.
        added = {token for method in policy.methods.values() for segment in method.turn for token in segment.ids}
        self._unsaid = sorted(added & {*policy.backbone.tokenizer.get_added_vocab().values()} - {policy.dialogue.end})
        self._unproven: Path | None = None  # an export that has yet to show that it can answer
        self._from_scratch = False

    @classmethod
    def load(cls, export: str | Path, device: str | torch.device | None = None) -> "Answerer":
        folder = locate(export)
        answerer, training = cls(load_policy(folder, default_device(device))), read_header(folder).get("training", {})
        if _only_navigated(training):
            answerer._unproven, answerer._from_scratch = folder, training["backbone"]["weights"] == SMALL
        return answerer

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
        replies = [reply for group in groups for reply in self._reply(group, max_tokens)]
        if self._unproven:
            self._require_answers(replies)
        return list(map(self._text, replies))

    def _require_answers(self, replies: Sequence[list[int]]) -> None:
        """Only replies tell whether its starting weights knew how to answer, and whether it has kept that."""
        if not any(map(self._is_answer, replies)):  # "left" may be a true answer, so one more question decides
            [probed] = self._reply([self.policy.dialogue.question(PROBE)], PROBE_TOKENS)
            if not self._is_answer(probed):
                raise InputError(
                    f"{self._unproven}: was trained to navigate and on no questions, and cannot answer any: to "
                    f"{PROBE!r} it replies {self._text(probed)[:30]!r}. Train it with data.questions."
                )
        self._unproven = None

    def _is_answer(self, reply: list[int]) -> bool:
        """A model from scratch learns to end a reply only from questions."""
        dialogue = self.policy.dialogue
        acts = reply[0] in (*dialogue.action_ids, dialogue.end)
        return not acts and (reply[-1] == dialogue.end or not self._from_scratch)

    def _text(self, reply: list[int]) -> str:
        said = [token for token in reply if token != self.policy.dialogue.end]
        return self.policy.backbone.tokenizer.decode(said, skip_special_tokens=True).strip()

    def _watch(self, frames: Sequence[np.ndarray]) -> None:
        policy = self.policy
        fitted = torch.from_numpy(np.stack([squash_frame(as_array(rgb), policy.settings.rig) for rgb in frames]))
        self._decoder.reserve(len(policy.dialogue.video(len(frames))))
        for number, part in enumerate(fitted.split(FRAMES_AT_ONCE)):
            script, features = policy.dialogue.video(len(part), opens=not number), self._decoder.encode(part)
            self._decoder.extend([0], [script], {VIDEO: policy.pool(features, VIDEO)}, [], opens=not number)

    def _reply(self, questions: Sequence[Script], max_tokens: int) -> list[list[int]]:
        """The tokens of each reply, with the one that ends it if it ended."""
        dialogue, branches = self.policy.dialogue, self._decoder.branch(0)
        replies: list[list[int]] = [[] for _ in questions]
        going = dict(enumerate(questions))
        for _ in range(max_tokens):
            logits = self.policy.backbone.model.get_output_embeddings()(branches.extend(going)[ANSWER])
            logits[:, self._unsaid] = -torch.inf
            best, tokens = logits.max(1)
            if not best.isfinite().all():
                raise FloatingPointError("The policy's output is not finite; its weights are damaged.")
            said = dict(zip(going, tokens.tolist(), strict=True))
            for index, token in said.items():
                replies[index].append(token)
            if not (going := {index: dialogue.said(token) for index, token in said.items() if token != dialogue.end}):
                break
        return replies


def _only_navigated(training: Mapping[str, Any]) -> bool:
    """By the header's record of the last run. With no steps, the model is its backbone."""
    return bool(training.get("steps")) and not any("questions" in source for source in training["data"])
