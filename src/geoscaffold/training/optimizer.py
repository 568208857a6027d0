"""AdamW with a warm-up and a cosine."""

import math
from collections.abc import Container, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from geoscaffold.errors import InputError, require_within
from geoscaffold.training.adamw import CompensatedAdamW
from geoscaffold.training.muon import MuonAdamW

MUON_ALONE = "optimizer.muon needs a Stage II backbone that trains in float32, and not under FSDP."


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
        muon: Train the backbone's hidden matrices with Muon, at the same rates. It suits small models from scratch.
    """

    rate: float = 2e-5
    vision_rate: float | None = None
    method_rate: float | None = None
    betas: tuple[float, float] = (0.9, 0.999)
    weight_decay: float = 0.0
    warmup: float = 0.03
    final_share: float = 0.0
    clip_norm: float | None = 1.0
    muon: bool = False

    def __post_init__(self) -> None:
        rates = {"rate": self.rate, "vision_rate": self.vision_rate, "method_rate": self.method_rate}
        others = {"weight_decay": self.weight_decay, "warmup": self.warmup, "clip_norm": self.clip_norm}
        require_within("model.optimizer", 0, math.inf, **rates, **others)
        require_within("model.optimizer", 0, 1, final_share=self.final_share)
        if not all(0 <= beta < 1 for beta in self.betas):
            raise InputError(f"model.optimizer.betas must be from 0 to under 1, not {list(self.betas)}.")

    def build(
        self, rated: Iterable[tuple[nn.Parameter, float | None]], steps: float, hidden: Container[Tensor] = ()
    ) -> Any:
        """Lightning's optimiser configuration, for parameters and their own peak rates. Muon takes those `hidden`."""
        if not math.isfinite(steps) or steps < 0:
            raise InputError("Set trainer.max_epochs or trainer.max_steps: the schedule needs to know its end.")
        groups: dict[tuple[float, float, bool], list[nn.Parameter]] = {}
        for parameter, rate in rated:
            if parameter.requires_grad:
                decay = self.weight_decay * (parameter.ndim > 1)
                key = (self.rate if rate is None else rate, decay, self.muon and parameter in hidden)
                groups.setdefault(key, []).append(parameter)
        described = [
            {"params": group, "lr": rate, "weight_decay": decay, "muon": muon}
            for (rate, decay, muon), group in groups.items()
        ]
        optimizer: torch.optim.Optimizer
        trained = [parameter for group in groups.values() for parameter in group]
        half = any(parameter.dtype == torch.bfloat16 for parameter in trained)
        if self.muon:
            if half or any(isinstance(parameter, DTensor) for parameter in trained) or not any(k[2] for k in groups):
                raise InputError(MUON_ALONE)
            optimizer = MuonAdamW(described, betas=self.betas, fused=True)
        elif half:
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
