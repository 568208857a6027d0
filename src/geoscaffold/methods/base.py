"""The deployed half of a method."""

from collections.abc import Sequence
from typing import Any, ClassVar

from torch import Tensor, nn

from geoscaffold.backbones.base import Backbone
from geoscaffold.dialogue import Segment

# Name to deployed half, in the order in which their segments stand in a turn.
METHODS = {"scaffold": "geoscaffold.methods.scaffold.queries:Queries"}


class Method(nn.Module):
    """Built as `Method(settings, backbone)`. Export keeps its settings and weights."""

    settings_class: ClassVar[type]

    def __init__(self, settings: Any, backbone: Backbone) -> None:
        super().__init__()
        self.settings = settings
        self.opening: list[Segment] = []  # follow the prompt in each window
        self.turn: list[Segment] = []  # follow the frame in each turn

    def embeddings(self, openings: int, pasts: Sequence[Sequence[int]]) -> dict[str, Tensor]:
        """`(tokens, width)` for each of its segments, in a pass with that many `openings`.

        `pasts` holds, for each turn in the pass, the actions taken before it.
        """
        return {}

    def fold_into(self, backbone: Backbone) -> None:
        """Before export, copy into the backbone whatever a user of stock transformers should find there."""
