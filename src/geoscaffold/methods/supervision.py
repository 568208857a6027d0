"""The training-only half of a method."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from torch import Tensor, nn

from geoscaffold.policy import Outputs
from geoscaffold.window import Batch


class Term(NamedTuple):
    """A loss, or with weight 0 a value that is only logged."""

    weight: float
    values: Tensor  # one for each turn; then, if it applies to questions, one for each exchange
    known: Tensor  # which of them count


class Supervision(nn.Module, ABC):
    """Computes losses from the named spans and notes of a pass. Export drops it whole.

    In validation it returns the same names for every batch, even one without turns, since ranks average them together.
    """

    reads_questions = False  # otherwise, training skips it for a batch without turns

    @abstractmethod
    def forward(self, outputs: Outputs, batch: Batch) -> dict[str, Term]: ...
