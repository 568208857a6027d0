"""Incremental decoding: a policy fed a few tokens at a time, for several streams that share one cache."""

from collections.abc import Sequence

import torch
from torch import Tensor

from geoscaffold import attention
from geoscaffold.acceleration import Graphs
from geoscaffold.dialogue import FRAME, HISTORY, Script
from geoscaffold.layout import lay_out
from geoscaffold.policy import Outputs, Policy

GRAPHED_ROWS = 4  # larger passes keep a GPU busy without a graph


class Streams:
    def __init__(self, policy: Policy, count: int, graphs: bool = False) -> None:
        self.policy = policy
        self.cache = attention.Cache(policy.backbone.decoder, count)
        self.marks = [(0, 0)] * count  # for each stream, the tokens cached and the next position
        self._graphs = Graphs() if graphs else None

    def encode(self, frames: Tensor) -> Tensor:
        frames = frames.to(self.policy.device, non_blocking=True)
        if self._graphs and len(frames) <= GRAPHED_ROWS:
            return self._graphs(self.policy.encode, frames)
        return self.policy.encode(frames)

    def extend(
        self,
        streams: Sequence[int],
        scripts: Sequence[Script],
        history: Sequence[Tensor],
        frames: Sequence[Tensor],
        pasts: Sequence[Sequence[int]],
        opens: bool,
    ) -> Outputs:
        """Append one script to each stream in one decoder pass. If they open windows, the streams start afresh."""
        policy = self.policy
        after = [(0, 0) if opens else self.marks[stream] for stream in streams]
        layout = lay_out(scripts, policy.dialogue.spans, policy.device, after=after)
        visual = {name: torch.stack(list(seen)) for name, seen in ((HISTORY, history), (FRAME, frames)) if seen}
        embeds = policy.embed(layout, visual, len(streams) * opens, pasts)
        starts = torch.tensor([streams, [cached for cached, _ in after]]).to(policy.device, non_blocking=True)

        keys = max(cached for cached, _ in after) + embeds.shape[1]
        if self._graphs:  # a few lengths, so a few graphs
            keys += -keys % attention.CACHE_STEP
        if self.cache.reserve(keys) and self._graphs:
            self._graphs.clear()
        arguments = (embeds, layout.positions, layout.first, layout.last, layout.private, starts, keys)
        if self._graphs and not opens and len(streams) <= GRAPHED_ROWS:
            states = self._graphs(self._decode, *arguments)
        else:
            states = self._decode(*arguments)
        for stream, script, (cached, position) in zip(streams, scripts, after, strict=True):
            self.marks[stream] = (cached + len(script), position + script.advance)
        return Outputs(states, layout)

    def _decode(
        self, embeds: Tensor, positions: Tensor, first: Tensor, last: Tensor, private: Tensor, starts: Tensor, keys: int
    ) -> Tensor:
        """Padding is written past a stream's end, where the mask hides it until the next pass overwrites it."""
        backbone = self.policy.backbone
        streams = starts[0, :, None].clone()
        places = starts[1, :, None] + torch.arange(embeds.shape[1], device=embeds.device)
        self.cache.private[streams, places] = private
        mask = attention.dense_mask(backbone.decoder, first, last, private, self.cache.private[starts[0], :keys])
        with self.cache.attached():
            return backbone.decode(embeds, positions, attention_mask=mask, streams=streams, places=places)
