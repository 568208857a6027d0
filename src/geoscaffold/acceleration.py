"""The fast path: compiled blocks and CUDA graphs around the models' own code."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer


def blocks(model: nn.Module) -> list[Any]:
    """The repeated layers of every transformers model inside `model`."""
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def compile_blocks(model: nn.Module, **options: Any) -> None:
    """Compile one block of each kind for all lengths and batch sizes. PyTorch caches the result between runs."""
    # Sizes that merely happen to be equal at the first call must not be taken for one size.
    torch.fx.experimental._config.use_duck_shape = False
    # transformers wraps every block's `forward` in the same decorator, so all kinds of block share one allowance.
    torch._dynamo.config.recompile_limit = max(64, torch._dynamo.config.recompile_limit)
    for block in blocks(model):
        if "forward" not in vars(block):
            block.forward = torch.compile(block.forward, dynamic=True, **options)


class Graphs:
    """Replays a function of CUDA tensors as one launch, capturing it once for each set of shapes."""

    def __init__(self) -> None:
        self._captured: dict[Hashable, tuple[torch.cuda.CUDAGraph, list[Tensor], Tensor]] = {}
        self._pool: Any = None

    def __call__(self, function: Callable[..., Tensor], *arguments: Tensor | int) -> Tensor:
        """`function` must touch only its arguments and tensors that stay in place, and be safe to run twice."""
        key = (function, *(value.shape if isinstance(value, Tensor) else value for value in arguments))
        tensors = [value for value in arguments if isinstance(value, Tensor)]
        with torch.cuda.device(tensors[0].device):
            if key not in self._captured:
                self._captured[key] = self._capture(function, arguments)
            graph, inputs, output = self._captured[key]
            for static, value in zip(inputs, tensors, strict=True):
                static.copy_(value)
            graph.replay()
            return output.clone()  # graphs share their memory, so the next replay may overwrite it

    def clear(self) -> None:
        self._captured.clear()
        self._pool = None

    def _capture(
        self, function: Callable[..., Tensor], arguments: tuple[Tensor | int, ...]
    ) -> tuple[torch.cuda.CUDAGraph, list[Tensor], Tensor]:
        static = [value.clone() if isinstance(value, Tensor) else value for value in arguments]
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):  # compiling and choosing kernels cannot happen during a capture
            function(*static)
        torch.cuda.current_stream().wait_stream(side)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._pool, stream=side, capture_error_mode="thread_local"):
            output = function(*static)
        self._pool = graph.pool()
        return graph, [value for value in static if isinstance(value, Tensor)], output
