"""From a checkpoint to the deploy-only folder, checked against the training model before it appears."""

from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from geoscaffold import bundle
from geoscaffold.data import trained_on
from geoscaffold.errors import InputError
from geoscaffold.export.card import write_card
from geoscaffold.export.folder import writing
from geoscaffold.navigator import PROBE, Navigator, default_device, probe_walk
from geoscaffold.policy import Policy
from geoscaffold.scans import NOTHING
from geoscaffold.training.checkpoints import HEADER
from geoscaffold.training.learner import Learner
from geoscaffold.training.merging import cast, prepare
from geoscaffold.window import Batch, Window

TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.06}  # on action logits, relative to the largest if it is over 1


def export_checkpoint(path: Path, out: Path, overwrite: bool = False, device: str | None = None) -> float:
    """Write the export, and return by how much its logits differ from the training model's."""
    with writing(out, overwrite) as folder:
        return write_export(path, folder, device)


def write_export(path: Path, folder: Path, device: str | None) -> float:
    learner, checkpoint = Learner.load(path)
    policy = learner.policy.to(default_device(device))
    frames, actions = probe_walk(policy.settings.rig, policy.settings.dialogue.window_steps + 1)  # two windows
    expected = replay(policy, PROBE, frames, actions)
    dtype = prepare(learner, checkpoint)
    libraries = {name: version(name) for name in ("geoscaffold", "torch", "transformers")}
    training = dict(checkpoint[HEADER]["training"])
    if validation := checkpoint.get("callbacks", {}).get("ClosedLoop"):
        training["closed_loop"] = {trained_on.KEY: None} | validation
    if trained_on.KEY in checkpoint:
        trained_on.TrainedOn.in_checkpoint(checkpoint).write(folder / bundle.TRAINED_ON)
    cast(policy, dtype)
    bundle.save_policy(policy, folder, {"training": training, "libraries": libraries})
    write_card(folder, bundle.read_header(folder))
    del learner, policy  # so that two copies never share a GPU
    found = stream(Navigator.load(folder, device, compile=False), PROBE, frames, actions)
    difference = float((found - expected).abs().max())
    if not difference <= TOLERANCE[dtype] * max(1, float(expected.abs().max())):
        raise InputError(
            f"{path}: the export's action logits differ from the training model's by {difference:.3g}, "
            "so nothing was written."
        )
    return difference


@torch.no_grad()
def replay(policy: Policy, instruction: str, frames: np.ndarray, actions: np.ndarray) -> Tensor:
    """`(steps, 4)` action logits for a walk, from the training pass."""
    settings, logits = policy.settings.dialogue, []
    for start in range(0, len(actions), settings.window_steps):
        window = Window.cut(settings, "the walk", instruction, start, actions, actions)
        shown = torch.from_numpy(frames[[*window.history_steps, *window.turn_steps]])
        logits.append(policy.action_logits(policy(Batch([window], shown).to(policy.device))))
    return torch.cat(logits).cpu()


def stream(navigator: Navigator, instruction: str, frames: Iterable[np.ndarray], actions: Iterable[int]) -> Tensor:
    """The same logits, one step at a time."""
    navigator.reset(instruction)
    logits = []
    for frame, action in zip(frames, actions, strict=True):
        logits.append(navigator.decide({0: frame}, {0: NOTHING})[0].logits)
        navigator.override(action)
    return torch.tensor(logits)
