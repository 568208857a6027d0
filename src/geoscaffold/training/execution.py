"""How a learner is computed: shards, recomputed activations and compiled blocks. None changes what is computed."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from lightning.pytorch import LightningModule

from geoscaffold.acceleration import compile_blocks, recompute_blocks
from geoscaffold.training.learner import Learner
from geoscaffold.training.sharding import Sharded, gathered


def prepare_for_training(module: LightningModule, learner: Learner, checkpointing: float, compile: bool) -> None:
    model, strategy = learner.policy.backbone.model, module.trainer.strategy
    if isinstance(strategy, Sharded):  # first, since it changes each block's class
        strategy.shard(learner, model)
    if compile:
        compile_blocks(learner.policy)
    recompute_blocks(model, checkpointing)


@contextmanager
def aside(module: LightningModule) -> Iterator[None]:
    """Run the model outside a step, in the trainer's precision. Every process must enter."""
    with gathered(module), module.trainer.precision_plugin.forward_context(), torch.no_grad():
        yield
