"""VEME's navigator beside GeoScaffold's, and many questions about one video beside stock `generate`."""

from collections.abc import Iterator
from functools import partial
from statistics import median
from typing import Any

import torch

from benchmarks import stock
from benchmarks.bench import DEVICE, Bench, Case, Row, free_memory, timed
from benchmarks.navigation import latency, policy_of, stock_turns
from benchmarks.shapes import random_backbone, random_model
from geoscaffold.answering import Answerer
from geoscaffold.backbones.loading import SMALL
from geoscaffold.errors import InputError
from geoscaffold.methods.veme.encoders import encoder_class
from geoscaffold.methods.veme.settings import GEOMETRY, SEMANTIC, MemorySettings

BACKBONE = "qwen3-vl"
PATCHES = {"patch_size": 14, "image_size": 518}
PUBLISHED: dict[str, dict[str, Any]] = {
    "dinov2": {"hidden_size": 1024, "num_hidden_layers": 24, "num_attention_heads": 16} | PATCHES,
    "depth-anything": {"hidden_size": 384, "num_hidden_layers": 12, "num_attention_heads": 6} | PATCHES,
    "vggt": encoder_class("vggt").configuration("facebook/VGGT-1B"),
}
QUESTIONS, FRAMES = 20, 32
QUESTION = "is the red chair on the left " * 8  # about as many tokens as VSI-Bench's prompts
REPLY = 4  # tokens, as for a number and its end


def memory_of(bench: Bench, geometry: str) -> MemorySettings:
    def described(name: str) -> dict[str, Any]:
        config = encoder_class(name).configuration(SMALL) | PATCHES if bench.narrow else PUBLISHED[name]
        return {"name": name, "frozen": False, "config": config}  # a frozen one is built without drawing its weights

    return MemorySettings(encoders={SEMANTIC: described("dinov2"), GEOMETRY: described(geometry)})


def navigate(geometry: str, bench: Bench) -> Iterator[Row]:
    try:
        encoder_class(geometry).check_installed()
    except InputError as error:
        print(f"Left out: {error}")
        return
    theirs = stock_turns(BACKBONE, bench)
    for label, methods in {"GeoScaffold": None, "VEME": {"veme": memory_of(bench, geometry)}}.items():
        policy = policy_of(BACKBONE, random_backbone(BACKBONE, bench), methods)
        rows = [
            *latency(policy, bench, theirs),
            Row("weights", "MiB", sum(p.nbytes for p in policy.parameters()) / 2**20),
        ]
        yield from (row._replace(measure=f"{label}: {row.measure}") for row in rows)
        del policy


@torch.inference_mode()
def answer(bench: Bench) -> Iterator[Row]:
    """The same model and numbers of tokens. Ours is charged with preprocessing and tokenising, and stock is not."""
    answerer = Answerer(policy_of(BACKBONE, random_backbone(BACKBONE, bench), {}))
    dialogue, frames = answerer.policy.dialogue, [bench.frames[index % len(bench.frames)] for index in range(FRAMES)]
    dialogue.end = -1  # so that random weights cannot end a reply early
    ours = [timed(answerer.answer, frames, [QUESTION] * QUESTIONS, REPLY) for _ in range(3)][1:]
    del answerer
    free_memory()

    model = random_model(BACKBONE, bench).to(DEVICE).eval()
    prompts, options = stock.Prompts(model), {"min_new_tokens": REPLY, "max_new_tokens": REPLY, "do_sample": False}
    inputs = prompts.inputs([prompts.frame * FRAMES + prompts.text(len(dialogue.question(QUESTION)))], FRAMES)
    theirs = [timed(partial(model.generate, **inputs, **options)) for _ in range(1 + QUESTIONS)][1:]
    yield Row(f"{QUESTIONS} questions on {FRAMES} frames", "s", median(ours), sum(theirs))


CASES: dict[str, Case] = {
    "navigate/veme": partial(navigate, "depth-anything"),
    "navigate/veme-vggt": partial(navigate, "vggt"),
    "answer": answer,
}
