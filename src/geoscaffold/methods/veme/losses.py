"""The training-only half: the point-cloud branch, and the contrastive losses of Equations 7, 10 and 12."""

import hashlib
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from geoscaffold.methods.supervision import Supervision, Term
from geoscaffold.methods.veme.gathering import gather
from geoscaffold.methods.veme.memory import GROUNDED, GROUNDING_NORM, ROUTE, UNGROUNDED, WORLD, Episodic, Memory
from geoscaffold.methods.veme.settings import POINTS, TrainedSettings
from geoscaffold.policy import Outputs
from geoscaffold.window import IGNORED, Batch, Window

NOBODY = -1  # the identity of a frame that is no one's negative


class Frames(NamedTuple):
    """Who each frame of a batch is, in the order in which they were encoded."""

    sample: Tensor
    episode: Tensor
    frame: Tensor  # equal where two samples show the same step of one episode

    @classmethod
    def of(cls, batch: Batch) -> "Frames":
        windows, samples = list(enumerate(batch.windows)), batch.samples
        shown = [(index, step) for index, window in windows for step in window.history_steps]
        shown += [(index, step) for index, window in windows for step in window.turn_steps]
        shown += [(index, step) for index in range(len(windows), len(samples)) for step in samples[index].steps]
        counted = [set(s.labels) != {IGNORED} if isinstance(s, Window) else s.counted for s in samples]
        episodes = [int.from_bytes(hashlib.sha1(s.episode.encode(errors="replace")).digest()[:7]) for s in samples]
        rows = [(i, episodes[i], episodes[i] + step) if counted[i] else (i, NOBODY, NOBODY) for i, step in shown]
        return cls(*torch.tensor(rows).to(batch.frames.device, non_blocking=True).T)


class Alignment(Supervision):
    reads_questions = True
    spare: Tensor
    spare_ids: Tensor

    def __init__(self, settings: TrainedSettings, memory: Memory, width: int) -> None:
        super().__init__()
        self.settings, encoder = settings, settings.point_encoder
        self.episodic = Episodic(settings, encoder, width) if encoder and not memory.episodic else None
        self._branch: tuple[Any] = (self.episodic or memory.episodic,)  # in a tuple, or it would be stored twice
        self.register_buffer("spare", torch.zeros(settings.spare_negatives, 2, width))
        self.register_buffer("spare_ids", torch.full((settings.spare_negatives, 2), NOBODY))

    def load_encoders(self, memory: Memory) -> None:
        """The published weights, with which a new run starts."""
        for role in self.settings.frozen_roles:
            encoder = self._branch[0].encoder if role == POINTS else memory.encoders[role]
            encoder.load(self.settings.used[role][1])

    def forward(self, outputs: Outputs, batch: Batch) -> dict[str, Term]:
        settings, notes, frames = self.settings, outputs.notes, Frames.of(batch)
        if settings.episodic_weight:
            traces, has_points = self.traces(outputs, batch)
        # No weight may be used after this exchange. Its backward pass then precedes DDP's own on every rank.
        ours = torch.stack([notes[UNGROUNDED], notes[GROUNDED]], dim=1)
        keys, ids, start = gather(ours, torch.stack([frames.episode, frames.frame], dim=1))
        live = torch.arange(len(keys) + len(self.spare), device=keys.device) < len(keys)
        keys, ids = torch.cat([keys, self.spare]), torch.cat([ids, self.spare_ids])
        if self.training:
            self.spare.copy_(keys[: len(self.spare)].detach())
            self.spare_ids.copy_(ids[: len(self.spare)])

        def against(anchors: Tensor, among: Tensor, positive: Tensor, other: Tensor) -> tuple[Tensor, Tensor]:
            """The losses, and which anchors had a negative. Spare ones serve only where this batch has none."""
            other = other & (ids[:, 0] != NOBODY)
            negative = torch.where((other & live).any(1, keepdim=True), other & live, other)
            positive = F.pad(positive, (start, len(among) - start - len(ours)))
            return contrast(anchors, among, positive, negative, settings.temperature), negative.any(1)

        samples = torch.arange(len(batch.samples), device=keys.device)
        own = frames.sample == samples[:, None]  # (samples, frames)
        terms = {}
        if settings.grounding:
            norms = _by_turn(batch, notes[GROUNDING_NORM], own)
            terms[GROUNDING_NORM] = Term(0, norms, torch.ones_like(norms, dtype=torch.bool))
        if settings.spatial_weight:  # Equation 7
            itself = torch.eye(len(ours), dtype=torch.bool, device=keys.device)
            losses, known = against(notes[GROUNDED], keys[:, 0], itself, frames.frame[:, None] != ids[:, 1])
            terms["spatial"] = Term(
                settings.spatial_weight, _by_turn(batch, losses, own), _by_turn(batch, known, own) > 0
            )
        if settings.episodic_weight:  # Equation 10
            other = (frames.episode[own.int().argmax(1), None] != ids[:, 0]) & has_points[:, None]
            losses, known = against(traces, keys[:, 1], own, other)
            turns = frames.sample[batch.history_count : len(batch.frames)]
            rows = torch.cat([turns, samples[len(batch.windows) :]])
            terms["episodic"] = Term(settings.episodic_weight, losses[rows], known[rows])
        return terms

    def traces(self, outputs: Outputs, batch: Batch) -> tuple[Tensor, Tensor]:
        """Each sample's episodic feature, which for a window is that of its last turn, and whether it had points."""
        notes, episodic, windows = outputs.notes, self._branch[0], batch.windows
        clouds = [episodic.fuse(window.scanned(len(window.turn_steps))) for window in windows]
        clouds += [episodic.fuse([]) if exchange.cloud is None else exchange.cloud for exchange in batch.exchanges]
        routes = notes[GROUNDED].new_zeros(len(clouds), notes[GROUNDED].shape[1])  # a question has none
        if ROUTE in notes:
            routes[: len(windows)] = notes[ROUTE][[end - 1 for end in accumulate(len(w.turn_steps) for w in windows)]]
        world = notes[WORLD][: self.settings.world] if self.settings.world else None
        has_points = torch.tensor([len(cloud) > 0 for cloud in clouds]).to(routes.device, non_blocking=True)
        return episodic(clouds, routes if self.settings.trajectory else None, world), has_points


def contrast(anchors: Tensor, keys: Tensor, positive: Tensor, negative: Tensor, temperature: float) -> Tensor:
    """Each anchor's mean over its positives of `-log(e^p / (e^p + sum of e^n))`, on cosines over `temperature`."""
    with torch.autocast(anchors.device.type, enabled=False):
        scores = F.normalize(anchors.float(), dim=1) @ F.normalize(keys.float(), dim=1).T / temperature
    rest = scores.masked_fill(~negative, -1e9).logsumexp(1, keepdim=True)
    return (F.softplus(rest - scores) * positive).sum(1) / positive.sum(1)


def _by_turn(batch: Batch, values: Tensor, of_sample: Tensor) -> Tensor:
    """Values of frames, as `Term` lists them: that of each turn, then the mean of each exchange."""
    asked = of_sample[len(batch.windows) :]
    return torch.cat([values[batch.history_count : len(batch.frames)], (values * asked).sum(1) / asked.sum(1)])
