"""The navigation metrics as torchmetrics, for training code."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torchmetrics import Metric

from geoscaffold.evaluation.measures import METRICS, tabulate


class NavigationMetrics(Metric):
    """Means of SR, SPL, NE, OS, nDTW, SDTW and path length, each over the episodes of all ranks where it is known."""

    full_state_update = False
    totals: torch.Tensor
    counts: torch.Tensor

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        for name in ("totals", "counts"):
            self.add_state(name, torch.zeros(len(METRICS), dtype=torch.float64), dist_reduce_fx="sum")

    def update(self, measures: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Add the measures of one episode, or of several."""
        values, known = tabulate([measures] if isinstance(measures, Mapping) else measures)
        self.totals += torch.from_numpy(values.sum(0)).to(self.totals)
        self.counts += torch.from_numpy(known.sum(0)).to(self.counts)

    def compute(self) -> dict[str, torch.Tensor]:
        """A metric that no episode has is left out."""
        columns = zip(METRICS, self.totals, self.counts, strict=True)
        return {name: total / count for name, total, count in columns if count > 0}
