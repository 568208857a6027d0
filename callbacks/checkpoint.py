"""Keeps `checkpoints/last.ckpt` of a run up to date."""

import signal
import threading
import time
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from geoscaffold.training.checkpoints import LAST


def last_checkpoint(trainer: Trainer) -> Path:
    return Path(trainer.default_root_dir) / LAST


class LastCheckpoint(Checkpoint):
    """Saves at intervals and at the end, and only between optimiser steps, so that resuming loses no gradient.

    SIGUSR1, which SLURM can send before a job's time is up, asks for a checkpoint after the current step.

    Args:
        every_minutes: Time between checkpoints.
        keep_every_steps: Also keep `step-N.ckpt` at each multiple of this many steps.
    """

    def __init__(self, every_minutes: float = 30, keep_every_steps: int | None = None) -> None:
        self.every_minutes, self.keep_every_steps = every_minutes, keep_every_steps
        self._saved_at, self._seen_step = 0.0, 0

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        """Lightning then leaves out its own handler, which would save in the middle of a step."""
        if hasattr(signal, "SIGUSR1") and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGUSR1, self._make_due)

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._saved_at, self._seen_step = time.monotonic(), trainer.global_step

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, *_: Any) -> None:
        if not trainer.is_last_batch:  # Lightning moves the schedule on only after this hook for an epoch's last batch
            self._save_if_due(trainer)

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._save_if_due(trainer)

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        if not trainer.fast_dev_run:  # type: ignore[attr-defined]
            trainer.save_checkpoint(last_checkpoint(trainer), weights_only=False)

    def _make_due(self, *_: Any) -> None:
        self._saved_at = -float("inf")

    def _save_if_due(self, trainer: Trainer) -> None:
        step = trainer.global_step
        if step == self._seen_step:
            return
        self._seen_step = step
        if self.keep_every_steps and step % self.keep_every_steps == 0:
            trainer.save_checkpoint(last_checkpoint(trainer).with_stem(f"step-{step}"), weights_only=False)
        due = time.monotonic() - self._saved_at >= 60 * self.every_minutes
        if trainer.strategy.reduce_boolean_decision(due, all=False):
            trainer.save_checkpoint(last_checkpoint(trainer), weights_only=False)
            self._saved_at = time.monotonic()
