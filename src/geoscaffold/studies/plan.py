"""From a design to the commands that carry it out.

A job's folder is named by a hash of the settings that decide its result. So cells and studies that need the same data,
tokenizer or policy share it, and a changed setting can never be taken for finished. Once the job of that name has
finished with other inputs, the name gets a further hash, of those that are there now.
"""

import hashlib
import json
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from cyclopts import CycloptsError

from geoscaffold.cli import parser
from geoscaffold.cli.yamlfiles import Tree, flatten, listed, locate, merge, read_yaml
from geoscaffold.errors import InputError, choose
from geoscaffold.studies import finished
from geoscaffold.studies.design import Benchmark, Design, Variant
from geoscaffold.studies.finished import FINISHED, Folders, Inputs, Reading
from geoscaffold.training.identity import decides_result

REFERENCE = re.compile(r"\$\{([^}]*)\}")
INPUT_FOLDERS = {"houses": "data", "collect": "data", "annotate": "data", "fit": "models"}
EXPORT = {"class_path": "geoscaffold.callbacks.export.ExportAtEnd"}
UNTRAINED = {
    "trainer.max_steps": 0,
    "trainer.callbacks": [{"class_path": "geoscaffold.studies.untrained.SaveUntrained"}, EXPORT],
}
# These options of the other commands say where or how fast a result is computed.
EXECUTION = {"workers", "streams", "device", "compile", "habitat_python", "habitat_gpu", "habitat_timeout"}
# All that the first release left out of the name of a `fit`. Its folders keep their names.
FIRST_EXECUTION = {
    *("out", "data.workers", "model.checkpointing", "checkpoint.every_minutes", "trainer.enable_progress_bar"),
}


@dataclass(frozen=True, eq=False)
class Job:
    folder: Path
    arguments: list[str]  # of `geoscaffold`
    needs: list["Job"]
    gpus: int  # where there are any
    configs: dict[str, Tree] = field(repr=False)  # as they read when the job was named
    readings: list[Reading] = field(repr=False)  # its own and those of all the jobs before it
    inputs: Inputs = field(repr=False)  # those of them that were there when it was named
    changed: list[str]  # the inputs for which a finished job of the same settings is passed over

    @property
    def marker(self) -> Path:
        return self.folder / FINISHED

    @property
    def finished(self) -> bool:
        return self.marker.exists()

    @property
    def line(self) -> str:
        marking = shlex.join(["printf", "%s", finished.mark_text(self.inputs)])
        return f"{shlex.join(['geoscaffold', *self.arguments])} && {marking} > {shlex.quote(str(self.marker))}"

    def read_inputs(self) -> Inputs:
        """As they are now."""
        return _gathered(self.readings, partial(finished.read, root=self.folder.parent.parent))


@dataclass(frozen=True)
class Cell:
    variant: Variant
    backbone: str | None
    seed: int
    benchmark: Benchmark
    agent: str  # cells with the same one share their weights
    job: Job


class _Repeat(NamedTuple):
    """Which of a variant's runs is meant."""

    backbone: str | None
    seed: int


def unfinished(cells: Sequence[Cell]) -> list[Job]:
    """The jobs still to run, each after those that it needs. What only finished jobs need is not made again."""
    return with_needs((cell.job for cell in cells), lambda job: not job.finished)


def with_needs(jobs: Iterable[Job], wanted: Callable[[Job], bool] = lambda job: True) -> list[Job]:
    """Each after those that it needs."""
    ordered: dict[Job, None] = {}

    def visit(job: Job) -> None:
        if job not in ordered and wanted(job):
            for need in job.needs:
                visit(need)
            ordered[job] = None

    for job in jobs:
        visit(job)
    return list(ordered)


def script(jobs: Sequence[Job]) -> str:
    """A shell script, in stages whose lines may run at the same time."""
    stages: dict[Job, int] = {}
    for job in jobs:
        stages[job] = 1 + max((stages.get(need, 0) for need in job.needs), default=0)
    lines = []
    for number in sorted(set(stages.values())):
        lines.append(f"# Stage {number}: these may run at once{', after the stage before' * (number > 1)}.")
        lines += [f"{job.line}  # GPUs: {job.gpus}" for job in jobs if stages[job] == number]
    return "\n".join(lines or ["# Nothing is left to run."])


class Planner:
    def __init__(self, design: Design, overwrite: bool = False) -> None:
        self.design, self.root = design, design.out.absolute()
        self._folders, self._read = Folders(self.root, overwrite), cache(partial(finished.read, root=self.root))
        self.one_gpu = int(design.gpus != 0)
        self.all_gpus = design.gpus or self.one_gpu
        self._jobs: dict[str, Job] = {}  # by the name that their settings give
        self._checked: set[str] = set()
        self._configs: dict[str, Tree] = {}
        self._named: dict[tuple[str, _Repeat], Job | None] = {}  # None while it is being planned

    def cells(self) -> list[Cell]:
        """Seed by seed, so that a study cut short has whole comparisons."""
        cells = [cell for variant in self.design.variants for cell in self._cells(variant)]
        return sorted(cells, key=lambda cell: cell.variant.seeds.index(cell.seed))

    def _cells(self, variant: Variant) -> Iterator[Cell]:
        for backbone in [None] if variant.agent else self.design.backbones:
            for seed in variant.seeds[:1] if variant.agent else variant.seeds:
                repeat = _Repeat(backbone, seed)
                if variant.agent:
                    needs: list[Job] = []
                    agent, slug = self._filled(variant.agent, repeat, needs), variant.name
                else:
                    needs = [self._policy(variant, repeat)]
                    agent, slug = str(needs[0].folder / "export"), needs[0].folder.name.rpartition("-")[0]
                for benchmark in self.design.benchmarks:
                    command = benchmark.task.command
                    options = merge(benchmark.options, variant.options[command])
                    name = f"scores/{slug}_{benchmark.name}"
                    job = self._job(name, [command, agent], options, repeat, needs, self.one_gpu)
                    yield Cell(variant, backbone, seed, benchmark, agent, job)

    def _policy(self, variant: Variant, repeat: _Repeat) -> Job:
        backbone, seed = repeat
        recipe, *overlays = variant.configs
        chosen = [] if backbone is None else [_backbone_config(backbone)]
        configs = [recipe, *chosen, *self.design.configs, *overlays]
        options = flatten(variant.options["train"])
        if "seed_everything" in options:
            raise InputError("train.seed_everything is set by the study. Use `seeds`.")
        gpus = self.one_gpu if variant.untrained else self.all_gpus
        options = {"trainer.devices": max(1, gpus), **options, "seed_everything": seed}
        if variant.untrained:
            options |= UNTRAINED
        elif EXPORT["class_path"] not in json.dumps(self._merged(configs, options).get("trainer.callbacks")):
            options["trainer.callbacks+"] = [*listed(options.get("trainer.callbacks+")), EXPORT]
        words = [Path(config).stem for config in (recipe, *overlays, *chosen)] + ["untrained"] * variant.untrained
        return self._job(f"models/{'_'.join(words)[:100]}_seed{seed}", ["fit"], options, repeat, [], gpus, configs)

    def _referred(self, name: str, repeat: _Repeat) -> Job:
        """The job behind `${name}`: an input, or else a variant's run."""
        choose("input or variant", name, {**self.design.defined, **self.design.inputs})
        if job := self._named.get((name, repeat)):
            return job
        is_input = name in self.design.inputs
        if (name, repeat) in self._named:
            raise InputError(f"{'inputs' if is_input else 'variants'}.{name} is made from itself.")
        self._named[name, repeat] = None
        if is_input:
            job = self._input(name, repeat)
        elif (variant := self.design.defined[name]()).agent:
            raise InputError(f"${{{name}}} stands for a training run, but variants.{name} is an `agent`.")
        else:
            job = self._policy(variant, repeat)
        self._named[name, repeat] = job
        return job

    def _input(self, name: str, repeat: _Repeat) -> Job:
        options = dict(self.design.inputs[name])
        command = str(options.pop("command", None))
        folder = choose(f"command of inputs.{name}", command, INPUT_FOLDERS)
        options.pop("replaces", None)
        words, configs, gpus = [command], [], self.one_gpu * (command != "houses")
        needs: list[Job] = []
        if command == "fit":
            configs = [*map(str, listed(options.pop("config", None)))]
            options = {"trainer.devices": 1, **flatten(options)}
        elif command == "annotate":
            if not isinstance(data := options.pop("data", None), str):
                raise InputError(f"inputs.{name} needs `data`, the trajectories to annotate.")
            words, gpus = [command, self._filled(data, repeat, needs)], self.all_gpus
        elif command == "collect" and options.get("policy"):
            options, gpus = {"workers": max(1, self.all_gpus), **options}, self.all_gpus
        return self._job(f"{folder}/{name}", words, options, repeat, needs, gpus, configs)

    def _job(
        self,
        slug: str,
        command: list[str],
        options: Tree,
        repeat: _Repeat,
        needs: list[Job],
        gpus: int,
        configs: Sequence[str] = (),
    ) -> Job:
        if owned := sorted(options.keys() & {"out", "overwrite", "shard", "ckpt_path"}):
            raise InputError(f"`{owned[0]}` cannot be given to `{command[0]}` in a study, which manages the folders.")
        fit, needs = command[0] == "fit", list(needs)
        if fit:
            options = options | self._replacements(self._merged(configs, options))
        else:
            options = {key.replace("-", "_"): value for key, value in options.items() if value is not None}
        options = self._filled(options, repeat, needs)
        layers = [*(flatten(self._config(config)) for config in configs), options]
        name = f"{slug}-{self._hash(command, layers, decides_result if fit else lambda key: key not in EXECUTION)}"
        if name not in self._jobs:
            own = finished.readings(command, self._merged(configs, options))
            readings = [*dict.fromkeys([*own, *(reading for need in needs for reading in need.readings)])]
            # What an unfinished job has left so far is nobody's input yet.
            coming = [json.dumps(str(need.folder))[1:-1] for need in with_needs(needs) if not need.finished]
            inputs = _gathered([r for r in readings if not any(folder in r for folder in coming)], self._read)
            first = f"{slug}-{self._hash(command, layers, lambda key: key not in FIRST_EXECUTION)}" if fit else name
            folder, changed = self._folders.choose([name, first], inputs)
            given = [part for config in configs for part in ("--config", config)]
            arguments = [*command, *given, *_flags(options | {"out": str(folder)}, fit)]
            if not fit and (asked := json.dumps([command[0], options])) not in self._checked:
                _check(arguments)
                self._checked.add(asked)
            read = {config: self._config(config) for config in configs}
            self._jobs[name] = Job(folder, arguments, [*dict.fromkeys(needs)], gpus, read, readings, inputs, changed)
        return self._jobs[name]

    def _hash(self, command: list[str], layers: Sequence[Tree], decides: Callable[[str], bool]) -> str:
        deciding = [{key: value for key, value in layer.items() if decides(key)} for layer in layers]
        # Without the root, so that a study's folder can be moved.
        identity = json.dumps([command, deciding], sort_keys=True).replace(json.dumps(f"{self.root}/")[1:-1], "")
        return hashlib.sha256(identity.encode()).hexdigest()[:10]

    def _config(self, path: str) -> Tree:
        if path not in self._configs:
            self._configs[path] = read_yaml(locate(path))
        return self._configs[path]

    def _merged(self, configs: Sequence[str], options: Tree) -> Tree:
        settings = flatten(merge(*map(self._config, configs)))
        kept = {key: value for key, value in settings.items() if not any(key.startswith(f"{o}.") for o in options)}
        return kept | options

    def _replacements(self, settings: Tree) -> Tree:
        """The settings that name a path which an input `replaces`, with that input in its place."""
        inputs = self.design.inputs.items()
        paths = {str(tree["replaces"]): f"${{{name}}}" for name, tree in inputs if tree.get("replaces")}
        replaced = _with_texts(settings, lambda text: paths.get(text, text))
        return {key: value for key, value in replaced.items() if key != "out" and value != settings[key]}

    def _filled(self, value: Any, repeat: _Repeat, needs: list[Job]) -> Any:
        """With each `${name}` made a folder, and that folder's job added to `needs`."""

        def folder(found: re.Match[str]) -> str:
            needs.append(self._referred(found[1], repeat))
            return str(needs[-1].folder)

        return _with_texts(value, partial(REFERENCE.sub, folder))


def _with_texts(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: _with_texts(inner, change) for key, inner in value.items()}
    if isinstance(value, list):
        return [_with_texts(inner, change) for inner in value]
    return change(value) if isinstance(value, str) else value


def _gathered(readings: Sequence[Reading], read: Callable[[Reading], Inputs]) -> Inputs:
    return {name: content for reading in readings for name, content in read(reading).items()}


def _backbone_config(backbone: str) -> str:
    if backbone.lower().endswith((".yaml", ".yml")):
        return backbone
    shipped = locate("configs/__init__.py").parent / "backbone"
    names = [path.stem for folder in (shipped, Path("configs/backbone")) for path in folder.glob("*.yaml")]
    return choose("backbone", backbone, {name: f"configs/backbone/{name}.yaml" for name in names})


def _flags(options: Tree, fit: bool) -> Iterator[str]:
    for key, value in options.items():
        name = key if fit else key.replace("_", "-")
        if isinstance(value, bool) and not fit:
            yield f"--{name}" if value else f"--no-{name}"
            continue
        for item in [value] if fit else listed(value):
            yield f"--{name}={item if isinstance(item, str) else json.dumps(item, ensure_ascii=False)}"


def _check(arguments: list[str]) -> None:
    """A mistyped option of an evaluation shows now, not after the training."""
    name, *rest = arguments
    try:
        parser(name).parse_args(rest, exit_on_error=False, print_error=False)
    except CycloptsError as error:
        raise InputError(f"the options for `{name}` are wrong. {error}") from None
