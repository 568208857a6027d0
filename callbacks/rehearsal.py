"""Meets, before the first step, what would otherwise end a run hours later."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor, nn

from geoscaffold.acceleration import require_agreement
from geoscaffold.callbacks.checkpoint import LastCheckpoint, last_checkpoint
from geoscaffold.errors import InputError
from geoscaffold.memory import GIB
from geoscaffold.training.plan import Plan
from geoscaffold.training.sharding import local

SAMPLED = 1024  # values of each gradient that the two paths are compared on


class Rehearsal(Callback):
    """Checks the disk and the fast path, and runs the largest pass and a validation batch. It changes no state."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.difference: float | None = None  # between the gradients of the fast path and the plain one

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        if any(layout != self.plan.layout for layout in module.gathered(self.plan.layout)):
            raise InputError("The nodes' GPUs differ, and so do their plans. Give --gpu_gib the smallest one's memory.")
        if trainer.is_global_zero and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            self.check_disk(trainer, module)
        try:
            with _undone(module):
                if module.fast_path:
                    self._compare_paths(module)
                self._run_largest(trainer, module)
        except torch.OutOfMemoryError as error:
            raise InputError(
                f"The largest pass does not fit, although the plan expected {self.plan.gib:.1f} GiB. If other programs "
                "use this GPU, or the instructions are very long, plan for less memory with --gpu_gib. "
                f"PyTorch says: {error}"
            ) from None
        if module.device.type == "cuda":
            peak = torch.cuda.max_memory_reserved(module.device) / GIB
            trainer.print(f"The largest pass fits: PyTorch held {peak:.1f} GiB.")

    def check_disk(self, trainer: Trainer, module: Any) -> None:
        size, folder = self.plan.footprint.checkpoint_bytes, Path(trainer.default_root_dir)
        every = [c.keep_every_steps for c in trainer.checkpoint_callbacks if isinstance(c, LastCheckpoint)]
        kept = sum(module.steps_left // steps for steps in every if steps)
        others = sum(max(0, getattr(callback, "save_top_k", 0)) for callback in trainer.checkpoint_callbacks)
        needed = self.plan.disk_bytes + size * (kept + others - last_checkpoint(trainer).exists())
        if needed > (free := shutil.disk_usage(folder).free):
            raise InputError(
                f"{folder}: has {free / 1e9:,.2f} GB free, and this run will write {needed / 1e9:,.2f} GB: checkpoints "
                f"of {size / 1e9:,.2f} GB ({kept + others} kept, the last, and the one that replaces it) and the "
                "export. Make room, or choose another --out."
            )
        module.reserve_disk(needed)

    def _compare_paths(self, module: Any) -> None:
        """On short windows, since the plain path keeps more. Without dropout, which the two draw differently."""
        batch = _placed(module, module.data.train_set.shortest(min(2, module.data.batch_size)))
        dropouts = [layer for layer in module.modules() if isinstance(layer, nn.Dropout) and layer.p]
        found = []
        for plain in (True, False):
            with _undone(module), torch.compiler.set_stance("force_eager" if plain else "default"):
                for layer in dropouts:
                    layer.eval()
                _loss(module, batch, plain).backward()
                gradients = [local(weight.grad).flatten() for weight in module.parameters() if weight.grad is not None]
                found.append(torch.cat([values[:: 1 + len(values) // SAMPLED].float() for values in gradients]))
                del gradients
        tolerance = 0.5 if self.plan.footprint.half else 0.02
        self.difference = require_agreement("gradients", found[0], found[1], tolerance, module.fast_path)
        module.trainer.print(f"The fast path's gradients are within {self.difference:.2%} of the plain path's.")

    def _run_largest(self, trainer: Trainer, module: Any) -> None:
        data, ballast = module.data, None
        if module.device.type == "cuda":  # stand in for what a later step holds
            footprint, layout = self.plan.footprint, self.plan.layout
            awaited = 0 if trainer.optimizers[0].state else footprint.optimizer_bytes
            awaited -= footprint.gradient_bytes * isinstance(trainer.strategy, DDPStrategy)  # its buckets are extra now
            ballast = _ballast(awaited // (layout.processes if layout.sharded else 1), module.device)
            for weight in (weight for weight in module.parameters() if weight.requires_grad):
                weight.grad = torch.zeros_like(weight)
        for batch in data.train_set.largest(data.batch_size):
            _loss(module, _placed(module, batch)).backward()
        if trainer.enable_validation:
            with torch.no_grad():
                _loss(module.eval(), _placed(module, data.first_validation_batch()))
        del ballast


@contextmanager
def _undone(module: nn.Module) -> Iterator[None]:
    """Put back the modes, the buffers that a pass updates, and the lack of gradients."""
    modes = [(layer, layer.training) for layer in module.modules()]
    buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]
    try:
        yield
    finally:
        module.zero_grad()
        for layer, training in modes:
            layer.training = training
        for buffer, values in buffers:
            buffer.copy_(values)


def _placed(module: Any, batch: Any) -> Any:
    return module.data.on_after_batch_transfer(module.transfer_batch_to_device(batch, module.device, 0), 0)


def _loss(module: Any, batch: Any, plain: bool = False) -> Tensor:
    with module.trainer.precision_plugin.forward_context():
        return module.loss(batch, plain)


def _ballast(size: int, device: torch.device, piece: int = 2**26) -> list[Tensor]:
    """In pieces of about a matrix's size, which the optimiser's state can then take over from the allocator."""
    return [torch.empty(piece, dtype=torch.uint8, device=device) for _ in range(size // piece)]
