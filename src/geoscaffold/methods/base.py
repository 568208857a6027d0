"""The deployed half of a method."""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn

from geoscaffold.backbones.base import Backbone
from geoscaffold.dialogue import Segment
from geoscaffold.scans import PointSettings, Scan

# Name to deployed half, in the order in which their segments stand in a turn.
METHODS = {"veme": "geoscaffold.methods.veme.memory:Memory", "scaffold": "geoscaffold.methods.scaffold.queries:Queries"}


class Past(NamedTuple):
    """What is known at a turn."""

    actions: Sequence[int]  # all that were taken before it
    scans: Sequence[Scan] = ()  # of the frames that its window has shown, its own last


class Method(nn.Module):
    """Built as `Method(settings, backbone)`. Export keeps its settings and weights."""

    settings_class: ClassVar[type]

    def __init__(self, settings: Any, backbone: Backbone) -> None:
        super().__init__()
        self.settings = settings
        self.opening: list[Segment] = []  # follow the prompt in each window
        self.turn: list[Segment] = []  # follow the frame in each turn
        self.replaces_tower = False  # whether `see` makes the frame features without the backbone
        self.capturable = True  # whether `frozen` can run inside a CUDA graph
        self.points: PointSettings | None = None  # set if it needs depth and pose even at inference

    def frozen(self, frames: Tensor) -> dict[str, Tensor]:
        """Features of uint8 `frames` that no training step changes, one row for each. Training caches them."""
        return {}

    def see(self, frames: Tensor, found: dict[str, Tensor]) -> dict[str, Tensor]:
        """New `FRAME` features, `(frames, tokens, levels, width)`, and any other values that its losses read.

        `found` has the `frozen` features, and the `FRAME` features so far. Each frame is treated alone, and without
        waiting for the device, because this runs inside a CUDA graph.
        """
        return {}

    def embeddings(self, openings: int, pasts: Sequence[Past]) -> dict[str, Tensor]:
        """`(tokens, width)` for each of its segments, and any other values that its losses read.

        The pass holds that many `openings`, and one turn for each of `pasts`.
        """
        return {}

    def fold_into(self, backbone: Backbone) -> None:
        """Before export, copy into the backbone whatever a user of stock transformers should find there."""
