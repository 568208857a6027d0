"""95% intervals of a mean over seeds and over episodes that share scenes, and of the difference of two such means.

Seeds and scenes are both samples, and they are crossed: every seed is scored in every scene. The variance is that of
two-way random effects, scenes + seeds - their interaction, with the scenes' part from leaving each out in turn.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

METHOD = "95%; two-way random effects of seeds and scenes, with a jackknife over scenes and Student's t"


@dataclass(frozen=True)
class Sample:
    """One metric of one variant. Samples that are compared must have the same episodes."""

    values: np.ndarray  # (seeds,)
    without: np.ndarray  # (seeds, scenes): the value with that scene left out
    episodes: int

    @classmethod
    def of(cls, scores: np.ndarray, scenes: np.ndarray, weights: np.ndarray | None = None) -> "Sample":
        """From `(seeds, episodes)` scores, NaN where unknown, and each episode's scene counted from 0."""
        counted = np.isfinite(scores) * (1.0 if weights is None else weights)
        totals, sizes = (
            np.array([np.bincount(scenes, row) for row in table])
            for table in (np.nan_to_num(scores) * counted, counted)
        )
        total, size = totals.sum(1, keepdims=True), sizes.sum(1, keepdims=True)
        rest, whole = size - sizes, np.repeat(total / size, sizes.shape[1], axis=1)
        without = np.divide(total - totals, rest, out=whole, where=rest > 1e-12)
        return cls((total / size)[:, 0], without, scores.shape[1])


@dataclass(frozen=True)
class Estimate:
    mean: float
    low: float | None  # None with a single scene
    high: float | None


def mean(sample: Sample, rate: bool) -> Estimate:
    return _estimate([sample], rate, 0.0)


def difference(first: Sample, second: Sample, rate: bool, same_weights: bool = False) -> Estimate:
    """Seeds pair up only where both sides ran the `same_weights`. Runs that were trained apart count as independent."""
    if same_weights:
        parts = [Sample(first.values - second.values, first.without - second.without, first.episodes)]
    else:
        parts = [first, Sample(-second.values, -second.without, second.episodes)]
    return _estimate(parts, rate, -1.0 if rate else -math.inf)


def _estimate(parts: Sequence[Sample], rate: bool, least: float) -> Estimate:
    """Of the sum of `parts`, which share their scenes but not their seeds."""
    from scipy.special import stdtrit

    centre, scenes = float(sum(part.values.mean() for part in parts)), parts[0].without.shape[1]
    if scenes < 2:
        return Estimate(centre, None, None)
    variance = float((scenes - 1) * np.var(np.sum([part.without.mean(0) for part in parts], axis=0)))
    noise = variance**2 / (scenes - 1)  # of that variance, for Satterthwaite's degrees of freedom
    for part in parts:
        if (seeds := len(part.values)) > 1:
            between = float(part.values.var(ddof=1)) / seeds
            interaction = float((scenes - 1) * np.var(part.without - part.without.mean(0), axis=1).mean()) / (seeds - 1)
            variance += max(0.0, between - interaction)
            noise += between**2 / (seeds - 1)
    freedom = variance**2 / noise if noise > 1e-30 else math.inf
    fewest = min([scenes, *(len(part.values) for part in parts if len(part.values) > 1)]) - 1
    half = float(stdtrit(max(freedom, fewest), 0.975)) * math.sqrt(variance)
    if rate:  # the rule of three: episodes that all agree do not make a rate certain
        half = max(half, 3 / parts[0].episodes)
    return Estimate(centre, max(least, centre - half), min(1.0 if rate else math.inf, centre + half))
