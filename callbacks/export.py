"""Exports the policy when training ends."""

from pathlib import Path

from lightning.pytorch import Callback, LightningModule, Trainer

from geoscaffold.callbacks.checkpoint import last_checkpoint
from geoscaffold.export import export_checkpoint


class ExportAtEnd(Callback):
    """Writes the run's `export` folder from its last checkpoint, exactly as the `export` command would."""

    def on_fit_end(self, trainer: Trainer, module: LightningModule) -> None:
        if trainer.is_global_zero and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            out = Path(trainer.default_root_dir) / "export"
            checkpoint = last_checkpoint(trainer)
            if not checkpoint.exists() and trainer.ckpt_path:  # resumed from a run that had nothing left to do
                checkpoint = Path(trainer.ckpt_path)
            export_checkpoint(checkpoint, out, overwrite=True, device=str(trainer.strategy.root_device))
            print(f"Exported to {out}")
