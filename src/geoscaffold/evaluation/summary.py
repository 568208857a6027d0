"""Totals of per-episode results, as `summary.json` and as a table."""

import platform
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from geoscaffold.data import trained_on
from geoscaffold.errors import InputError
from geoscaffold.evaluation.intervals import METHOD, interval
from geoscaffold.evaluation.measures import METRICS, OUTCOMES, tabulate
from geoscaffold.evaluation.results import VERSION, Row, write_totals
from geoscaffold.text import counted, printable

KIND = "summary"
TITLES = {"shuffled": "shuffled instructions", "blank": "blank frames"}


def means(rows: Sequence[Row]) -> dict[str, Any]:
    """Each metric is the mean over the episodes where it is known, or None if there are none."""
    values, known = tabulate(rows)
    columns = zip(METRICS, values.sum(0).tolist(), known.sum(0).tolist(), strict=True)
    return {"episodes": len(rows), **{name: total / count if count else None for name, total, count in columns}}


def means_by(column: str, rows: Sequence[Row]) -> dict[str, dict[str, Any]]:
    groups = defaultdict(list)
    for row in rows:
        groups[row[column] or "unknown"].append(row)
    return {name: means(groups[name]) for name in sorted(groups)}


def totals(rows: Sequence[Row]) -> dict[str, Any]:
    values, known = tabulate(rows)
    scenes = np.unique([row["scene"] for row in rows], return_inverse=True)[1]
    outcomes = Counter(row["outcome"] for row in rows)
    columns = zip(METRICS.items(), values.T, known.T, strict=True)
    return {
        **means(rows),
        "intervals": {name: interval(column[has], scenes[has], metric.rate) for (name, metric), column, has in columns},
        "counted": dict(zip(METRICS, known.sum(0).tolist(), strict=True)),
        "errors": outcomes["error"],
        "unreachable": outcomes["unreachable"],
        "outcomes": {name: outcomes[name] for name in OUTCOMES if outcomes[name]},
    }


def own_versions() -> dict[str, str]:
    return {"python": platform.python_version(), **{name: version(name) for name in ("geoscaffold", "numpy")}}


def write_scores(
    out: Path,
    rows: Sequence[Row],
    provenance: Mapping[str, Any],
    baselines: Mapping[str, Sequence[Row]],
    controls: Mapping[str, Sequence[Row]],
    overlap: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Write `episodes.jsonl` and `summary.json`, and return the summary."""
    summary = {
        "kind": KIND,
        "version": VERSION,
        **totals(rows),
        "scenes": len({row["scene"] for row in rows}),
        **({trained_on.KEY: overlap} if overlap else {}),
        "by_language": means_by("language", rows) if any(row["language"] for row in rows) else {},
        "baselines": {name: totals(others) for name, others in baselines.items()},
        "controls": {name: totals(others) for name, others in controls.items()},
        "provenance": {
            **provenance,
            "dtw": "exact",
            "intervals": METHOD,
            "versions": own_versions() | provenance["versions"],
        },
    }
    write_totals(out / "episodes.jsonl", ({key: row[key] for key in row if key != "poses"} for row in rows), summary)
    return summary


def runs(summary: Mapping[str, Any], name: str) -> list[tuple[str, Mapping[str, Any]]]:
    """The title and totals of each line of the score table."""
    others = {**summary["controls"], **summary["baselines"]}
    return [(name, summary), *((TITLES.get(run, run), scores) for run, scores in others.items())]


def shown(name: str, value: float | None) -> str:
    """Rates are percentages on screen."""
    return "-" if value is None else f"{100 * value:.1f}" if METRICS[name].rate else f"{value:.2f}"


def cautions(summary: Mapping[str, Any]) -> list[str]:
    """What a reader must know before quoting the score."""
    provenance, notes = summary["provenance"], []
    if trained_on.KEY in summary:
        notes.append(trained_on.statement(summary[trained_on.KEY]))
    if summary["episodes"] < provenance["episodes_available"]:
        notes.append(f"A subset: {summary['episodes']:,} of {provenance['episodes_available']:,} episodes.")
    if provenance["languages"]:
        notes.append(f"Only the episodes in {', '.join(provenance['languages'])}.")
    if summary["errors"]:
        notes.append(f"{counted(summary['errors'], 'episode')} ended in an error: scored 0, and left out of NE.")
    for run, scores in runs(summary, "")[1:]:
        if scores["errors"] > summary["errors"]:
            notes.append(f"With {run}, {counted(scores['errors'], 'episode')} ended in an error.")
    if summary["unreachable"]:
        notes.append(
            f"{counted(summary['unreachable'], 'episode')} had no route to the goal: failed, and left out of NE."
        )
    if summary["sr"] is not None and summary["counted"]["sr"] < summary["episodes"]:
        notes.append(f"Only {summary['counted']['sr']:,} episodes have a goal to be scored against.")
    if "scenes" not in provenance:
        notes.append("Without --scenes there are no geodesic distances, so no SR, SPL, NE, OS or SDTW.")
    if (summary["sr"] is not None or "scenes" not in provenance) and provenance["ground_truth_sha256"] is None:
        notes.append("No ground-truth file was found, so there is no nDTW. Name one with --gt.")
    if bare := provenance.get("scenes_without_navmesh"):
        notes.append(
            f"{bare:,} of {counted(summary['scenes'], 'scene')} had no .navmesh file, so one was built. "
            "Scores differ from those on a benchmark's own navmeshes."
        )
    if provenance.get("rig_differences"):
        notes.append(f"The rig is not the policy's own: {', '.join(provenance['rig_differences'])}.")
    return notes


def require_a_result(rows: Sequence[Row]) -> None:
    """A run in which no episode worked is an error, not a score of 0."""
    if len(errors := _errors(rows)) == len(rows):
        raise InputError(f"All {len(rows):,} episodes ended in an error. {errors[0]}")


def _errors(rows: Sequence[Row]) -> list[str]:
    return [f"Episode {row['episode_id']}: {row['error']}" for row in rows if row["error"] is not None]


def announce(summary: Mapping[str, Any], name: str, rows: Sequence[Row]) -> None:
    """Print the scores."""
    require_a_result(rows)
    table = [["", "SR, 95% interval", *(metric.title for metric in METRICS.values())]]
    for title, scores in runs(summary, name):
        bounds = " to ".join(shown("sr", bound) for bound in scores["intervals"]["sr"] or [None])
        table.append([title, bounds, *(shown(metric, scores[metric]) for metric in METRICS)])
    for line in table:
        line.append(line.pop(1))
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    print(f"{counted(summary['episodes'], 'episode')} in {counted(summary['scenes'], 'scene')}; rates in %")
    for title, *cells in table:
        print("  ".join([title.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]))
    if summary["outcomes"]:
        print("Outcomes:", ", ".join(f"{outcome} {count:,}" for outcome, count in summary["outcomes"].items()))
    for note in [*cautions(summary), *_errors(rows)[:3]]:
        print(printable(note))
