"""What a policy's passes take, read from the shapes of its layers. It needs no weights, so the meta device will do.

Training's plan (`training/footprint.py`) and the number of streams at inference are both built on it.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import psutil
import torch
from torch import nn

from geoscaffold.acceleration import blocks
from geoscaffold.attention import CACHE_STEP
from geoscaffold.dialogue import HISTORY
from geoscaffold.policy import Policy
from geoscaffold.rig import Action

GIB = 2**30
INSTRUCTION_TOKENS = 256  # more than nearly all of RxR's instructions in English have
SLACK = 1.15  # what an allocator holds for each byte that comes and goes


@dataclass(frozen=True)
class Projection:
    """A linear layer, plain, adapted or quantised."""

    inputs: int
    outputs: int
    trained: bool
    adapted: bool
    dropout: bool

    @property
    def weights(self) -> int:
        return self.inputs * self.outputs

    @property
    def learns(self) -> bool:
        return self.trained or self.adapted


def projections(module: Any) -> Iterator[tuple[nn.Module, Projection]]:
    if not hasattr(module, "in_features"):
        for child in module.children():
            yield from projections(child)
        return
    adapted = hasattr(module, "base_layer")
    trained = not adapted and any(weight.requires_grad for weight in module.parameters())
    dropout = any(isinstance(inner, nn.Dropout) and inner.p for inner in module.modules())
    yield module, Projection(module.in_features, module.out_features, trained, adapted, dropout)


@dataclass(frozen=True)
class Block:
    """Attention and then an MLP, each of which reads a norm of the residual stream and writes back to it."""

    attention: tuple[Projection, ...]  # the last of each writes
    mlp: tuple[Projection, ...]
    root_mean_square: bool  # its norms; PyTorch has a fused kernel only for the other kind
    normed_heads: bool  # it has norms for queries and keys too

    @classmethod
    def of(cls, block: nn.Module) -> "Block":
        layers = tuple(layer for _, layer in projections(block))
        gated = len(layers) > 4 and layers[-3].outputs == layers[-1].inputs
        norms = [module for module in block.modules() if "Norm" in type(module).__name__]
        fused = all(isinstance(norm, nn.LayerNorm) for norm in norms)
        return cls(layers[: -2 - gated], layers[-2 - gated :], not fused, len(norms) > 2)

    @property
    def layers(self) -> tuple[Projection, ...]:
        return self.attention + self.mlp

    @property
    def weights(self) -> int:
        return sum(layer.weights for layer in self.layers)

    @property
    def width(self) -> int:
        return self.mlp[-1].outputs

    @property
    def inner(self) -> int:
        return self.mlp[-1].inputs

    @property
    def attended(self) -> int:
        """Values that attention returns for a token."""
        return sum(layer.inputs for layer in self.attention[-1:])

    def working(self, size: int) -> int:
        """Most bytes that a token holds at once in a pass without gradients, at `size` bytes a value."""
        return size * (self.inner * len(self.mlp) + 4 * self.width)


class Frame(NamedTuple):
    rows: Counter[nn.Module]  # the tokens that it takes through each block and linear layer that encodes it
    levels: int  # of its features


@torch.no_grad()
def trace_frame(policy: Policy) -> Frame:
    rows: Counter[nn.Module] = Counter()

    def note(module: nn.Module, arguments: tuple[Any, ...]) -> None:
        rows[module] += arguments[0].shape[:-1].numel()

    hooks = [layer.register_forward_pre_hook(note) for layer, _ in projections(policy)]
    try:
        rig = policy.settings.rig
        features = policy.encode(torch.zeros(1, rig.height, rig.width, 3, dtype=torch.uint8, device=policy.device))
    finally:
        for hook in hooks:
            hook.remove()
    for block in blocks(policy):
        rows[block] = max((rows[layer] for layer, _ in projections(block)), default=0)
    return Frame(+rows, features.shape[2])


def working_bytes(model: nn.Module) -> int:
    """A module whose layers do not show what its pass takes says so in an attribute of this name."""
    return max(getattr(module, "working_bytes", 0) for module in model.modules())


def window_tokens(policy: Policy, steps: int | None = None) -> int:
    """Of a window with a full history, less its instruction."""
    settings = policy.settings.dialogue
    return len(policy.dialogue.window("go", settings.history, [Action.FORWARD] * (steps or settings.window_steps)))


@dataclass(frozen=True)
class StreamCost:
    """Bytes of inference beside the weights."""

    kept: int  # by each stream: its keys and values, and the features of its history
    opening: int  # more for each, when all open a window at once
    alone: int  # for the longest prompt, which has a pass to itself

    @classmethod
    def of(cls, policy: Policy, prompt_tokens: int = INSTRUCTION_TOKENS, frame: Frame | None = None) -> "StreamCost":
        decoder, settings = policy.backbone.decoder, policy.settings.dialogue
        config, size, width = decoder.config, decoder.dtype.itemsize, policy.backbone.width
        rows, levels = frame or trace_frame(policy)
        cached = window_tokens(policy) + prompt_tokens + CACHE_STEP
        layer = 2 * config.num_key_value_heads * decoder.layers[0].self_attn.head_dim * size
        grid = policy.dialogue.grids[HISTORY]
        remembered = settings.history_buffer * bool(settings.history) * grid[0] * grid[1] * levels * width * size

        def opening(tokens: int) -> int:
            mask = tokens**2 * config.num_attention_heads // config.num_key_value_heads
            states = tokens * (Block.of(decoder.layers[0]).working(size) + layer + 2 * levels * width * size)
            return mask * size + max(mask, states)

        tower = max((rows[block] * Block.of(block).working(size) for block in blocks(policy)), default=0)
        first = window_tokens(policy, steps=1)
        shared = max(tower, opening(first + min(prompt_tokens, INSTRUCTION_TOKENS)))
        alone = max(opening(first + prompt_tokens), working_bytes(policy))
        return cls(cached * layer * len(decoder.layers) + remembered, shared, alone)

    def total(self, streams: int) -> int:
        return streams * self.kept + max(streams * self.opening, self.alone)


def streams_that_fit(policy: Policy, most: int, prompt_tokens: int = INSTRUCTION_TOKENS, processes: int = 1) -> int:
    """How many streams, from 1 to `most`, fit beside a loaded policy on a device that so many `processes` share."""
    weights = sum(tensor.nbytes for tensor in (*policy.parameters(), *policy.buffers()))
    free, whole = free_memory(policy.device)
    room = min(free, whole / processes - weights) - GIB  # for CUDA graphs and workspaces
    cost = StreamCost.of(policy, prompt_tokens)
    return max((count for count in range(1, most + 1) if SLACK * cost.total(count) <= room), default=1)


def free_memory(device: torch.device) -> tuple[int, int]:
    """Free and total bytes. Any device but a CUDA GPU is taken to use the host's memory."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)
    host = psutil.virtual_memory()
    return host.available, host.total
