"""What both stages share: a loss that is a mean over all ranks and accumulated batches, and guards on it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from typing import Any, ClassVar

import numpy as np
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor
from torch.distributed.tensor import DTensor

from geoscaffold.errors import InputError
from geoscaffold.training.checkpoints import HEADER, VERSION
from geoscaffold.training.footprint import Footprint
from geoscaffold.training.identity import Origin
from geoscaffold.training.optimizer import OptimizerSettings
from geoscaffold.training.resuming import ORIGIN, refuse_another_run
from geoscaffold.training.sharding import local

PRECISIONS = {"None": False, "32": False, "32-true": False, "bf16": True, "bf16-mixed": True}  # as Lightning takes them
PACE = "pace"  # the key under which a checkpoint keeps the size of its steps


class Stage(LightningModule):
    """`training_step` returns a sum over its labels. The gradients are divided by their count just before the step."""

    kind: ClassVar[str]
    checkpointing: float | None = 0.0  # the share of blocks that recompute; None until a plan has chosen

    def __init__(self, optimizer: OptimizerSettings) -> None:
        super().__init__()
        self.optimizer_settings = optimizer
        self._labels = 0
        self._samples: list[str] = []  # of the step so far
        self._totals: dict[str, Tensor] = {}
        self.disposable = False  # whether nothing will need the weights once the last checkpoint is written
        self.origin = Origin()  # known to the first process

    def structure(self) -> dict[str, Any]:
        """The settings that a checkpoint must share with this module for training to resume from it."""
        raise NotImplementedError

    @property
    def targets(self) -> Sequence[str]:
        """Those that it reads of its data."""
        raise NotImplementedError

    def footprint(self, data: Any, half: bool, cuda: bool) -> Footprint:
        """What training on `data` takes, from the settings alone."""
        raise NotImplementedError

    def lighter(self, data: Any, cuda: bool) -> Iterable[tuple[str, Footprint]]:
        """Options that learn something else in less memory, to name when a run does not fit."""
        return ()

    def loss(self, batch: Any, plain: bool = False) -> Tensor:
        """The summed loss, with nothing logged or counted. With `plain`, windows are not packed."""
        raise NotImplementedError

    @property
    def fast_path(self) -> str | None:
        """The options that turn the fast path off, if it is on."""
        return None

    def reserve_disk(self, size: int) -> None:
        """Leave that many bytes free for the checkpoints to come."""

    @staticmethod
    def computes_in_half(precision: Any) -> bool:
        if str(precision) not in PRECISIONS:
            raise InputError(
                f"trainer.precision: {precision} is not supported, because it rounds rotary frequencies "
                "and small updates away, or overflows. Use 32-true or bf16-mixed; for bf16 weights, set model.dtype."
            )
        return PRECISIONS[str(precision)]

    def setup(self, stage: str) -> None:
        self.computes_in_half(self.trainer.precision)
        if self.trainer.gradient_clip_val:
            raise InputError("trainer.gradient_clip_val: set model.optimizer.clip_norm instead.")

    def summed(self, losses: Tensor, labels: int, name_of: Callable[[int], str]) -> Tensor:
        """The step's loss, from those of its samples, which hold that many `labels` in all."""
        total = losses.sum()
        if not total.isfinite():
            sample = name_of(int(losses.isfinite().int().argmin()))
            raise InputError(f"The loss is not finite at step {self.global_step}, on {sample}. No weight was changed.")
        self._labels += labels
        self._samples += map(name_of, range(len(losses)))
        self.log("train/loss", total.detach() / max(1, labels), prog_bar=True)
        return total

    @property
    def data(self) -> Any:
        return self.trainer.datamodule  # type: ignore[attr-defined]

    @property
    def phase(self) -> str:
        """The prefix of logged names. Without held-out data, validation looks at a `probe` of the training data."""
        return "train" if self.trainer.training else "val" if self.data.val_sources else "probe"

    @property
    def steps_left(self) -> int:
        """By the schedule, which unlike `global_step` allows for a batch that changed on resuming."""
        taken = self.trainer.lr_scheduler_configs[0].scheduler.last_epoch
        return max(0, int(self.trainer.estimated_stepping_batches) - taken)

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
        # By name, since processes may have met different kinds of sample.
        ranks = self.gathered({name: totals.tolist() for name, totals in self._totals.items()})
        for name in sorted({name for totals in ranks for name in totals}):
            total, count = np.sum([totals[name] for totals in ranks if name in totals], axis=0).tolist()
            if count:
                self.log(f"{self.phase}/{name}", total / count, sync_dist=True)
        self._totals = {}

    def gathered(self, value: Any) -> list[Any]:
        """Each process's `value`."""
        values = [value] * self.trainer.world_size
        if len(values) > 1:
            torch.distributed.all_gather_object(values, value)
        return values

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        found = [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        gradients = list(map(local, found))
        squares = torch.stack(torch._foreach_norm(gradients, 2, torch.float32)).square().sum()
        totals = self.trainer.strategy.reduce(torch.stack([squares, squares.new_tensor(self._labels)]), reduce_op="sum")
        self._labels, processes = 0, self.trainer.world_size
        square, labels = totals.tolist()
        # Lightning has already divided the gradients by the processes, and by the passes even of a short last step.
        labels = max(1, labels) / processes / self.trainer.accumulate_grad_batches
        norm = (square if isinstance(found[0], DTensor) else square / processes) ** 0.5 / labels
        if not norm < torch.inf:
            samples = "; ".join(dict.fromkeys(name for names in self.gathered(self._samples) for name in names))
            raise InputError(
                f"The gradient is not finite at step {self.global_step}. No weight was changed. It is from: {samples}."
            )
        self._samples = []
        limit = self.optimizer_settings.clip_norm
        torch._foreach_mul_(gradients, (limit / norm if limit and norm > limit else 1) / labels)
        self.log_dict({"train/gradient_norm": norm, "train/rate": optimizer.param_groups[0]["lr"]})

    def optimizer_zero_grad(self, epoch: int, batch_idx: int, optimizer: torch.optim.Optimizer) -> None:
        """DDP's gradients stay in its buckets. Accumulation would otherwise allocate a second copy beside them."""
        optimizer.zero_grad(set_to_none=not isinstance(self.trainer.strategy, DDPStrategy))

    def on_train_end(self) -> None:
        self.dispose()

    def dispose(self) -> None:
        """Drop the networks and the optimiser's state, or Lightning would copy both to the host in every process."""
        if self.disposable:
            for optimizer in self.trainer.optimizers:
                optimizer.state.clear()
                for group in optimizer.param_groups:
                    group["params"] = []
            for name, _ in list(self.named_children()):
                delattr(self, name)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint |= self._identity()
        checkpoint[PACE] = self._pace

    def _identity(self) -> dict[str, Any]:
        header = {"kind": self.kind, "version": VERSION, "structure": self.structure()}
        return {HEADER: header | {"optimizer": asdict(self.optimizer_settings)}, ORIGIN: self.origin.record()}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        ours = self._identity() | {type(self.data).__qualname__: self.data.state_dict()}
        refuse_another_run(str(self.trainer.ckpt_path), checkpoint, ours, self.data, self.origin)
        if checkpoint[type(self.data).__qualname__]["done"]:
            # Lightning counts an epoch that `max_steps` or `max_time` cut short as finished.
            for epochs in checkpoint["loops"]["fit_loop"]["epoch_progress"].values():
                epochs["processed"] = epochs["completed"] = epochs["started"] - 1
        if checkpoint[PACE] != self._pace:
            self._change_pace(checkpoint)

    @property
    def _pace(self) -> list[float]:
        """Samples in one pass of all processes, and passes in one step."""
        return [self.data.step_size / self.data.passes, self.data.passes]

    def _change_pace(self, checkpoint: dict[str, Any]) -> None:
        """The data module counts samples, but Lightning counts passes and steps. Restate those in the new sizes."""
        place = checkpoint[type(self.data).__qualname__]
        progress = checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]
        ended = progress["is_last_batch"]
        passes = self.data.pass_of(sum(place["shares"]) - 1) + 1 if ended else self.data.pass_of(place["done"])
        shift = passes - progress["current"]["ready"]
        progress["current"] = {name: count + shift for name, count in progress["current"].items()}
        if self.trainer.max_steps < 0:  # the run ends by epochs, so the same share of the schedule lies behind
            schedule, (old_size, old_passes) = checkpoint["lr_schedulers"][0], checkpoint[PACE]
            schedule["last_epoch"] = round(schedule["last_epoch"] * old_size * old_passes / self.data.step_size)
