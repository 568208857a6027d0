"""Rows from every rank, with gradients that return to the rank that they came from."""

from typing import Any

import torch
from torch import Tensor, distributed
from torch.nn import functional as F


def gather(features: Tensor, ids: Tensor) -> tuple[Tensor, Tensor, int]:
    """Every rank's rows of both, in the order of the ranks, and where ours start. Their numbers may differ."""
    if not distributed.is_initialized() or distributed.get_world_size() == 1:
        return features, ids, 0
    rank, counts = distributed.get_rank(), ids.new_zeros(distributed.get_world_size())
    counts[rank] = len(ids)
    sizes = _Sum.apply(counts).tolist()
    margins = sum(sizes[:rank]), sum(sizes[rank + 1 :])
    features, ids = (_Sum.apply(F.pad(rows, (0, 0) * (rows.ndim - 1) + margins)) for rows in (features, ids))
    return features, ids, margins[0]


class _Sum(torch.autograd.Function):
    """A sum over ranks, whose gradient is one too."""

    @staticmethod
    def forward(context: Any, values: Tensor) -> Tensor:
        total = values.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total)
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return _Sum.forward(context, gradient)
