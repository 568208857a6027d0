"""AdamW for bf16 weights, whose 8 bits of precision would round most updates away."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from geoscaffold.acceleration import compiled

DROPPED = 2**16  # the values that the bits of a float32 beyond a bfloat16 can take
DITHER = 40503  # DROPPED over the golden ratio, so that its multiples spread evenly


class CompensatedAdamW(torch.optim.Optimizer):
    """Keeps what each bf16 weight could not take up, and adds it to the next update (Kahan's sum).

    The remainder and the moments are bf16 too. They are rounded at a threshold that moves with the step, which keeps
    slow changes as stochastic rounding does, but is the same on every rank and after a restart.
    """

    def __init__(self, groups: list[dict[str, Any]], betas: tuple[float, float]) -> None:
        super().__init__(groups, {"betas": betas, "eps": 1e-8})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            scalars: dict[int, Tensor] = {}
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                names = ["exp_avg", "exp_avg_sq", *["remainder"] * (weight.dtype == torch.bfloat16)]
                state = self.state[weight]
                if not state:
                    state.update({name: torch.zeros_like(weight) for name in names}, step=0)
                step = state["step"] = state["step"] + 1
                if step not in scalars:
                    scalars[step] = _scalars(group, step).to(weight.device)
                # Flat and cut loose from their bases, all weights share one compiled kernel.
                flat = [tensor.view(-1).data for tensor in (weight, weight.grad, *(state[name] for name in names))]
                (_kernel() if weight.is_cuda else _update)(scalars[step], *flat)
        return loss


def _scalars(group: dict[str, Any], step: int) -> Tensor:
    (first, second), rate = group["betas"], group["lr"]
    corrected = rate / (1 - first**step), (1 - second**step) ** -0.5
    decay = rate * group["weight_decay"]
    return torch.tensor([1 - first, 1 - second, *corrected, group["eps"], decay, step * DITHER % DROPPED])


def _update(
    scalars: Tensor, weight: Tensor, gradient: Tensor, mean: Tensor, square: Tensor, remainder: Tensor | None = None
) -> None:
    first, second, rate, correction, epsilon, decay, dither = scalars.unbind()
    old, gradient = weight.float(), gradient.float()
    new_mean, new_square = mean.float().lerp(gradient, first), square.float().lerp(gradient.square(), second)
    change = -rate * new_mean / (new_square.sqrt() * correction + epsilon) - decay * old
    new = old + change
    if remainder is not None:
        change = change + remainder.float()
        new = _round(old + change, DROPPED // 2)
        remainder.copy_(_round(change - (new - old), dither.int()))
        new_mean, new_square = _round(new_mean, dither.int()), _round(new_square, dither.int())
    weight.copy_(new)
    mean.copy_(new_mean)
    square.copy_(new_square)


def _round(values: Tensor, offset: Tensor | int) -> Tensor:
    """To a float32 that bf16 holds exactly. By its bits, since the compiler drops a cast to bf16 and back."""
    return ((values.view(torch.int32) + offset) & -DROPPED).view(torch.float32)


@cache
def _kernel() -> Callable[..., None]:
    return compiled(_update)
