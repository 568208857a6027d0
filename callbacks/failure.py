"""Ends every process of a run when one fails."""

import os
import signal
import sys
import traceback

from lightning.pytorch import Callback, LightningModule, Trainer

from geoscaffold.errors import InputError
from geoscaffold.training.stage import Stage


class EndTogether(Callback):
    """A process that fails says why and exits at once: a tidy shutdown would wait for the others, as they do for it.

    It stops the processes that it started. Whoever started it (Lightning, torchrun or srun) stops the rest.
    """

    def on_exception(self, trainer: Trainer, module: LightningModule, exception: BaseException) -> None:
        if isinstance(module, Stage):
            module.dispose()
        if trainer.world_size == 1 or not isinstance(exception, Exception):
            return
        if isinstance(exception, InputError | OSError):
            message = f"{exception}\n"
        elif "by peer" in str(exception):
            message = "Another process of this run has ended; see its message.\n"
        else:
            message = "".join(traceback.format_exception(exception))
        sys.stdout.flush()
        print(f"error in process {trainer.global_rank}: {message}", end="", file=sys.stderr, flush=True)
        try:
            for logger in trainer.loggers:
                logger.finalize("failed")
        finally:
            if trainer.strategy.launcher:
                trainer.strategy.launcher.kill(signal.SIGKILL)
            os._exit(1)
