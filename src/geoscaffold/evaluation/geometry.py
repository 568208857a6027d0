"""Whether the query states hold geometry: what the heads decode on held-out walks, beside the mean training map."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from geoscaffold.data.loading import Draw
from geoscaffold.data.windows import NavigationData, Windows
from geoscaffold.errors import InputError
from geoscaffold.methods.scaffold.tokenizer import DepthVQVAE, depth_errors, normalise
from geoscaffold.training.learner import Learner
from geoscaffold.window import Batch

BATCH = 16


@torch.no_grad()
def score_geometry(checkpoint: Path, train: Path, held_out: Path, windows: int = 1024) -> dict[str, dict[str, float]]:
    """For depth the mean relative error, and for each mask the mean squared error of its probabilities.

    The mean map is the best constant guess by squared error, so it is a fair one to beat.
    """
    learner, _ = Learner.load(checkpoint)
    if "scaffold" not in learner.supervision:
        raise InputError(f"{checkpoint}: was trained without reconstruction, so it has no heads.")
    heads = learner.supervision["scaffold"]
    data = NavigationData([train], [held_out])
    data.open(learner.policy.settings.dialogue, heads.settings.target_sizes)
    seen = list(_sample(data.train_set, windows))
    mean_maps = {name: _mean_map(name, torch.cat([_known(b, name) for b in seen])) for name in seen[0].targets}

    errors: dict[str, dict[str, list[Tensor]]] = defaultdict(lambda: defaultdict(list))
    codes: set[int] = set()
    for batch in _sample(data.val_set, windows):
        for name, decoded in heads.maps(learner.policy(batch)).items():
            target = _known(batch, name)
            errors[name]["queries"].append(_error(name, decoded[batch.known[name]], target))
            errors[name]["mean_map"].append(_error(name, mean_maps[name], target))
            if name == "depth" and isinstance(heads.tokenizer, DepthVQVAE):
                depth = normalise(target)
                errors[name]["tokenizer"].append(depth_errors(heads.tokenizer(depth)[0], depth)["relative_error"])
                codes.update(heads.tokenizer.codes(depth).unique().tolist())
    scores = {
        name: {by: float(torch.cat(parts).mean()) for by, parts in found.items()} for name, found in errors.items()
    }
    if codes:
        scores["depth"]["codes_in_use"] = len(codes) / heads.tokenizer.channels
    return scores


def _sample(windows: Windows, count: int) -> Iterator[Batch]:
    chosen = np.random.default_rng(0).permutation(windows.sizes[0])[:count].tolist()
    for first in range(0, len(chosen), BATCH):
        yield windows[[Draw(0, sample, None, True) for sample in chosen[first : first + BATCH]]]


def _known(batch: Batch, name: str) -> Tensor:
    return batch.targets[name][batch.known[name]].float()


def _mean_map(name: str, maps: Tensor) -> Tensor:
    return maps.sum(0) / ((maps > 0).sum(0).clamp(min=1) if name == "depth" else len(maps))


def _error(name: str, predicted: Tensor, target: Tensor) -> Tensor:
    if name == "depth":
        return depth_errors(normalise(predicted), normalise(target))["relative_error"]
    return (predicted - target).square().mean((1, 2))
