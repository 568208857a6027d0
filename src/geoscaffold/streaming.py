"""Incremental decoding: a policy fed a few tokens at a time, for several streams that share one cache."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from geoscaffold import attention
from geoscaffold.acceleration import Graphs
from geoscaffold.dialogue import Script, join
from geoscaffold.layout import lay_out
from geoscaffold.methods.base import Past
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
        if self._graphs and self.policy.capturable and len(frames) <= GRAPHED_ROWS:
            return self._graphs(self.policy.encode, frames)
        return self.policy.encode(frames)

    def extend(
        self,
        streams: Sequence[int],
        scripts: Sequence[Script],
        visual: Mapping[str, Tensor],
        pasts: Sequence[Past],
        opens: bool,
    ) -> Outputs:
        """Append one script to each stream in one decoder pass. If they open windows, the streams start afresh."""
        policy = self.policy
        after = [(0, 0) if opens else self.marks[stream] for stream in streams]
        layout = lay_out(scripts, policy.dialogue.spans, policy.device, after=after)
        embeds = policy.embed(layout, visual, policy.embeddings(len(streams) * opens, pasts))
        starts = torch.tensor([streams, [cached for cached, _ in after]]).to(policy.device, non_blocking=True)

        keys = max(cached for cached, _ in after) + embeds.shape[1]
        if self._graphs:  # a few lengths, so a few graphs
            keys += -keys % attention.CACHE_STEP
        self.reserve(keys)
        arguments = (embeds, layout.positions, layout.first, layout.last, layout.private, starts, keys)
        if self._graphs and not opens and len(streams) <= GRAPHED_ROWS:
            states = self._graphs(self._decode, *arguments)
        else:
            states = self._decode(*arguments)
        for stream, script, (cached, position) in zip(streams, scripts, after, strict=True):
            self.marks[stream] = (cached + len(script), position + script.advance)
        return Outputs(states, layout)

    def reserve(self, keys: int) -> None:
        if self.cache.reserve(keys) and self._graphs:
            self._graphs.clear()

    def branch(self, stream: int) -> "Branches":
        return Branches(self, stream)

    def _decode(
        self,
        embeds: Tensor,
        positions: Tensor,
        first: Tensor,
        last: Tensor,
        private: Tensor,
        starts: Tensor,
        keys: int,
        hidden: Tensor | None = None,  # (tokens, keys) what else each token must not see
    ) -> Tensor:
        """Padding is written past a stream's end, where the mask hides it until the next pass overwrites it."""
        backbone = self.policy.backbone
        streams = starts[0, :, None].clone()
        places = starts[1, :, None] + torch.arange(embeds.shape[1], device=embeds.device)
        self.cache.private[streams, places] = private
        mask = attention.dense_mask(backbone.decoder, first, last, private, self.cache.private[starts[0], :keys])
        if hidden is not None:
            mask.masked_fill_(hidden.repeat(mask.shape[2] // len(hidden), 1), -torch.inf)
        with self.cache.attached():
            return backbone.decode(embeds, positions, attention_mask=mask, streams=streams, places=places)


class Branches:
    """Continuations of one stream that see it and not each other. They share its cache, so it is never copied.

    They are written past the stream's end, and last until it is extended or branched again.
    """

    TRUNK = -1

    def __init__(self, streams: Streams, stream: int) -> None:
        self.streams, self.stream = streams, stream
        cached, self._start = streams.marks[stream]
        self._owners = np.full(cached, self.TRUNK)  # the branch of each cached token
        self._positions: dict[int, int] = {}

    def extend(self, scripts: Mapping[int, Script]) -> Outputs:
        """Append text to each numbered branch, all in one row."""
        policy, cached = self.streams.policy, len(self._owners)
        positions = []
        for branch, script in scripts.items():
            start = self._positions.get(branch, self._start)
            positions.append(start + script.positions)
            self._positions[branch] = start + script.advance
        row = replace(join(list(scripts.values())), positions=np.concatenate(positions, axis=1))
        layout = lay_out([row], policy.dialogue.spans, policy.device, after=[(cached, 0)])
        self._owners = np.append(self._owners, np.repeat(list(scripts), [len(script) for script in scripts.values()]))
        owners, starts = (
            torch.from_numpy(self._owners).to(policy.device),
            layout.ids.new_tensor([[self.stream], [cached]]),
        )
        hidden = (owners != self.TRUNK) & (owners != owners[cached:, None])
        self.streams.reserve(len(owners))
        arguments = (layout.positions, layout.first, layout.last, layout.private, starts, len(owners), hidden)
        return Outputs(self.streams._decode(policy.embed(layout, {}, {}), *arguments), layout)
