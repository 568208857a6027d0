"""How a learner is computed: recomputed activations and compiled blocks. None of it changes what is computed."""

from lightning.pytorch import LightningModule

from geoscaffold.acceleration import blocks, compile_blocks
from geoscaffold.training.learner import Learner


def prepare_for_training(module: LightningModule, learner: Learner, checkpointing: float, compile: bool | None) -> None:
    model = learner.policy.backbone.model
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
        model.disable_input_require_grads()  # it would send gradients through a frozen tower
        for index, block in enumerate(blocks(model)):
            block.gradient_checkpointing = int((index + 1) * checkpointing) > int(index * checkpointing)
    if module.trainer.strategy.root_device.type == "cuda" if compile is None else compile:
        compile_blocks(learner.policy)
