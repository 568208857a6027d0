"""One process of a run, which notes the windows that it trains on and can meet a fault in its second step."""

import errno
import os
import signal
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
from torch.nn.attention import flex_attention

from geoscaffold import workers
from geoscaffold.cli import run
from geoscaffold.data.windows import Windows
from geoscaffold.errors import InputError
from geoscaffold.simulators.options import SimulatorOptions
from geoscaffold.training.policy import PolicyModule
from geoscaffold.window import IGNORED

slow = pytest.mark.skipif(os.environ.get("GEOSCAFFOLD_SLOW") != "1", reason="compiles long; set GEOSCAFFOLD_SLOW=1")
PRELOAD = [
    *("geoscaffold.cli.trainer", "geoscaffold.training.policy", "geoscaffold.callbacks.export"),
    *("geoscaffold.backbones.qwen3_vl", "geoscaffold.data.windows", "transformers.models.auto.tokenization_auto"),
]


@contextmanager
def recording(path, stop_after=None, fault=None):
    step = PolicyModule.training_step

    def noted(self, batch, index):
        if self.global_step == stop_after:
            raise KeyError("stopped")
        with path.open("a") as file:
            file.writelines(f"{w.name} {w.instruction}\n" for w in batch.windows if w.labels[0] != IGNORED)
        if fault:
            _meet(fault, self)
        return step(self, batch, index)

    with patch.object(PolicyModule, "training_step", noted):
        yield


def _meet(fault, module):
    match fault, module.global_step:
        case "frame", 0:
            patch.object(Windows, "__getitem__", side_effect=InputError("a broken frame")).start()
        case "loss", 1:
            module.learner.policy.backbone.pixel_std.zero_()
        case "disk", 1:
            patch.object(torch, "save", side_effect=OSError(errno.ENOSPC, "No space left on device")).start()
        case "signal", 1:
            os.kill(os.getpid(), signal.SIGUSR1)
        case "signal", 3:
            raise InputError("the time is up")


def _as_on_a_gpu():
    """Packed windows and compiled blocks, through the reference implementations. An eighth compilation is an error."""
    original = torch.compile
    torch._dynamo.config.accumulated_recompile_limit = 7

    def compile(function, options=None, **others):
        return original(function, **{"backend": "aot_eager", "fullgraph": True} | others)

    patch.object(torch, "compile", compile).start()
    patch.object(flex_attention, "_validate_device", lambda *_: None).start()
    patch.object(PolicyModule, "on_cuda", True).start()


def _as_with_habitat(log):
    """On a machine with two GPUs. The embedded simulator stands in, and each notes the GPU that it was given."""
    opened = SimulatorOptions.open

    def noted(self, *arguments):
        with log.with_suffix(".gpus").open("a") as file:
            print(self.habitat_gpu, file=file)
        return opened(SimulatorOptions(), *arguments)

    patch.object(SimulatorOptions, "open", noted).start()
    patch.object(workers, "count_gpus", lambda: 2).start()


def fit(arguments, environment, log, fault):
    if "habitat" in arguments:
        _as_with_habitat(log)
    if "--model.compile" in arguments:
        _as_on_a_gpu()
    os.environ.update({name: str(value) for name, value in environment.items()})
    torch.set_num_threads(1)
    with log.with_suffix(".err").open("w") as errors, recording(log.with_suffix(".seen"), fault=fault):
        os.dup2(errors.fileno(), 2)
        run(arguments)
