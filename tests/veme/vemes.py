"""Small VEME learners, and made-up walks with depth and pose."""

from dataclasses import replace

import numpy as np
import torch
from building import INSTRUCTION, RIG, batch_of, random_walk, settings_for, small_backbone

from geoscaffold.methods.veme.settings import VemeSettings
from geoscaffold.scans import Sensors, scan
from geoscaffold.training.learner import Learner, Structure

SMALL = {"world": 4, "point_side": 6, "max_points": 64}


def small_learner(name="qwen3-vl", scaffold=None, lora=None, dialogue=None, **options):
    backbone = small_backbone(name)
    settings = settings_for(name, backbone, scaffold, **dialogue or {})
    settings.methods["veme"] = VemeSettings(**SMALL | options).chosen(small=True).described()
    return Learner(backbone, Structure(settings, lora, None, "float32")).eval()


def sensed_walk(steps, seed=0):
    random = np.random.default_rng(seed)
    sensors = [Sensors(random.uniform(1, 4, (12, 16)), random.uniform(-2, 2, 4)) for _ in range(steps)]
    return *random_walk(steps, seed), sensors


def sensed_batch(learner, *cuts):
    """Each cut is an episode's name, its sensed walk, and the step at which the window opens."""
    batch = batch_of(learner.policy.settings.dialogue, *((INSTRUCTION, walk[:2], start) for _, walk, start in cuts))
    batch.windows = [
        replace(window, episode=name, scans=tuple(scan(frames[s], sensors[s], RIG, 6) for s in window.steps))
        for window, (name, (frames, _, sensors), _) in zip(batch.windows, cuts, strict=True)
    ]
    return batch


@torch.no_grad()
def trained_logits(learner, walk):
    starts = range(0, len(walk[1]), learner.policy.settings.dialogue.window_steps)
    return learner.policy.action_logits(learner.policy(sensed_batch(learner, *(("a", walk, s) for s in starts))))


def streamed_logits(navigator, walk):
    navigator.reset(INSTRUCTION)
    logits = []
    for frame, action, sensors in zip(*walk, strict=True):
        logits.append(navigator.decide({0: frame}, {0: sensors})[0].logits)
        navigator.override(action)
    return torch.tensor(logits)


def share_gradients(rank, folder):
    """One of two ranks, which hold different numbers of frames."""
    torch.distributed.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    learner = small_learner()
    parallel = torch.nn.parallel.DistributedDataParallel(learner, bucket_cap_mb=0.01)
    for _ in range(2):  # DDP regroups its buckets after the first step
        learner.zero_grad()
        parallel(sensed_batch(learner, RANKS[rank])).windows.sum().backward()
    torch.save({name: p.grad for name, p in learner.named_parameters() if p.requires_grad}, f"{folder}/{rank}.pt")
    torch.distributed.destroy_process_group()


RANKS = [("a", sensed_walk(2, 1), 0), ("b", sensed_walk(6, 2), 3)]
