"""Exports the policy when training ends."""

import gc
from pathlib import Path

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from geoscaffold.bundle import HEADER, read_header
from geoscaffold.callbacks.checkpoint import last_checkpoint
from geoscaffold.export.checkpoint import export_checkpoint
from geoscaffold.memory import GIB, free_memory


class ExportAtEnd(Callback):
    """Writes the run's `export` folder from its last checkpoint, exactly as the `export` command would."""

    _trained = False

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._weight_bytes = sum(weight.numel() * weight.itemsize for weight in module.parameters())

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._trained = True

    def on_fit_end(self, trainer: Trainer, module: LightningModule) -> None:
        if trainer.is_global_zero and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            out = Path(trainer.default_root_dir) / "export"
            kept = (out / HEADER).is_file() and not self._trained
            if kept and read_header(out)["training"]["steps"] == trainer.global_step:
                print(f"This run has finished, and {out} is up to date.")
                return
            checkpoint = last_checkpoint(trainer)
            if not checkpoint.exists() and trainer.ckpt_path:  # resumed from a run that had nothing left to do
                checkpoint = Path(trainer.ckpt_path)
            export_checkpoint(checkpoint, out, overwrite=True, device=self._device(trainer.strategy.root_device))
            print(f"Exported to {out}")

    def _device(self, trained_on: torch.device) -> str:
        """The CPU, for a model that fitted its GPUs only in shards."""
        if trained_on.type == "cuda":
            gc.collect()
            torch.cuda.empty_cache()
        return str(trained_on) if self._weight_bytes + 4 * GIB < free_memory(trained_on)[0] else "cpu"
