"""95% intervals of a mean over episodes that share scenes."""

import math
from collections.abc import Sequence

import numpy as np

RESAMPLES = 2000
METHOD = "95%; bootstrap over scenes with Student's t, in Wilson's form for rates"


def interval(values: np.ndarray, scenes: Sequence[str] | np.ndarray, rate: bool) -> tuple[float, float] | None:
    """None for a single episode. With a single scene it speaks for that scene only.

    The percentiles of a bootstrap over a dozen scenes are too close together, and coincide when every episode
    succeeds. So the bootstrap gives only the variance, and the rest is Korn and Graubard's remedy: Student's t for the
    number of scenes, and a binomial interval at the effective number of episodes.
    """
    from scipy.special import stdtrit

    count = len(values)
    if count < 2:
        return None
    mean, variance = float(values.mean()), float(values.var()) / count
    scene = np.unique(scenes, return_inverse=True)[1]
    totals, sizes = np.bincount(scene, values), np.bincount(scene)
    groups = len(sizes)
    if groups > 1:
        random = np.random.default_rng(0)
        draws = (random.integers(groups, size=groups) for _ in range(RESAMPLES))
        means = [totals[draw].sum() / sizes[draw].sum() for draw in draws]
        variance = max(variance, float(np.var(means)) * groups / (groups - 1))
    t = float(stdtrit((groups if groups > 1 else count) - 1, 0.975))
    if not rate:
        return max(0.0, mean - t * math.sqrt(variance)), mean + t * math.sqrt(variance)
    spread = mean * (1 - mean)
    pull = t**2 * (variance / spread if variance > 1e-18 and spread > 0 else 1 / count)  # t^2 over the effective number
    centre, half = mean + pull / 2, math.sqrt(pull * max(spread, 0.0) + pull**2 / 4)
    return max(0.0, min(mean, (centre - half) / (1 + pull))), min(1.0, max(mean, (centre + half) / (1 + pull)))
