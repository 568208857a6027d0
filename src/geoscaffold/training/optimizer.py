"""AdamW with a warm-up and a cosine."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from geoscaffold.errors import InputError
from geoscaffold.training.adamw import CompensatedAdamW


@dataclass
class OptimizerSettings:
    """AdamW and its schedule.

    Args:
        rate: Peak learning rate.
        vision_rate: Peak rate of the vision tower; 0 freezes it, and null gives it `rate`.
        method_rate: Peak rate of what the methods add, such as queries and heads; null gives them `rate`.
        betas: AdamW's two decay rates.
        weight_decay: Applied to matrices only.
        warmup: A share of all steps if below 1, else a number of steps.
        final_share: The share of the peak rate at which the cosine ends.
        clip_norm: Largest gradient norm; null for no clipping.
    """

    rate: float = 2e-5
    vision_rate: float | None = None
    method_rate: float | None = None
    betas: tuple[float, float] = (0.9, 0.999)
    weight_decay: float = 0.0
    warmup: float = 0.03
    final_share: float = 0.0
    clip_norm: float | None = 1.0

    def build(self, rated: Iterable[tuple[nn.Parameter, float | None]], steps: float) -> Any:
        """Lightning's optimiser configuration, for parameters and their own peak rates."""
        if not math.isfinite(steps) or steps < 0:
            raise InputError("Set trainer.max_epochs or trainer.max_steps: the schedule needs to know its end.")
        groups: dict[tuple[float, float], list[nn.Parameter]] = {}
        for parameter, rate in rated:
            if parameter.requires_grad:
                key = (self.rate if rate is None else rate, self.weight_decay * (parameter.ndim > 1))
                groups.setdefault(key, []).append(parameter)
        described = [{"params": group, "lr": rate, "weight_decay": decay} for (rate, decay), group in groups.items()]
        optimizer: torch.optim.Optimizer
        if any(parameter.dtype == torch.bfloat16 for group in groups.values() for parameter in group):
            optimizer = CompensatedAdamW(described, self.betas)
        else:
            optimizer = torch.optim.AdamW(described, betas=self.betas, fused=True)
        warmup = self.warmup if self.warmup >= 1 else math.ceil(self.warmup * steps)

        def share(step: int) -> float:
            if step < warmup:
                return (step + 1) / warmup
            done = min(1, (step - warmup) / max(1, steps - warmup))
            return self.final_share + (1 - self.final_share) * (1 + math.cos(math.pi * done)) / 2

        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, share)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}
