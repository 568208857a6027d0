"""`Navigator`, from 640x480 uint8 frames to actions."""

from collections.abc import Iterator
from functools import partial
from statistics import mean, median
from typing import Any

import torch

from benchmarks import stock
from benchmarks.bench import DEVICE, GPU, INSTRUCTION, Bench, Case, Row, free_memory, peak_memory, timed
from benchmarks.shapes import FAMILIES, random_backbone, random_model
from geoscaffold.backbones.base import Backbone
from geoscaffold.backbones.loading import BackboneSettings
from geoscaffold.errors import InputError
from geoscaffold.evaluation.policies import STREAMS
from geoscaffold.methods.scaffold.queries import QuerySettings
from geoscaffold.navigator import Navigator
from geoscaffold.policy import Policy, PolicySettings
from geoscaffold.quantisation import quantise
from geoscaffold.rig import RIGS
from geoscaffold.schedule import DialogueSettings

WINDOWS = 5 if GPU else 2


def policy_of(name: str, backbone: Backbone, methods: dict[str, Any] | None = None, **dialogue: Any) -> Policy:
    """With GeoScaffold's queries, unless `methods` says otherwise."""
    methods = {"scaffold": QuerySettings()} if methods is None else methods
    settings = PolicySettings(name, backbone.frame_size, RIGS["paper"], DialogueSettings(**dialogue), methods)
    return Policy(backbone, settings).to(DEVICE).eval().requires_grad_(False)


def stock_turns(name: str, bench: Bench) -> list[float]:
    if ("turns", name) not in bench.results and not bench.shallow:
        bench.results["turns", name] = stock.turn_seconds(random_model(name, bench), WINDOWS)
    return bench.results.get(("turns", name), [0.0])


def latency(policy: Policy, bench: Bench, theirs: list[float], windows: int = WINDOWS) -> Iterator[Row]:
    free_memory()
    navigator = Navigator(policy, compile=bench.compile)
    navigator.reset(INSTRUCTION)
    frames = [bench.frames[step % len(bench.frames)] for step in range((1 + windows) * stock.TURNS)]
    ours = [timed(navigator.act, frame) for frame in frames][stock.TURNS :]
    yield Row("frame, median", "ms", 1e3 * median(ours), 1e3 * median(theirs))
    yield Row("frame, mean with window starts", "ms", 1e3 * mean(ours), 1e3 * mean(theirs))
    yield from peak_memory()


def batched(policy: Policy, bench: Bench, theirs: list[float]) -> Row:
    """Streams are out of step, as in an evaluation. The baseline is one stream at its median."""
    navigator, seconds = Navigator(policy, STREAMS, compile=bench.compile), []
    for stream in range(STREAMS):
        navigator.reset(INSTRUCTION, stream)
    for tick in range((4 if GPU else 2) * stock.TURNS):
        walking = [stream for stream in range(STREAMS) if tick >= stream % stock.TURNS]
        seconds.append(timed(navigator.decide, {stream: bench.frames[stream] for stream in walking}))
    rate = STREAMS / mean(seconds[len(seconds) // 2 :])
    return Row(f"{STREAMS} streams", "frames/s", rate, median(theirs) and 1 / median(theirs))


def navigate(name: str, bench: Bench, **dialogue: Any) -> Iterator[Row]:
    theirs = stock_turns(name, bench)
    policy = policy_of(name, random_backbone(name, bench), **dialogue)
    yield from latency(policy, bench, theirs)
    yield batched(policy, bench, theirs)


def quantised(bits: int, bench: Bench) -> Iterator[Row]:
    theirs, backbone = stock_turns("qwen3-vl", bench), random_backbone("qwen3-vl", bench)
    quantise(backbone, bits)
    yield from latency(policy_of("qwen3-vl", backbone), bench, theirs)


def real_smolvlm(bench: Bench) -> Iterator[Row]:
    try:
        backbone = BackboneSettings("smolvlm").build(torch.bfloat16 if GPU else torch.float32)
    except InputError:
        print("Left out: download HuggingFaceTB/SmolVLM-256M-Instruct first, with `hf download`.")
        return
    theirs = stock.turn_seconds(backbone.model.to(DEVICE), 1)  # before a policy gives the model its own attention
    yield from latency(policy_of("smolvlm", backbone), bench, theirs, 1)


BACKBONES: dict[str, Case] = {f"navigate/{name}": partial(navigate, name) for name in FAMILIES}
VARIANTS: dict[str, Case] = {
    "navigate/pooled-history": partial(navigate, "qwen3-vl", history_pooling=2),
    "navigate/int8": partial(quantised, 8),
    "navigate/int4": partial(quantised, 4),
}
