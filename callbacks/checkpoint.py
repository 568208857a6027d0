"""Keeps `checkpoints/last.ckpt` of a run up to date."""

import math
import os
import signal
import sys
import threading
import time
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from geoscaffold.errors import require_within
from geoscaffold.outputs import Output
from geoscaffold.training.checkpoints import LAST

STOPS = signal.SIGINT, signal.SIGTERM


def last_checkpoint(trainer: Trainer) -> Path:
    return Path(trainer.default_root_dir) / LAST


def _would_replace(trainer: Trainer) -> bool:
    return Output(Path(trainer.default_root_dir)).replacing and last_checkpoint(trainer).exists()


class LastCheckpoint(Checkpoint):
    """Saves at intervals and at the end, and only between optimiser steps, so that resuming loses no gradient.

    SIGUSR1, which SLURM can send before a job's time is up, asks for a checkpoint after the current step. So do
    SIGTERM and Ctrl-C, which then end the run. A second Ctrl-C ends it at once. Ctrl-C saves nothing if that would
    complete an `--overwrite`, which it may be meant to prevent.

    Args:
        every_minutes: Time between checkpoints.
        keep_every_steps: Also keep `step-N.ckpt` at each multiple of this many steps.
    """

    def __init__(self, every_minutes: float = 30, keep_every_steps: int | None = None) -> None:
        require_within("checkpoint", 0, math.inf, every_minutes=every_minutes, keep_every_steps=keep_every_steps)
        self.every_minutes, self.keep_every_steps = every_minutes, keep_every_steps
        self._saved_at, self._seen_step = 0.0, 0
        self._stopped_by: int | None = None
        self._handlers: dict[int, Any] = {}  # those that ours replace during training

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        """Lightning then leaves out its own handler, which would save in the middle of a step."""
        if hasattr(signal, "SIGUSR1") and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGUSR1, self._make_due)

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._saved_at, self._seen_step = time.monotonic(), trainer.global_step
        if threading.current_thread() is threading.main_thread():
            heeded = [number for number in STOPS if signal.getsignal(number) != signal.SIG_IGN]
            self._handlers = {number: signal.signal(number, self._stop) for number in heeded}

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, *_: Any) -> None:
        if not trainer.is_last_batch:  # Lightning moves the schedule on only after this hook for an epoch's last batch
            self._save_if_due(trainer)

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._save_if_due(trainer)

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        if not trainer.fast_dev_run:  # type: ignore[attr-defined]
            trainer.save_checkpoint(last_checkpoint(trainer), weights_only=False)
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        self._end_if_stopped(trainer)

    def _stop(self, number: int, _: Any) -> None:
        if self._stopped_by and number == signal.SIGINT:
            raise KeyboardInterrupt
        self._stopped_by = number
        os.write(2, b"\nStopping after this step.\n")  # `print` may be what the signal interrupted

    def _end_if_stopped(self, trainer: Trainer) -> None:
        if trainer.strategy.reduce_boolean_decision(bool(self._stopped_by), all=False):
            resuming = "The same command resumes the run, without any --overwrite or --ckpt_path."
            trainer.print(f"\nSaved step {trainer.global_step:,}. {resuming}")
            sys.exit(128 + (self._stopped_by or signal.SIGTERM))

    def _make_due(self, *_: Any) -> None:
        self._saved_at = -float("inf")

    def _save_if_due(self, trainer: Trainer) -> None:
        step = trainer.global_step
        if step == self._seen_step:
            return
        self._seen_step = step
        interrupted = trainer.strategy.reduce_boolean_decision(self._stopped_by == signal.SIGINT, all=False)
        if interrupted and trainer.strategy.broadcast(_would_replace(trainer)):
            trainer.print("\nStopped without saving, so the earlier run is as it was.")
            sys.exit(128 + signal.SIGINT)
        if self.keep_every_steps and step % self.keep_every_steps == 0:
            trainer.save_checkpoint(last_checkpoint(trainer).with_stem(f"step-{step}"), weights_only=False)
        due = time.monotonic() - self._saved_at >= 60 * self.every_minutes
        if trainer.strategy.reduce_boolean_decision(due or bool(self._stopped_by), all=False):
            trainer.save_checkpoint(last_checkpoint(trainer), weights_only=False)
            self._saved_at = time.monotonic()
            self._end_if_stopped(trainer)
