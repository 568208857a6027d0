"""What both stages share: a loss that is a mean over all ranks and accumulated batches, and guards on it."""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.loggers import TensorBoardLogger
from torch import Tensor

from geoscaffold.errors import InputError
from geoscaffold.training.checkpoints import HEADER, VERSION, differences
from geoscaffold.training.optimizer import OptimizerSettings

PRECISIONS = ("32-true", "bf16-mixed")


class Stage(LightningModule):
    """`training_step` returns a sum over its labels. The gradients are divided by their count just before the step."""

    kind: ClassVar[str]

    def __init__(self, optimizer: OptimizerSettings) -> None:
        super().__init__()
        self.optimizer_settings = optimizer
        self._labels = 0
        self._totals: dict[str, Tensor] = {}

    def structure(self) -> dict[str, Any]:
        """The settings that a checkpoint must share with this module for training to resume from it."""
        raise NotImplementedError

    def setup(self, stage: str) -> None:
        if self.trainer.precision not in PRECISIONS:
            raise InputError(
                f"trainer.precision: {self.trainer.precision} is not supported, because it rounds rotary frequencies "
                "and small updates away, or overflows. Use 32-true or bf16-mixed; for bf16 weights, set model.dtype."
            )

    def summed(self, losses: Tensor, labels: int, name_of: Callable[[int], str]) -> Tensor:
        """The step's loss, from those of its samples, which hold that many `labels` in all."""
        total = losses.sum()
        if not total.isfinite():
            sample = name_of(int(losses.isfinite().int().argmin()))
            raise InputError(f"The loss is not finite at step {self.global_step}, on {sample}. No weight was changed.")
        self._labels += labels
        self.log("train/loss", total.detach() / max(1, labels), prog_bar=True)
        return total

    @property
    def data(self) -> Any:
        return self.trainer.datamodule  # type: ignore[attr-defined]

    @property
    def phase(self) -> str:
        """The prefix of logged names. Without held-out data, validation looks at a `probe` of the training data."""
        return "train" if self.trainer.training else "val" if self.data.val_sources else "probe"

    def log_mean(self, name: str, values: Tensor, counted: Tensor) -> None:
        """Log the mean of the `values` that count; in validation, over all batches and ranks."""
        if self.trainer.training:
            if (self.global_step + 1) % self.trainer.log_every_n_steps == 0 and counted.any():  # type: ignore[attr-defined]
                self.log(f"train/{name}", values.detach()[counted].mean())
            return
        total = torch.stack([torch.where(counted, values, 0).sum(), counted.sum()])
        self._totals[name] = self._totals.get(name, 0) + total

    def log_picture(self, name: str, picture: np.ndarray) -> None:
        for logger in self.loggers:
            if isinstance(logger, TensorBoardLogger):
                logger.experiment.add_image(f"{self.phase}/{name}", picture, self.global_step, dataformats="HWC")

    def on_validation_epoch_end(self) -> None:
        for name, totals in self._totals.items():
            total, count = self.trainer.strategy.reduce(totals, reduce_op="sum")
            if count:
                self.log(f"{self.phase}/{name}", total / count, sync_dist=True)
        self._totals = {}

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        labels = torch.tensor(float(self._labels), device=self.device)
        self._labels = 0
        labels = self.trainer.strategy.reduce(labels, reduce_op="mean")  # as the gradients have been
        gradients = [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        norm = float(torch.nn.utils.get_total_norm(gradients, foreach=True)) / float(labels)
        if not norm < torch.inf:
            raise InputError(f"The gradient is not finite at step {self.global_step}. No weight was changed.")
        limit = self.optimizer_settings.clip_norm
        torch._foreach_mul_(gradients, (limit / norm if limit and norm > limit else 1) / float(labels))
        self.log_dict({"train/gradient_norm": norm, "train/rate": optimizer.param_groups[0]["lr"]})

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[HEADER] = {"kind": self.kind, "version": VERSION, "structure": self.structure()}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        header = checkpoint[HEADER]
        changed = differences(self.structure(), header["structure"]) if header["kind"] == self.kind else ["stage"]
        if changed:
            raise InputError(
                f"{self.trainer.ckpt_path}: was trained with a different {', '.join(changed)}, so it cannot be "
                "resumed with these settings. To start a new run from its weights, use model.init_from."
            )
