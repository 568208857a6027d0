"""The fast path: compiled blocks and CUDA graphs around the models' own code."""

import gc
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from geoscaffold.errors import InputError


def blocks(model: nn.Module) -> list[Any]:
    """The repeated layers of every transformers model inside `model`."""
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, compiled for all sizes at once. PyTorch caches the result between runs."""
    # That fusion is chosen by size, so a longer batch would be compiled again.
    inner = torch.compile(function, dynamic=True, options={"triton.mix_order_reduction": False})

    def call(*arguments: Any, **options: Any) -> Any:
        with _compiler_settings():
            return inner(*arguments, **options)

    return call


@contextmanager
def _compiler_settings() -> Iterator[None]:
    """Set around each call, since any call may compile, and from torch 2.12 on a setting holds only in its thread."""
    dynamo, shapes = torch._dynamo.config, torch.fx.experimental._config
    ours = [
        # Sizes that merely happen to be equal at the first call must not be taken for one size.
        (shapes, "use_duck_shape", False),
        # transformers wraps every block's `forward` in the same decorator, so all kinds of block share one allowance.
        (dynamo, "recompile_limit", max(64, dynamo.recompile_limit)),
        (dynamo, "force_nn_module_property_static_shapes", False),  # a block finds its growing cache on itself
        (dynamo, "specialize_float", True),  # else each epsilon and scale becomes an input on the host
        # Else a sharded block's head sizes are taken to vary too, and FlexAttention cannot be generated for it.
        (dynamo, "skip_fsdp_guards", False),
        (dynamo, "optimize_ddp", False),  # it would cut graphs at DDP's buckets, and blocks are small enough already
    ]
    theirs = [(config, name, getattr(config, name)) for config, name, _ in ours]
    try:  # not `config.patch`, which leaves a context variable behind each time
        for setting in ours:
            setattr(*setting)
        yield
    finally:
        for setting in theirs:
            setattr(*setting)


def compile_blocks(model: nn.Module) -> None:
    """Blocks of one kind share their compiled code, so the time does not grow with depth."""
    for block in blocks(model):
        if "forward" not in vars(block):
            block.forward = compiled(block.forward)


def recompute_blocks(model: nn.Module, share: float) -> None:
    """Have that share of the blocks, evenly spread, recompute their activations instead of keeping them.

    Call it after `compile_blocks`. transformers' own switch acts inside `forward`, where it can break the graph.
    """
    for index, block in enumerate(blocks(model)):
        if recomputes(index, share):
            block.forward = partial(_recomputed, block.forward)


def recomputes(index: int, share: float) -> bool:
    return int((index + 1) * share) > int(index * share)


def _recomputed(forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*arguments, **options)
    threads = torch.get_num_threads()

    def run(*arguments: Any) -> Any:
        # CUDA's backward pass has a thread of its own, with the count that the loader's pinning thread last set.
        # Compiled code is kept for each count, and a second compilation may save other tensors than the first.
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        return forward(*arguments, **options)

    return checkpoint(run, *arguments, use_reentrant=False)


def require_agreement(what: str, plain: Tensor, fast: Tensor, tolerance: float, setting: str) -> float:
    """By what share of their size the two paths' values differ. Past the `tolerance`, name the `setting` to turn to."""
    difference = float((fast - plain).norm() / plain.norm().clamp(min=1e-20))
    if plain.isfinite().all() and not difference <= tolerance:
        raise InputError(
            f"On this device, the fast path's {what} differ from the plain path's by {difference:.0%}, "
            f"so it cannot be trusted here. Turn it off with {setting}."
        )
    return difference


class Graphs:
    """Replays a function of CUDA tensors as one launch, capturing it once for each set of shapes."""

    def __init__(self) -> None:
        self._captured: dict[Hashable, tuple[Callable[[], None], list[Tensor], Tensor]] = {}
        self._pool: Any = None
        self._stream: Any = None  # graphs share memory, and cuBLAS its workspace, only within one stream

    def __call__(self, function: Callable[..., Tensor], *arguments: Tensor | int) -> Tensor:
        """`function` must touch only its arguments and tensors that stay in place, and be safe to run twice."""
        key = (function, *((value.shape, value.dtype) if isinstance(value, Tensor) else value for value in arguments))
        if key not in self._captured:
            static = [value.clone() if isinstance(value, Tensor) else value for value in arguments]
            inputs = [value for value in static if isinstance(value, Tensor)]
            replay, output = self._capture(lambda: function(*static), inputs[0].device)
            self._captured[key] = replay, inputs, output
        replay, inputs, output = self._captured[key]
        for place, value in zip(inputs, (value for value in arguments if isinstance(value, Tensor)), strict=True):
            place.copy_(value)
        replay()
        return output.clone()  # graphs share their memory, so the next replay may overwrite it

    def clear(self) -> None:
        self._captured.clear()
        self._pool = None

    def _capture(self, run: Callable[[], Tensor], device: torch.device) -> tuple[Callable[[], None], Tensor]:
        with torch.cuda.device(device):
            self._stream = self._stream or torch.cuda.Stream()
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):  # compiling and choosing kernels cannot happen during a capture
                run()
            torch.cuda.current_stream().wait_stream(self._stream)
            graph, collecting = torch.cuda.CUDAGraph(), gc.isenabled()
            gc.disable()  # freeing an earlier navigator's graphs would spoil the capture
            try:
                with torch.cuda.graph(graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local"):
                    output = run()
            finally:
                if collecting:
                    gc.enable()
        self._pool = graph.pool()
        return graph.replay, output
