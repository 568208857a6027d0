"""Exports and checkpoints alike, as agents to evaluate and as things to describe."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from geoscaffold import bundle
from geoscaffold.digests import of_files
from geoscaffold.navigator import Navigator, default_device
from geoscaffold.policy import Outputs, Policy
from geoscaffold.training.checkpoints import (
    HEADER,
    LAST,
    checkpoint_file,
    damaged_files,
    open_checkpoint,
    read_checkpoint,
)


class ScaffoldedNavigator(Navigator):
    """A navigator that still has its heads, and with `decode_geometry` shows what they read."""

    decode_geometry = False

    def __init__(self, policy: Policy, heads: Any, streams: int, blocked_latents: bool, compile: bool | None) -> None:
        self.heads = heads
        super().__init__(policy, streams, blocked_latents, compile)

    def _geometry(self, outputs: Outputs, turns: int) -> list[dict[str, np.ndarray]]:
        maps = self.heads.maps(outputs) if self.heads is not None and self.decode_geometry else {}
        return [{name: values[turn].cpu().numpy() for name, values in maps.items()} for turn in range(turns)]


def is_checkpoint(path: Path) -> bool:
    return path.is_file() or path.suffix == ".ckpt" or (path / LAST).exists()


def load_with_heads(path: Path, device: str | torch.device | None) -> tuple[Policy, Any]:
    """The policy, and GeoScaffold's heads if it is a checkpoint that has them."""
    if not is_checkpoint(path):
        return bundle.load_policy(path, default_device(device)), None
    from geoscaffold.training.learner import Learner
    from geoscaffold.training.merging import prepare

    learner, checkpoint = Learner.load(path)
    prepare(learner.to(default_device(device)), checkpoint)
    return learner.policy, dict(learner.supervision.items()).get("scaffold")


def fingerprint(path: Path) -> str:
    """A hash of the weights and settings, which stays the same when they are moved.

    A sharded checkpoint's own file stands for its shards, to which each save gives a new name.
    """
    return of_files(model_files(path)).digest


def trained_steps(path: Path) -> int | None:
    header = open_checkpoint(path)[HEADER] if is_checkpoint(path) else bundle.read_header(path)
    return header.get("training", {}).get("steps")


def model_files(path: Path) -> list[Path]:
    path = checkpoint_file(path)
    folder = path if is_checkpoint(path) else bundle.locate(path)
    return [path] if path.is_file() else bundle.own_files(folder, ".safetensors", ".json")


def describe(path: Path) -> dict[str, Any]:
    """What `check` prints."""
    if not is_checkpoint(path):
        header, summed = bundle.read_header(path), (path / bundle.CHECKSUMS).is_file()
        if faults := bundle.damaged_weights(path):
            return header | {"faults": faults}
        bundle.load_policy(path, torch.device("cpu"))
        unverified = f"It has no {bundle.CHECKSUMS}, so damage within its weights would not show."
        return header | {"notes": [] if summed else [unverified], "faults": []}
    checkpoint = read_checkpoint(path)
    header = {name: value for name, value in checkpoint[HEADER].items() if name != "backbone_files"}
    return header | {"steps": checkpoint["global_step"], "faults": damaged_files(path)}
