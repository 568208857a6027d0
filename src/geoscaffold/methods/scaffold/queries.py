"""The deployed half: the query tokens of Equation 2 under the mask of Equation 3."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from geoscaffold.backbones.base import Backbone
from geoscaffold.dialogue import Segment
from geoscaffold.methods.base import Method, Past

QUERIES = "queries"


@dataclass
class QuerySettings:
    """The query tokens.

    Args:
        depth: Query tokens for depth; 0 leaves that target out.
        connectivity: Query tokens for the connectivity mask.
        traversability: Query tokens for the traversability mask.
        mask: Whether the queries of a turn see each other both ways, or only in order.
        reverse: Put the queries in the opposite order.
        source: The states that the heads read. There are query tokens only for `queries`.
    """

    depth: int = 4
    connectivity: int = 2
    traversability: int = 2
    mask: Literal["hybrid", "causal"] = "hybrid"
    reverse: bool = False
    source: Literal["queries", "image", "action"] = "queries"

    @property
    def groups(self) -> dict[str, int]:
        counts = {"depth": self.depth, "connectivity": self.connectivity, "traversability": self.traversability}
        return {name: count for name, count in counts.items() if count}


class Queries(Method):
    """The embeddings are a parameter of their own, so they train whether or not the backbone's table does."""

    settings_class = QuerySettings

    def __init__(self, settings: QuerySettings, backbone: Backbone) -> None:
        super().__init__(settings, backbone)
        count = sum(settings.groups.values()) if settings.source == "queries" else 0
        tokens = [f"<geo_{number}>" for number in range(1, count + 1)]
        trained = set(tokens) <= backbone.tokenizer.get_added_vocab().keys()  # training goes on from an export
        self.ids = backbone.add_tokens(tokens)
        table = backbone.model.get_input_embeddings().weight.detach()
        sample = table[:: max(1, len(table) // 4096)].float()
        fresh = sample.mean(0) + sample.std(0) * torch.randn(count, backbone.width, device=table.device)
        self.embedding = nn.Parameter(table[self.ids].float() if trained else fresh, requires_grad=count > 0)
        if count:
            order = self.ids[::-1] if settings.reverse else self.ids
            self.turn = [Segment(QUERIES, tuple(order), mutual=settings.mask == "hybrid")]

    def embeddings(self, openings: int, pasts: Sequence[Past]) -> dict[str, Tensor]:
        ordered = self.embedding.flip(0) if self.settings.reverse else self.embedding
        return {QUERIES: ordered.repeat(len(pasts), 1)} if self.turn else {}

    def fold_into(self, backbone: Backbone) -> None:
        table = backbone.model.get_input_embeddings().weight.data
        table[self.ids] = self.embedding.data.to(table.dtype)
