"""Speed, memory and time left."""

import time
from typing import Any

import psutil
import torch
from lightning.pytorch import Callback, LightningModule, Trainer


class Throughput(Callback):
    """Logs `speed/turns_per_s` (in Stage I, `maps_per_s`; a video's questions are one turn), memory and time left.

    The speed is that of all processes since the last log, less validation. Memory is the fullest GPU's peak, or on a
    CPU what the largest process holds.
    """

    def __init__(self) -> None:
        self._since, self._paused, self._step, self._count = 0.0, 0.0, 0, 0

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._since, self._step, self._count = time.monotonic(), trainer.global_step, 0

    def on_validation_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._paused = time.monotonic()

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._since += time.monotonic() - self._paused

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        policy = hasattr(batch, "windows")
        if policy:
            self._count += sum(len(window.turn_steps) for window in batch.windows) + len(batch.exchanges)
        else:
            self._count += len(batch.names)
        steps = trainer.global_step - self._step
        if not steps or not trainer.log_every_n_steps or trainer.global_step % trainer.log_every_n_steps:
            return
        mine = torch.zeros(2, trainer.world_size)
        mine[:, trainer.global_rank] = torch.tensor([self._count, _memory(module.device) / 2**30])
        counts, memories = trainer.strategy.reduce(mine.to(module.device), reduce_op="sum").tolist()
        seconds = time.monotonic() - self._since
        speed = {
            "turns_per_s" if policy else "maps_per_s": sum(counts) / seconds,
            "memory_gib": max(memories),
            "hours_left": module.steps_left * seconds / steps / 3600,
        }
        module.log_dict({f"speed/{name}": value for name, value in speed.items()})
        self.on_train_start(trainer, module)


def _memory(device: torch.device) -> int:
    return torch.cuda.max_memory_allocated(device) if device.type == "cuda" else psutil.Process().memory_info().rss
