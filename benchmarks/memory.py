"""The plan's memory beside a measured peak, with no GPU.

    python -m benchmarks.memory [CASE ...]

A full-size model takes its steps on fake tensors, which have shapes and no values, through the graphs that Inductor
would compile for it; every storage is counted while it lives. Real SmolVLM runs through `lightning fit` on the CPU,
under PyTorch's profiler.
"""

import sys
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from benchmarks.bench import Bench
from benchmarks.offline import Card
from geoscaffold.acceleration import compile_blocks, recompute_blocks
from geoscaffold.callbacks.rehearsal import Rehearsal
from geoscaffold.cli.planning import Settings, without_advice
from geoscaffold.data.augment import DRAWS, augment_colour
from geoscaffold.dialogue import FRAME, HISTORY
from geoscaffold.memory import GIB, INSTRUCTION_TOKENS, StreamCost, window_tokens
from geoscaffold.methods.base import Past
from geoscaffold.rig import Rig
from geoscaffold.streaming import Streams
from geoscaffold.training import adamw
from geoscaffold.training.sharding import Sharded
from geoscaffold.window import Batch, Window

INSTRUCTION = "go " * INSTRUCTION_TOKENS
Peaks = tuple[int, int]  # planned and measured bytes


class Counting:
    """Counts the storages of a fake mode's tensors while they live."""

    def __init__(self) -> None:
        self.fake = FakeTensorMode(allow_non_fake_inputs=True)
        self.sizes: dict[int, int] = {}
        self.held = self.peak = 0
        dispatch, resize = self.fake.dispatch, torch.UntypedStorage.resize_

        def counted(*arguments: Any, **options: Any) -> Any:
            result = dispatch(*arguments, **options)
            for tensor in tree_leaves(result):
                if isinstance(tensor, FakeTensor):
                    self.note(tensor.untyped_storage())
            return result

        self.fake.dispatch = counted  # type: ignore[method-assign]
        # How FSDP frees what it has gathered.
        patch.object(torch.UntypedStorage, "resize_", lambda held, size: self.note(resize(held, size) or held)).start()

    def note(self, storage: torch.UntypedStorage) -> None:
        if id(storage) not in self.sizes:
            weakref.finalize(storage, self._free, id(storage))
        self.held += storage.nbytes() - self.sizes.get(id(storage), 0)
        self.sizes[id(storage)], self.peak = storage.nbytes(), max(self.peak, self.held)

    def _free(self, key: int) -> None:
        self.held -= self.sizes.pop(key)

    def adopt(self, model: nn.Module) -> None:
        """Move a model from the meta device to fake tensors, with tied weights still tied."""
        made: dict[torch.Tensor, torch.Tensor] = {}
        for module in model.modules():
            for held in (module._parameters, module._buffers):
                for name, tensor in held.items():
                    if tensor is not None and tensor not in made:
                        with self.fake:
                            made[tensor] = torch.empty(tensor.shape, dtype=tensor.dtype)
                        if held is module._parameters:
                            made[tensor] = nn.Parameter(made[tensor], tensor.requires_grad)
                    held[name] = made.get(tensor)


def settings_of(*arguments: Any) -> Settings:
    with without_advice():
        return Settings(list(map(str, arguments)))


def training(gpus: str, *arguments: Any) -> Peaks:
    """Two steps of one rank, as `fit` would lay them out on those `gpus`."""
    settings, mode = settings_of(*arguments), Counting()
    plan, module = settings.planned(settings.described(gpus))[0], settings.model
    learner, layout = module.outline(Rig()), plan.layout
    mode.adopt(learner)
    Card(90)
    # AdamW's kernel for bf16 weights works in place.
    with patch.object(adamw, "_update", lambda *_: None), _ranks(layout.processes) as mesh:
        with mode.fake:
            if layout.sharded:
                precision = SimpleNamespace(precision="bf16-mixed")
                strategy: Any = SimpleNamespace(device_mesh={"data_parallel": mesh}, precision_plugin=precision)
                Sharded.shard(strategy, learner, learner.policy.backbone.model)
        if module.compiled is not False:
            compile_blocks(learner.policy)
        recompute_blocks(learner.policy.backbone.model, layout.checkpointing)
        optimizer = module.optimizer_settings.build(((w, None) for w in learner.parameters()), 10)["optimizer"]
        _real_layouts(learner.policy.backbone)
        with mode.fake:
            for _ in range(2):
                mode.peak = mode.held
                with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
                    loss = learner(_batch(module, layout.batch_size), module.attention != "sdpa").windows.sum()
                loss.backward()
                # The step works in place. Torch 2.11 works out its sharding on whole fake tensors, which would count.
                peak = mode.peak
                optimizer.step()
    return plan.tensor_bytes, peak


def inference(streams: int, *arguments: Any) -> Peaks:
    """A first window and the opening of the second, with its history. The cache is as long as it gets."""
    policy, mode = settings_of(*arguments, "--model.dtype", "bfloat16").model.outline(Rig()).policy, Counting()
    planned = sum(weight.nbytes for weight in policy.parameters()) + StreamCost.of(policy).total(streams)
    mode.adopt(policy.eval().requires_grad_(False))
    Card(90)
    compile_blocks(policy)
    _real_layouts(policy.backbone)
    dialogue, rig, rows = policy.settings.dialogue, Rig(), list(range(streams))
    with mode.fake, torch.no_grad():
        decoder = Streams(policy, streams)
        decoder.reserve(window_tokens(policy) + INSTRUCTION_TOKENS)
        seen = decoder.encode(torch.empty(streams, rig.height, rig.width, 3, dtype=torch.uint8))
        remembered = [policy.pool(seen).clone() for _ in range(dialogue.history_buffer)]
        visual = {HISTORY: torch.cat(remembered[: dialogue.history]), FRAME: seen}
        scripts = [policy.dialogue.first_step(INSTRUCTION, dialogue.history)] * streams
        decoder.extend(rows, scripts, visual, [Past([])] * streams, opens=True)
    return planned, mode.peak


def _real_layouts(backbone: Any) -> None:
    """Qwen's index tensors are computed from values, which fake tensors lack."""
    if layout := getattr(backbone, "_layout", None):
        backbone._layout = partial(_outside_modes, layout)


def _outside_modes(function: Callable[..., Any], *arguments: Any) -> Any:
    with _disable_current_modes():
        return function(*arguments)


def _batch(module: Any, size: int) -> Batch:
    dialogue, rig = module.dialogue, Rig()
    actions, start = np.ones(100 * dialogue.window_steps, int), 50 * dialogue.window_steps
    windows = [Window.cut(dialogue, "", INSTRUCTION, start, actions, actions)] * size
    frames = torch.empty(size * len(windows[0].steps), rig.height, rig.width, 3, dtype=torch.uint8)
    turns, sides = size * dialogue.window, module.target_sizes
    return Batch(
        windows,
        augment_colour(frames, torch.empty(len(frames), DRAWS)),
        {name: torch.empty(turns, side, side) for name, side in sides.items()},
        {name: torch.empty(turns, dtype=torch.bool) for name in sides},
        plain=frames,
    )


@contextmanager
def _ranks(count: int) -> Iterator[Any]:
    """A process group in which this process is the first of `count`, and nothing is sent."""
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=count)
    try:
        yield init_device_mesh("cpu", (count,))
    finally:
        torch.distributed.destroy_process_group()


def real_smolvlm(*arguments: Any) -> Peaks:
    """The weights, and the most that two steps allocate. The profiler would miss the threads that load weights."""
    found: list[int] = []
    profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True)

    def begin(rehearsal: Rehearsal, _: Any, module: nn.Module) -> None:
        found.extend([rehearsal.plan.tensor_bytes, sum(t.nbytes for t in (*module.parameters(), *module.buffers()))])
        profile.start()

    with TemporaryDirectory() as folder:
        bench = Bench(Path(folder), narrow=False, compile=False)
        options = ["--config", "configs/geoscaffold.yaml", "--config", "configs/backbone/smolvlm.yaml"]
        options += ["--model.scaffold.tokenizer", bench.tokenizer, "--trainer.fast_dev_run", 4]
        options += ["--data.global_batch", 2, "--data.batch_size", 1, "--trainer.precision", "32-true"]
        with patch.object(Rehearsal, "on_train_start", begin):
            bench.fit(*options, *arguments)
        profile.stop()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    planned, weights = found
    return planned, weights + max(accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))


def _config(*names: str) -> list[str]:
    return [part for name in names for part in ("--config", f"configs/{name}.yaml")]


FOUR, LORA = _config("geoscaffold"), _config("geoscaffold", "hardware/24gb")
SMALL_LORA = ["--model.lora.rank", 16, "--model.optimizer.vision_rate", 0]
CASES: dict[str, Callable[[], Peaks]] = {
    "qwen3-vl/full/8x80": partial(training, "8x80", *FOUR),
    "qwen3-vl/full/4x48": partial(training, "4x48", *FOUR),
    "qwen3-vl/full/4x40": partial(training, "4x40", *FOUR),
    "qwen3-vl/full/1x80": partial(training, "1x80", *FOUR),
    "qwen3-vl/bf16/1x80": partial(training, "1x80", *_config("geoscaffold", "hardware/80gb")),
    "qwen3-vl/lora/1x24": partial(training, "1x24", *LORA),
    "qwen3-vl/lora/1x80": partial(training, "1x80", *LORA, "--model.checkpointing", 0),
    "qwen3-vl/uncompiled/8x80": partial(
        training, "8x80", *FOUR, "--model.compile", "false", "--model.attention", "sdpa"
    ),
    "qwen2.5-vl/full/4x48": partial(training, "4x48", *_config("geoscaffold", "backbone/qwen2.5-vl")),
    "llava-video/full/8x80": partial(training, "8x80", *_config("geoscaffold", "backbone/llava-video")),
    "llava-video/lora/1x24": partial(training, "1x24", *LORA, *_config("backbone/llava-video")),
    "qwen3-vl/navigate/16-streams": partial(inference, 16, *FOUR),
    "real-smolvlm/full": partial(real_smolvlm, "--model.checkpointing", 0.5),
    "real-smolvlm/brief": partial(
        real_smolvlm,
        "--model.backbone.frame_size",
        "[192, 192]",
        "--model.dialogue.window",
        2,
        "--model.dialogue.history",
        1,
    ),
    "real-smolvlm/lora": partial(real_smolvlm, *SMALL_LORA, "--model.checkpointing", 0),
}


def measure(name: str) -> Peaks:
    """In a process of its own, since a case leaves PyTorch changed."""
    with ProcessPoolExecutor(1, get_context("spawn"), warnings.simplefilter, ["ignore"]) as pool:
        return pool.submit(CASES[name]).result()


def main(words: Sequence[str]) -> None:
    print("| Case | Planned, GiB | Measured, GiB | Difference |\n|---|--:|--:|--:|")
    for name in (name for name in CASES if not words or any(word in name for word in words)):
        planned, measured = measure(name)
        print(f"| {name} | {planned / GIB:.2f} | {measured / GIB:.2f} | {planned / measured - 1:+.1%} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
