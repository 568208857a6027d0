"""A cell that is not trained: its recipe, run for no steps."""

from lightning.pytorch import Callback, LightningModule, Trainer

from geoscaffold.callbacks.checkpoint import last_checkpoint


class SaveUntrained(Callback):
    """Lightning writes no checkpoint for a run of no steps."""

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        trainer.save_checkpoint(last_checkpoint(trainer), weights_only=False)
