"""What training a model takes in memory, arithmetic and disk, for any way of laying the run out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import nn

from geoscaffold.acceleration import blocks, recomputes
from geoscaffold.memory import (
    INSTRUCTION_TOKENS,
    Block,
    StreamCost,
    projections,
    trace_frame,
    window_tokens,
    working_bytes,
)
from geoscaffold.policy import Policy
from geoscaffold.training.sharding import unshardable

QUESTION_TOKENS, ANSWER_TOKENS = 256, 256  # of all turns about one video
AUGMENTING = 4 * 8  # bytes for each byte of a frame: float32 copies that colour augmentation holds at once


class Layout(NamedTuple):
    """How a step is computed. None of this changes what is learned."""

    processes: int
    batch_size: int  # samples in one pass of one process
    passes: int  # in a step
    checkpointing: float
    sharded: bool


class Computation(NamedTuple):
    half: bool  # matrix products are in bf16
    compiled: bool
    packed: bool  # FlexAttention, which needs no dense mask


class BlockCost(NamedTuple):
    """Bytes and operations for one sample."""

    kept: int  # for the backward pass
    input: int  # all that is kept when the block recomputes
    backward: int  # more, while its backward pass runs
    forward_flops: int
    backward_flops: int
    casts: int  # bf16 copies of its float32 weights, which are kept as activations are
    weights: int


@dataclass(frozen=True)
class Footprint:
    weights: int
    trained: int
    weight_bytes: int
    gradient_bytes: int
    optimizer_bytes: int
    blocks: Sequence[BlockCost] = ()
    kept: int = 0  # bytes for each sample, outside the blocks
    preparing: int = 0  # bytes for each sample that are free again before its activations pile up
    working: int = 0  # bytes for each pass
    outside: tuple[int, int] = (0, 0)  # bytes of the weights outside the blocks, and of those that train
    tables: tuple[int, int] = (0, 0)  # more bytes for the vocabulary's two matrices: all through backward, at its end
    flops: int = 0  # for each sample, outside the blocks
    batch_bytes: int = 0  # for each sample, as the loader hands it over
    stream: StreamCost | None = None
    half: bool = False
    frames: int = 1  # of the data, that a sample uses up
    export_bytes: int = 0
    unshardable: str | None = None  # why FSDP cannot train it

    @classmethod
    def of_weights(cls, model: nn.Module, **more: object) -> "Footprint":
        """Moments are two for each weight, and bf16 weights have a remainder too."""
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        return cls(
            sum(weight.numel() for weight in model.parameters()),
            sum(weight.numel() for weight in trained),
            sum(weight.nbytes for weight in model.parameters()),
            sum(weight.nbytes for weight in trained),
            sum(weight.nbytes * (2 + (weight.itemsize == 2)) for weight in trained),
            **more,  # type: ignore[arg-type]
        )

    @property
    def checkpoint_bytes(self) -> int:
        return self.weight_bytes + self.optimizer_bytes

    def untrained(self) -> "Footprint":
        """Of a run of no steps, which only loads and exports the model."""
        return Footprint(self.weights, 0, self.weight_bytes, 0, 0, export_bytes=self.export_bytes)

    def resident(self, layout: Layout) -> int:
        """Weights, gradients and the optimiser's state, on each device."""
        return (self.checkpoint_bytes + self.gradient_bytes) // (layout.processes if layout.sharded else 1)

    def passing(self, layout: Layout, streams: int = 0) -> int:
        """The most bytes that come and go beside those, with that many `streams` of closed-loop validation."""
        size, sharded = layout.batch_size, layout.sharded
        held = peak = 0
        for index, block in enumerate(self.blocks):
            kept = size * block.kept + block.casts * (not sharded)
            peak = max(peak, held + kept + size * block.backward + 4 * block.weights * bool(block.kept))
            held += size * block.input if recomputes(index, layout.checkpointing) else kept
        moments = [
            peak + size * self.kept + self.working + self.tables[0],
            size * self.preparing + self.working,
            self.tables[1],
        ]
        walking = self.stream.total(streams) if self.stream and streams else 0
        if not sharded:  # DDP builds its buckets again after the first step, while the old ones hold the gradients
            return max(*moments, walking, self.gradient_bytes * (layout.processes > 1))
        gathered = [block.weights * (2 if self.half else 4) for block in self.blocks]
        whole, trained = self.outside
        moments = [moments[0] + 3 * max(gathered, default=0), moments[1] + whole, max(moments[2], 2 * trained)]
        return whole + max(*moments, walking and walking + sum(gathered))

    def sample_flops(self, checkpointing: float) -> int:
        return self.flops + sum(
            block.backward_flops + block.forward_flops * (1 + (block.kept > 0 and recomputes(index, checkpointing)))
            for index, block in enumerate(self.blocks)
        )


def policy_footprint(learner: nn.Module, policy: Policy, how: Computation, questions: bool, augment: bool) -> Footprint:
    """With every sample of a pass as large as a sample gets."""
    backbone, dialogue, rig = policy.backbone, policy.settings.dialogue, policy.settings.rig
    frames, tokens = dialogue.history + dialogue.window, window_tokens(policy) + INSTRUCTION_TOKENS
    answers = dialogue.window_steps
    if questions:
        frames, answers = max(frames, dialogue.question_frames), max(answers, ANSWER_TOKENS)
        tokens = max(tokens, len(policy.dialogue.video(dialogue.question_frames)) + QUESTION_TOKENS + ANSWER_TOKENS)
    size, residual = 2 if how.half else 4, backbone.decoder.dtype.itemsize
    rows, levels = frame = trace_frame(policy)
    # Under autocast, it is adding a table of positions that puts a tower's residual stream back into float32.
    seeing = residual if any(isinstance(part, nn.Embedding) for part in backbone.vision_tower.modules()) else size
    decoding = set(blocks(backbone.decoder))
    costs = {
        block: _block_cost(block, how, residual, tokens, tokens // 2, True)
        if block in decoding
        else _block_cost(block, how, seeing, frames * rows[block], rows[block], _trains(block))
        for block in blocks(policy)
    }
    own = set(blocks(backbone.model))
    inside = {module for block in costs for module in block.modules()}
    around = [(frames * rows[module], layer) for module, layer in projections(policy) if module not in inside]
    table, head = backbone.model.get_input_embeddings().weight, backbone.model.get_output_embeddings().weight
    config = backbone.decoder.config
    mask = 0 if how.packed else tokens**2 * size * config.num_attention_heads // config.num_key_value_heads
    pixels = frames * rig.width * rig.height * 3
    blocked = {weight for block in own for weight in block.parameters()}
    outside = [weight for weight in learner.parameters() if weight not in blocked]
    cast = size * head.numel() * (head.itemsize > size)
    return Footprint.of_weights(
        learner,
        blocks=[cost for block, cost in costs.items() if block in own],
        kept=pixels * (1 + augment)
        + mask
        + tokens * backbone.width * (levels * (residual + size) + 2 * residual)
        + sum(count * size * (layer.inputs + layer.outputs) for count, layer in around if layer.trained)
        + sum(cost.kept for block, cost in costs.items() if block not in own),
        preparing=max(
            pixels * (AUGMENTING if augment else 5),
            *(frames * rows[block] * Block.of(block).working(size) for block in costs),
            answers * len(head) * 14,
        ),
        working=working_bytes(learner),
        outside=(sum(w.nbytes for w in outside), sum(w.nbytes for w in outside if w.requires_grad)),
        tables=(
            max(cast, head.nbytes * (head is table and table.requires_grad)),
            table.nbytes * table.requires_grad * (1 + (head is table)),
        ),
        flops=sum(2 * count * layer.weights * (1 + 2 * layer.trained) for count, layer in around)
        + sum(cost.forward_flops + cost.backward_flops for block, cost in costs.items() if block not in own),
        batch_bytes=pixels,
        stream=StreamCost.of(policy, frame=frame),
        half=how.half,
        frames=dialogue.window_steps,
        export_bytes=size * sum(weight.numel() for weight in policy.parameters()),
        unshardable=unshardable(learner),
    )


def _trains(module: nn.Module) -> bool:
    return any(weight.requires_grad for weight in module.parameters())


def _block_cost(
    module: nn.Module, how: Computation, residual: int, tokens: int, keys: int, backward: bool
) -> BlockCost:
    """For that many `tokens`, each of which attends to so many `keys`."""
    block, size = Block.of(module), 2 if how.half else 4
    weights, attending = sum(weight.numel() for weight in module.parameters()), 4 * keys * block.attended
    forward = tokens * (2 * block.weights + attending)
    if not backward:
        return BlockCost(0, 0, 0, forward, 0, 0, weights)
    trained = sum(layer.weights for layer in block.layers if layer.trained)
    return BlockCost(
        kept=tokens * _kept(block, how, size, residual),
        input=tokens * block.width * residual,
        backward=tokens * size * 2 * block.inner,
        forward_flops=forward,
        backward_flops=forward + tokens * (2 * trained + attending * 3 // 2),
        casts=size * sum(weight.numel() for weight in module.parameters() if weight.itemsize > size),
        weights=weights,
    )


def _kept(block: Block, how: Computation, size: int, residual: int) -> int:
    """Bytes that a token leaves in a block for the backward pass. A layer that learns keeps what it reads."""
    width, halves = block.width, (block.attention[:-1], block.mlp[:-1])
    heads = sum(layer.outputs for layer in halves[0])  # queries, keys and values
    normed = (heads + block.attended) // 2 * block.normed_heads  # queries and keys, before their norms
    values = heads + block.attended + block.inner * (len(halves[1]) + block.mlp[-1].learns)
    read = width * sum(any(layer.learns for layer in half) for half in halves)
    if how.compiled:
        return size * (values + normed + read + width) + residual * width

    adapted = any(layer.adapted for layer in block.layers)
    if how.half and (residual > size or adapted):  # autocast makes a copy for each layer that reads float32
        read = width * sum(layer.learns for half in halves for layer in half)
        read += sum(layer.inputs for layer in block.attention[-1:] if layer.adapted)
    values += block.inner * (len(block.mlp) - 2)  # a gate's activation
    norms = 2 * width * residual
    if block.root_mean_square:
        norms = 4 * (2 * width + normed) + (norms + size * normed) * block.mlp[-1].trained
    return size * (values + read) + norms + sum(4 * layer.inputs for layer in block.layers if layer.dropout)
