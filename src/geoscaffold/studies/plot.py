"""The picture of a study: each row's headline score with its seeds, and beside it the paired differences."""

import textwrap
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from geoscaffold.files import atomic
from geoscaffold.studies.compare import Results
from geoscaffold.studies.design import Benchmark, Design
from geoscaffold.studies.tables import row_name

INK, FAINT = "#1f5f99", "#777777"
STYLE = {"text.parse_math": False, "text.usetex": False, "axes.spines.top": False, "axes.spines.right": False}
MOST_INCHES = 200


def plot(path: Path, design: Design, results: Results) -> None:
    """Only what was measured, and no published figure."""
    rows, benchmarks = results["rows"], design.benchmarks
    compared = any(row["against"] for row in rows)
    height = min(MOST_INCHES, 0.6 + len(benchmarks) * (1.1 + 0.38 * len(rows)))
    with rc_context(STYLE), warnings.catch_warnings(), atomic(path) as scratch:  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing from font|Matplotlib currently does not support")
        figure = Figure(figsize=(10, height), layout="constrained")
        figure.suptitle(_wrapped(design.title, 100))
        panels = figure.subplots(len(benchmarks), 1 + compared, sharey=True, squeeze=False)
        for benchmark, (left, *right) in zip(benchmarks, panels, strict=True):
            left.set_yticks(range(len(rows)), [_wrapped(row_name(row), 40) for row in rows])
            left.set_ylim(len(rows) - 0.5, -0.5)
            _draw(benchmark, rows, left, right[0] if right else None)
        figure.savefig(scratch, format="png", dpi=130)


def _draw(benchmark: Benchmark, rows: list[dict[str, Any]], scores: Axes, changes: Axes | None) -> None:
    metric = benchmark.task.metrics[benchmark.headline]
    scale, unit = (100, " (%)") if metric.rate else (1, "")
    scores.set_title(_wrapped(benchmark.label, 45), fontsize=10)
    scores.set_xlabel(f"{metric.title}{unit}, with its 95% interval; | marks a seed")
    for place, row in enumerate(rows):
        found = row["scores"].get(benchmark.name, {}).get("metrics", {}).get(benchmark.headline)
        if not found:
            scores.text(0.02, place, "no result", color=FAINT, va="center", transform=scores.get_yaxis_transform())
            continue
        seeds = [scale * value for value in found["by_seed"]]
        scores.plot(seeds, [place] * len(seeds), "|", color=FAINT, markersize=13)
        _mark(scores, place, found, scale)
        if changes and found["difference"]:
            _mark(changes, place, found["difference"], scale)
    if changes:
        references = {row["against"] for row in rows if row["against"]}
        against = f"“{references.pop()}”" if len(references) == 1 else "the row that each is set against"
        changes.set_title(_wrapped(f"Difference from {against}", 45), fontsize=10)
        changes.set_xlabel(f"Δ{metric.title}{' (points)' * metric.rate}, with its 95% interval")
        changes.axvline(0, color=FAINT, linewidth=0.8)


def _mark(axes: Axes, place: int, estimate: Mapping[str, Any], scale: float) -> None:
    if estimate["low"] is not None:
        axes.plot([scale * estimate["low"], scale * estimate["high"]], [place, place], color=INK)
    axes.plot(scale * estimate["mean"], place, "o", color=INK)


def _wrapped(text: str, width: int) -> str:
    return textwrap.fill(text, width, max_lines=2, placeholder="…")
