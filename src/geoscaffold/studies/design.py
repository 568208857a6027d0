"""A study file, read and checked."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from geoscaffold.cli.yamlfiles import Tree, assignment, existing, listed, merge, read_extended
from geoscaffold.errors import InputError, choose, unknown
from geoscaffold.studies.scores import NAVIGATION, QUESTIONS, Task

MAX_CELLS = 10_000
NAME = re.compile(r"\w[\w-]{0,79}", re.ASCII)
TEXT = str | int | float
STUDY = {
    **dict.fromkeys(["name", "title", "note", "out", "against"], TEXT),
    **dict.fromkeys(["inputs", "train", "evaluate", "answer", "benchmarks", "variants", "published"], dict),
    **dict.fromkeys(["backbones", "rows", "columns"], list | str),
    "seeds": list | int,
    "gpus": int,
}
VARIANT = {
    **dict.fromkeys(["label", "like", "against", "agent"], TEXT),
    **dict.fromkeys(["train", "evaluate", "answer"], dict),
    "config": list | str,
    "seeds": list | int,
    "untrained": bool,
}
BENCHMARK = {"label": TEXT, "headline": TEXT, "metrics": list | str}  # the rest are its command's options


@dataclass(frozen=True)
class Variant:
    name: str
    label: str
    configs: list[str]  # the recipe, then its overlays
    agent: str | None  # in place of anything to train
    untrained: bool
    seeds: list[int]
    options: dict[str, Tree]  # for `train`, `evaluate` and `answer`
    against: str | None


@dataclass(frozen=True)
class Benchmark:
    name: str
    label: str
    task: Task
    metrics: list[str]
    headline: str  # the metric whose differences the tables and the plot show
    options: Tree


@dataclass(frozen=True)
class Published:
    """Figures that were not measured by the study."""

    source: str
    rows: list[tuple[str, dict[str, dict[str, float]]]]  # label, then benchmark and metric to the figure as printed


@dataclass(frozen=True)
class Design:
    name: str
    title: str
    note: str
    out: Path
    gpus: int | None
    backbones: list[str | None]  # None is the recipe's own
    inputs: dict[str, Tree]
    configs: list[str]  # for every variant, between its recipe and its overlays
    variants: list[Variant]  # the rows
    defined: dict[str, Callable[[], Variant]]  # each is checked only if it is used
    benchmarks: list[Benchmark]
    published: Published | None


def read_design(path: Path, assignments: Sequence[str] = ()) -> Design:
    tree = merge(read_extended(existing(path)), *map(assignment, assignments))
    try:
        return _design({"name": re.sub(r"[^\w-]|^\W", "_", path.stem, flags=re.ASCII)} | _checked(tree, STUDY))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _design(tree: Tree) -> Design:
    configs = tree.get("train", {}).pop("config", None)
    defined, benchmarks = _named(tree, "variants"), _named(tree, "benchmarks")
    rows, columns = _chosen(tree, "rows", defined, "variant"), _chosen(tree, "columns", benchmarks, "benchmark")
    if tree.get("gpus", 0) < 0:
        raise InputError("gpus cannot be negative.")
    design = Design(
        name=_name(tree["name"]),
        title=str(tree.get("title", tree["name"])),
        note=str(tree.get("note", "")),
        out=Path(str(tree.get("out", "runs/studies"))),
        gpus=tree.get("gpus"),
        backbones=[*dict.fromkeys(map(str, listed(tree.get("backbones"))))] or [None],
        inputs=_named(tree, "inputs"),
        configs=[*map(str, listed(configs))],
        variants=[_variant(name, defined, rows, tree) for name in rows],
        defined={name: partial(_variant, name, defined, rows, tree) for name in defined},
        benchmarks=[_benchmark(name, benchmarks[name]) for name in columns],
        published=_published(tree["published"], benchmarks) if "published" in tree else None,
    )
    if sum(len(variant.seeds) for variant in design.variants) * len(design.backbones) * len(columns) > MAX_CELLS:
        raise InputError(f"has more than the limit of {MAX_CELLS:,} cells.")
    return design


def _variant(name: str, defined: dict[str, Tree], rows: list[str], study: Tree) -> Variant:
    tree = _inherited(name, defined, ())
    if bool(tree["config"]) == ("agent" in tree) or ("agent" in tree and tree.keys() & {"train", "untrained"}):
        raise InputError(f"variants.{name} needs either a `config` to train, or an `agent` with nothing to train.")
    against = str(tree.get("against", study.get("against", rows[0])))
    choose("variant", against, defined)
    seeds = listed(tree.get("seeds", study.get("seeds", 0)))
    if not seeds or any(type(seed) is not int or not 0 <= seed < 2**32 for seed in seeds):
        raise InputError(f"seeds must be a list of whole numbers from 0, not {seeds}.")
    return Variant(
        name=name,
        label=str(tree.get("label", name)),
        configs=[*map(str, tree["config"])],
        agent=str(tree["agent"]) if "agent" in tree else None,
        untrained=tree.get("untrained", False),
        seeds=[*dict.fromkeys(seeds)],
        options={key: merge(study.get(key, {}), tree.get(key, {})) for key in ("train", "evaluate", "answer")},
        against=next((other for other in (against, rows[0]) if other in rows), None) if against != name else None,
    )


def _inherited(name: str, defined: dict[str, Tree], inside: tuple[str, ...]) -> Tree:
    """A variant with the settings of the one that it is `like`, and that one's configs before its own."""
    if name in inside:
        raise InputError(f"variants.{name} is like itself.")
    own = _checked(choose("variant", name, defined), VARIANT, f"variants.{name}.")
    if "config" in own.get("train", {}):
        raise InputError(f"variants.{name}: `config` belongs beside `train`, not in it.")
    base = _inherited(str(own["like"]), defined, (*inside, name)) if "like" in own else {"config": []}
    passed_on = {key: value for key, value in base.items() if key not in ("label", "against")}
    return merge(passed_on, own, {"config": base["config"] + listed(own.get("config"))})


def _benchmark(name: str, tree: Tree) -> Benchmark:
    options = {key: value for key, value in tree.items() if key not in BENCHMARK}
    tree = _checked({key: tree.get(key) for key in BENCHMARK}, BENCHMARK, f"benchmarks.{name}.")
    if ("episodes" in options) == ("questions" in options):
        raise InputError(f"benchmarks.{name} needs either `episodes` and `scenes`, or `questions` and `videos`.")
    task = NAVIGATION if "episodes" in options else QUESTIONS
    metrics = [*map(str, listed(tree.get("metrics")))] or list(task.usual)
    headline = str(tree.get("headline") or (task.headline if task.headline in metrics else metrics[0]))
    metrics = [*dict.fromkeys([*metrics, headline])]
    for metric in metrics:
        choose("metric", metric, task.metrics)
    return Benchmark(name, str(tree.get("label") or name), task, metrics, headline, options)


def _published(tree: Tree, benchmarks: dict[str, Tree]) -> Published:
    tree = _checked(tree, {"source": TEXT, "rows": list}, "published.")
    if "source" not in tree:
        raise InputError("published needs a `source`, to label its figures with.")
    rows = []
    for row in tree.get("rows", []):
        if not isinstance(row, dict) or "label" not in row:
            raise InputError("each of published.rows needs a `label`.")
        row = _checked(row, {"label": TEXT, **dict.fromkeys(benchmarks, dict)}, "published.rows.")
        label = str(row.pop("label"))
        for name, figures in row.items():
            kinds = dict.fromkeys(_benchmark(name, benchmarks[name]).task.metrics, int | float)
            row[name] = _checked(figures, kinds, f"published.rows.{name}.")
        rows.append((label, row))
    return Published(str(tree["source"]), rows)


def _checked(tree: Tree, kinds: dict[str, Any], prefix: str = "") -> Tree:
    """Without the keys that are null, which is how a file takes back what it extends."""
    for key, value in tree.items():
        if key not in kinds:
            raise unknown(f"setting in {prefix[:-1]}" if prefix else "setting", key, kinds)
        if isinstance(value, bool) and kinds[key] is not bool:
            raise InputError(f"{prefix}{key} cannot be {value}. If it is a word such as no or off, put it in quotes.")
        if value is not None and not isinstance(value, kinds[key]):
            raise InputError(f"{prefix}{key} cannot be {repr(value)[:80]}.")
    return {key: value for key, value in tree.items() if value is not None}


def _named(tree: Tree, section: str) -> dict[str, Tree]:
    entries = tree.get(section, {})
    return _checked(entries, dict.fromkeys(map(_name, entries), dict), f"{section}.")


def _chosen(tree: Tree, key: str, defined: Iterable[str], kind: str) -> list[str]:
    names = [*dict.fromkeys(map(str, listed(tree.get(key)) or defined))]
    if not names:
        raise InputError(f"has no {kind}s.")
    return [choose(kind, name, {known: known for known in defined}) for name in names]


def _name(name: Any) -> str:
    if not NAME.fullmatch(str(name)):
        raise InputError(f"the name {name!r} may hold only letters, digits, - and _. Free text belongs in a `label`.")
    return str(name)
