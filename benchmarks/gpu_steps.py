"""The steps of `make gpu-check`. Each notes its figures in NAME.json as it gets them."""

import json
import resource
import subprocess
import sys
import time
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from statistics import mean, median
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, Trainer

from benchmarks import stock
from benchmarks.bench import DEVICE, GPU, INSTRUCTION, Bench, clock, free_memory, timed
from benchmarks.shapes import random_backbone, random_model
from geoscaffold import Navigator
from geoscaffold.callbacks.rehearsal import Rehearsal
from geoscaffold.client import Client
from geoscaffold.files import write_json
from geoscaffold.memory import GIB, StreamCost

FAMILY = "qwen3-vl"
PROGRAM = sys.executable, "-m", "geoscaffold"
STEPS, WINDOWS = (6, 3) if GPU else (2, 1)  # that are timed, after one that is not


def read(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text()) if path.exists() else {}


def note(path: Path, **figures: Any) -> None:
    rounded = {name: float(f"{value:.4g}") if isinstance(value, float) else value for name, value in figures.items()}
    write_json(path, read(path) | rounded)


def peak_memory() -> dict[str, float]:
    if not GPU:
        return {"measured_gib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20}
    held = {"measured_gib": torch.cuda.max_memory_reserved(), "measured_tensor_gib": torch.cuda.max_memory_allocated()}
    return {name: size / GIB for name, size in held.items()}


class Gauge(Callback):
    """Notes what a run's plan and rehearsal found, then its speed and memory."""

    def __init__(self, path: Path) -> None:
        self.path, self.ends = path, list[float]()

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        if trainer.global_step == len(self.ends) or not trainer.is_global_zero:
            return
        self.ends.append(clock())
        rehearsal = next(callback for callback in trainer.callbacks if isinstance(callback, Rehearsal))
        note(self.path, plan=rehearsal.plan.as_dict(), gradient_difference=rehearsal.difference, **peak_memory())
        if len(self.ends) > 1:
            turns = stock.WINDOWS_A_STEP * stock.TURNS  # on each device
            note(self.path, turns_per_s_per_gpu=turns / float(np.median(np.diff(self.ends))))


class Check:
    def __init__(self, step: str, folder: Path, deadline: float, small: bool) -> None:
        self.folder, self.deadline, self.result = folder, deadline, folder / f"{step}.json"
        self.bench = Bench(folder / "data", narrow=small, compile=True)

    def prepare(self) -> None:
        """Weights and data. Meanwhile, models two blocks deep fill the compiler's cache, side by side."""
        if not (GPU or self.bench.narrow):
            sys.exit("PyTorch sees no CUDA GPU. --small runs the same steps on a CPU.")
        libraries = {name: version(name) for name in ("torch", "transformers")}
        device = torch.cuda.get_device_name() if GPU else "CPU"
        note(self.result, device=device, gpus=torch.cuda.device_count(), **libraries)
        (self.folder / "store").symlink_to(self.bench.store)
        (self.folder / "tokenizer").symlink_to(self.bench.tokenizer)
        priming = []
        if GPU:
            self._save_weights("shallow", Bench(self.folder, self.bench.narrow, True, shallow=True))
            for recipe in ("full", "lora"):
                alone = ["--trainer.devices", 1, "--data.global_batch", stock.WINDOWS_A_STEP]
                command = self._fit(recipe, "shallow", "--trainer.fast_dev_run", 1, *alone)
                priming.append(subprocess.Popen(command))
            priming.append(subprocess.Popen([sys.executable, "-m", "benchmarks", "--prime", f"navigate/{FAMILY}"]))
        self._save_weights("weights", self.bench)
        for process in priming:  # what is still compiling then goes on in the step that needs it
            with suppress(subprocess.TimeoutExpired):
                process.wait(max(0, self.deadline - time.monotonic() - 5))

    def stock(self) -> None:
        turns = stock.turn_seconds(random_model(FAMILY, self.bench), WINDOWS)
        note(self.result, frame_median_ms=1e3 * median(turns), frame_mean_ms=1e3 * mean(turns))
        for recipe in ("lora", "full"):
            free_memory()
            with suppress(torch.OutOfMemoryError):  # ours then has nothing to stand beside
                seconds = median(stock.step_seconds(random_model(FAMILY, self.bench), STEPS // 2, recipe == "lora"))
                figures = {"turns_per_s": stock.WINDOWS_A_STEP * stock.TURNS / seconds} | peak_memory()
                note(self.result, **{f"{recipe}_{name}": value for name, value in figures.items()})

    def full(self) -> None:
        """It saves nothing, since its checkpoints would take minutes to write."""
        command = self._fit("full", "weights")
        plan = json.loads(subprocess.check_output([*PROGRAM, "plan", *command[len(PROGRAM) + 1 :], "--json"]))
        if plan["fits"]:
            self._train("full", "--trainer.fast_dev_run", (1 + STEPS) * plan["accumulate_grad_batches"])
        else:
            note(self.result, status="does not fit", plan=plan)

    def lora(self) -> None:
        self._train("lora", "--trainer.max_steps", 1 + STEPS)
        note(self.result, exported=(self.folder / "lora-weights/export/geoscaffold.json").is_file())

    def serve(self) -> None:
        export, frames = self.folder / "lora-weights/export", self.bench.frames
        command = [*PROGRAM, "serve", str(export), "--port", "0", "--max-episodes", "2", "--compile"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                navigator = Navigator.load(export, compile=True)
                note(self.result, logit_difference=navigator.fast_path_difference)
                assert server.stdout
                address = next(line.split()[-1] for line in server.stdout if line.startswith("Ready at"))
                note(self.result, served_frames=self._served(address, navigator))
            finally:
                server.terminate()
        free_memory()
        navigator.reset(INSTRUCTION)
        steps = range((1 + WINDOWS) * stock.TURNS)
        seconds = [timed(navigator.act, frames[step % len(frames)]) for step in steps][stock.TURNS :]
        weights = sum(weight.nbytes for weight in navigator.policy.parameters())
        planned = (weights + StreamCost.of(navigator.policy).total(1)) / GIB
        ours = {"frame_median_ms": 1e3 * median(seconds), "frame_mean_ms": 1e3 * mean(seconds)}
        theirs = read(self.folder / "stock.json")
        gains = {name.replace("_ms", "_gain"): theirs[name] / ours[name] for name in ours if name in theirs}
        note(self.result, **ours, **gains, planned_tensor_gib=planned, **peak_memory())

    def _served(self, address: str, navigator: Navigator) -> int:
        """How many frames the server answered as `navigator` does. It ends an episode at a STOP."""
        with Client(address) as client:
            action = 0
            for frame in self.bench.frames[: stock.TURNS + 1]:
                if action == 0:
                    client.reset(INSTRUCTION)
                    navigator.reset(INSTRUCTION)
                served, expected = client.act(frame, lossless=True), navigator.decide({0: frame})[0].probabilities
                np.testing.assert_allclose(served.probabilities, expected, atol=0.05)
                navigator.override(action := served.action)
        return stock.TURNS + 1

    def _save_weights(self, name: str, bench: Bench) -> None:
        backbone = random_backbone(FAMILY, bench)
        backbone.model.save_pretrained(self.folder / name)
        backbone.tokenizer.save_pretrained(self.folder / name)
        del backbone
        free_memory()

    def _fit(self, recipe: str, weights: str, *more: Any) -> list[str]:
        """On several GPUs, the full fine-tune is the README's command. Each device takes the baseline's windows."""
        devices = torch.cuda.device_count() if recipe == "full" and GPU else 1
        overlay = "24gb" if recipe == "lora" else "80gb" if devices == 1 else None
        options = [
            *("fit", "--config", "configs/geoscaffold.yaml"),
            *(("--config", f"configs/hardware/{overlay}.yaml") if overlay else ()),
            *("--out", self.folder / f"{recipe}-{weights}", "--model.backbone.weights", self.folder / weights),
            *("--model.scaffold.tokenizer", self.folder / "tokenizer", "--model.compile", "true"),
            *("--data.sources", json.dumps([str(self.folder / "store")])),
            *("--data.global_batch", devices * stock.WINDOWS_A_STEP, "--data.workers", 4 * GPU),
            *("--trainer.accelerator", DEVICE.type, "--trainer.limit_val_batches", 0),
            *("--trainer.enable_progress_bar", "false"),
            *(() if GPU else ("--model.dtype", "float32", "--trainer.precision", "32-true")),
        ]
        return [*PROGRAM, *map(str, [*options, *more])]

    def _train(self, recipe: str, *more: Any) -> None:
        gauge = {"class_path": "benchmarks.gpu_steps.Gauge", "init_args": {"path": str(self.result)}}
        subprocess.run(self._fit(recipe, "weights", *more, "--trainer.callbacks+", json.dumps([gauge])), check=True)
        if theirs := read(self.folder / "stock.json").get(f"{recipe}_turns_per_s"):
            note(self.result, gain=read(self.result)["turns_per_s_per_gpu"] / theirs)


if __name__ == "__main__":
    step, folder, deadline, *small = sys.argv[1:]
    getattr(Check(step, Path(folder), float(deadline), bool(small)), step)()
