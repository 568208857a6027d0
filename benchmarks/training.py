"""Stage II through `lightning fit`, with the loader, augmentation and all three heads."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from statistics import median
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from lightning.pytorch import Callback, Trainer

from benchmarks import stock
from benchmarks.bench import GPU, Bench, Case, Row, clock, free_memory, peak_memory
from benchmarks.shapes import FAMILIES, config_of, random_backbone, random_model
from geoscaffold.backbones import loading
from geoscaffold.callbacks.rehearsal import Rehearsal

STEPS = 5 if GPU else 2
TURNS = stock.WINDOWS_A_STEP * stock.TURNS  # in a step
SMALL_CARD = 22 * 2**30


class Timed(Exception):
    """Ends a run before it writes a checkpoint."""


class Stopwatch(Callback):
    """Notes when each step ends, in one list for all runs since `fit` builds its own callbacks."""

    ends: list[float] = []  # noqa: RUF012

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if trainer.global_step > len(self.ends):
            self.ends.append(clock())
        if len(self.ends) == 2 + STEPS:
            raise Timed


def turns_per_second(name: str, bench: Bench, *options: Any, stage: str = "geoscaffold", card: str = "80gb") -> float:
    """With a card's recipe, but a step after every two windows as in the baseline. The recipes step less often."""
    arguments = ["--config", f"configs/{stage}.yaml", "--config", f"configs/hardware/{card}.yaml"]
    arguments += ["--model.backbone.name", name, "--model.compile", str(bench.compile).lower()]
    arguments += ["--data.global_batch", stock.WINDOWS_A_STEP, "--trainer.callbacks", f"[{__name__}.Stopwatch]"]
    arguments += ["--model.scaffold.tokenizer", bench.tokenizer] if "geoscaffold" in stage else []
    arguments += [] if GPU else ["--model.dtype", "float32", "--trainer.precision", "32-true"]
    Stopwatch.ends.clear()
    with (
        patch.object(loading, "config_of", lambda *_: config_of(name, bench)),
        patch.object(loading, "pretrained", lambda *_: random_backbone(name, bench)),
        patch.object(Rehearsal, "check_disk"),  # no checkpoint is written
        suppress(Timed),
    ):
        bench.fit(*arguments, *options)
    return TURNS / float(np.median(np.diff(Stopwatch.ends[1:])))


def stock_rate(name: str, bench: Bench, lora: bool = False) -> float | None:
    if ("steps", name, lora) not in bench.results and not bench.shallow:
        bench.results["steps", name, lora] = TURNS / median(stock.step_seconds(random_model(name, bench), STEPS, lora))
        free_memory()
    return bench.results.get(("steps", name, lora))


def train(name: str, bench: Bench, *options: Any) -> Iterator[Row]:
    lora = name == "llava-video"  # whose full fine-tune does not fit one card
    theirs = stock_rate(name, bench, lora)
    ours = bench.results[name, *options] = turns_per_second(name, bench, *options, card="24gb" if lora else "80gb")
    yield Row("LoRA" if lora else "full fine-tune", "turns/s", ours, theirs)
    yield from peak_memory()


def pooled_history(bench: Bench) -> Iterator[Row]:
    return train("qwen3-vl", bench, "--model.dialogue.history_pooling", 2)


def scaffold_cost(bench: Bench) -> Iterator[Row]:
    without = turns_per_second("qwen3-vl", bench, stage="baseline")
    yield Row("without the scaffold", "turns/s", without)
    if scaffolded := bench.results.get(("qwen3-vl",)):
        yield Row("extra time with it", "%", 100 * (without / scaffolded - 1))


def small_card(bench: Bench) -> Iterator[Row]:
    """On a GPU, PyTorch refuses to allocate past the cap."""
    if GPU:
        torch.cuda.set_per_process_memory_fraction(min(1.0, SMALL_CARD / torch.cuda.mem_get_info()[1]))
    try:
        yield Row("LoRA within 22 GiB" if GPU else "LoRA", "turns/s", turns_per_second("qwen3-vl", bench, card="24gb"))
        yield from peak_memory()
    finally:
        if GPU:
            torch.cuda.set_per_process_memory_fraction(1.0)


BACKBONES: dict[str, Case] = {f"train/{name}": partial(train, name) for name in FAMILIES}
VARIANTS: dict[str, Case] = {
    "train/scaffold-cost": scaffold_cost,
    "train/24gb": small_card,
    "train/pooled-history": pooled_history,
}
