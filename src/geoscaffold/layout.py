"""Scripts side by side as the tensors of one decoder pass."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from geoscaffold.dialogue import Script

PADDING = -1  # the span of padding tokens
PACKED_STEP = 128  # a packed row is padded to whole FlexAttention blocks


@dataclass(frozen=True)
class Layout:
    ids: Tensor  # (rows, tokens)
    first: Tensor  # (rows, tokens), as `attention` explains
    last: Tensor
    private: Tensor
    positions: Tensor  # (axes, rows, tokens)
    spans: dict[str, Tensor]  # name to indices into the flattened rows, in the order of the scripts


def lay_out(
    scripts: Sequence[Script],
    span_names: Sequence[str],
    device: torch.device,
    packed: bool = False,
    after: Sequence[tuple[int, int]] | None = None,
) -> Layout:
    """One padded row for each script, or all of them `packed` into one row.

    `after` gives, for each script that continues a cached stream, the tokens cached and the next position.
    """
    lengths = [len(script) for script in scripts]
    rows, width = (1, -(-sum(lengths) // PACKED_STEP) * PACKED_STEP) if packed else (len(scripts), max(lengths))
    table = np.zeros((5 + len(scripts[0].positions), rows, width), dtype=np.int64)
    ids, spans, first, last, private, positions = *table[:5], table[5:]
    spans[:] = PADDING
    first[:] = last[:] = np.arange(width)  # padding sees one token, so that its softmax stays finite
    start = 0
    for index, script in enumerate(scripts):
        cached, position = after[index] if after else (0, 0)
        row, span = 0 if packed else index, slice(start, start + len(script))
        ids[row, span], spans[row, span], private[row, span] = script.ids, script.spans, script.private
        first[row, span] = start
        last[row, span] += cached + script.ahead
        positions[:, row, span] = position + script.positions
        start += len(script) * packed

    # One transfer for the table and one for the spans: on a GPU each costs more than filling them.
    flat = spans.ravel()
    counts = np.bincount(flat - PADDING, minlength=1 + len(span_names)).tolist()
    indices = torch.from_numpy(np.argsort(flat, kind="stable")).to(device, non_blocking=True).split(counts)
    moved = torch.from_numpy(table).to(device, non_blocking=True)
    return Layout(
        moved[0], moved[2], moved[3], moved[4].bool(), moved[5:], dict(zip(span_names, indices[1:], strict=True))
    )
