"""Muon for hidden matrices and AdamW for the rest, as the one optimiser that Lightning steps.

From scratch, a small model learns to match words with what it sees far sooner under Muon.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

MOMENTUM = 0.95
NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)  # Jordan et al. 2024, as in `torch.optim.Muon`


class MuonAdamW(torch.optim.AdamW):
    """Groups marked `muon` move along their orthogonalised momentum, scaled to the size of an AdamW step.

    `torch.optim.Muon` takes the same step, but one matrix at a time and in bf16, which many CPUs only emulate.
    """

    def step(self, closure: Any = None) -> Any:
        loss = closure() if closure else None
        for group in self.param_groups:
            if group["muon"]:
                self._step_matrices(group)
        super().step()
        return loss

    @torch.no_grad()
    def _step_matrices(self, group: dict[str, Any]) -> None:
        by_shape = defaultdict(list)
        for parameter in group["params"]:
            if parameter.grad is not None:
                by_shape[parameter.shape].append(parameter)
        for shape, parameters in by_shape.items():
            directions = orthogonalise(torch.stack([self._direction(parameter) for parameter in parameters]))
            for parameter, direction in zip(parameters, directions, strict=True):
                parameter.mul_(1 - group["lr"] * group["weight_decay"])
                parameter.sub_(direction, alpha=group["lr"] * 0.2 * max(shape) ** 0.5)

    def _direction(self, parameter: Any) -> Tensor:
        """Nesterov momentum. It takes the gradient away, so that AdamW leaves this parameter alone."""
        state, gradient, parameter.grad = self.state[parameter], parameter.grad, None
        if not state:
            state.update(step=torch.zeros(()), momentum=torch.zeros_like(parameter))  # AdamW's loader wants a step
        return gradient.lerp(state["momentum"].lerp_(gradient, 1 - MOMENTUM), MOMENTUM)


def orthogonalise(matrices: Tensor) -> Tensor:
    """Bring the singular values of each of `(count, rows, columns)` near 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    a, b, c = NEWTON_SCHULZ
    matrices = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(5):
        gram = matrices @ matrices.mT
        matrices = a * matrices + (b * gram + c * gram @ gram) @ matrices
    return matrices
