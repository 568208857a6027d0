"""Small models and made-up walks, for tests that need no training."""

from pathlib import Path

import numpy as np
import torch

from geoscaffold.backbones.loading import BackboneSettings
from geoscaffold.methods.scaffold.heads import ScaffoldSettings
from geoscaffold.policy import Policy, PolicySettings
from geoscaffold.rig import RIGS
from geoscaffold.schedule import DialogueSettings
from geoscaffold.window import Batch, Window

ROOT = Path(__file__).parent.parent
FAMILIES = ["qwen3-vl", "qwen2.5-vl", "llava-video", "smolvlm"]
RIG = RIGS["small"]
INSTRUCTION = "Walk past the red chair, turn left and stop."
SCAFFOLD = ScaffoldSettings(head_width=32)


def small_backbone(name):
    """Every weight is random, biases and norms too, so that no term hides behind a zero or a one."""
    torch.manual_seed(0)
    backbone = BackboneSettings(name, "small", width=64, layers=2).build()
    for parameter in backbone.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    return backbone


def settings_for(name, backbone, scaffold=SCAFFOLD, **dialogue):
    methods = {"scaffold": scaffold} if scaffold else {}
    shape = DialogueSettings(**{"window": 3, "history": 2, "history_buffer": 4} | dialogue)
    return PolicySettings(name, backbone.frame_size, RIG, shape, methods)


def small_policy(name="qwen3-vl", scaffold=SCAFFOLD, **dialogue):
    backbone = small_backbone(name)
    return Policy(backbone, settings_for(name, backbone, scaffold, **dialogue)).eval()


def random_walk(steps, seed=0):
    random = np.random.default_rng(seed)
    return random.integers(0, 256, (steps, RIG.height, RIG.width, 3), dtype=np.uint8), random.integers(0, 4, steps)


def batch_of(dialogue, *cuts):
    """Each cut is an instruction, a walk, and the step at which its window opens."""
    windows, history, turns = [], [], []
    for instruction, (frames, actions), start in cuts:
        windows.append(Window.cut(dialogue, instruction, instruction, start, actions, actions))
        history += list(frames[list(windows[-1].history_steps)])
        turns += list(frames[list(windows[-1].turn_steps)])
    return Batch(windows, torch.from_numpy(np.stack(history + turns)))
