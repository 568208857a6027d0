"""The `study` command."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from geoscaffold.errors import InputError, refuse_without, require_positive
from geoscaffold.files import MANIFEST, read_manifest, taking_paths, write_json, write_text
from geoscaffold.outputs import Kind, Output, claim, exactly
from geoscaffold.provenance import Provenance, named
from geoscaffold.studies import tables
from geoscaffold.studies.compare import KIND, VERSION, Results, compare
from geoscaffold.studies.design import Design, read_design
from geoscaffold.studies.finished import mark
from geoscaffold.studies.plan import Cell, Job, Planner, script, unfinished, with_needs
from geoscaffold.studies.runner import Runner, visible_gpus
from geoscaffold.text import counted

RESULTS = "results.json"
TABLES = Kind(KIND, VERSION, exactly(r"table\.(md|tex|csv)", r"plot\.png", RESULTS))
READ = ("--episodes", "--scenes", "--gt", "--questions", "--videos")  # the options that name files to be read


@taking_paths
def study(
    *,
    config: Path,
    out: Path | None = None,
    changes: Annotated[Sequence[str], Parameter(name="--set", json_list=False)] = (),
    jobs: int | None = None,
    commands: bool = False,
    tables_only: bool = False,
    in_process: bool = False,
    overwrite: bool = False,
) -> Results | None:
    """Run a grid of variants, backbones and seeds, and compare them. Run it again to resume.

    Writes `table.md`, `table.csv`, `table.tex`, `plot.png` and `results.json` to `OUT/tables/NAME`. In Python it
    returns those results.

    Args:
        config: A study file, such as those in `configs/study/`.
        out: The folder for data, models, scores and tables. Studies that share it share their work. By default the
            file's `out`, or else `runs/studies`.
        changes: Change a setting of the file, as in `--set train.trainer.max_steps=500`. May be repeated.
        jobs: Most commands to run at once. By default one for each GPU, or 1.
        commands: Print the commands that are still to run, for a scheduler, and do nothing else.
        tables_only: Write the tables from the cells that are finished, and run nothing.
        in_process: Run the commands one by one in this process. It saves seconds each, but a crash ends the study.
        overwrite: Replace tables that hold cells which the study no longer has, as after an input has changed. No
            model or score is deleted.
    """
    require_positive(jobs=jobs)
    if commands:
        refuse_without("a study that is run, not --commands", tables_only=tables_only)
    if commands or tables_only:
        refuse_without("a study that is run", jobs=jobs, in_process=in_process)
    if in_process:
        refuse_without("separate processes, not --in-process", jobs=jobs)
    design = read_design(config, changes)
    design = replace(design, out=Path(out or design.out).absolute())
    try:
        cells = Planner(design, overwrite).cells()
    except InputError as error:
        raise InputError(f"{config}: {error}") from None
    todo = [] if tables_only else unfinished(cells)
    if commands:
        print(script(todo))
        return None
    gpus = visible_gpus() if any(job.gpus for job in todo) else []
    _check_runnable(design, todo, gpus, in_process)

    folder = design.out / "tables" / design.name
    with _claim(folder, cells, overwrite) as output:
        for job in with_needs(cell.job for cell in cells):
            if job.finished:
                mark(job.folder, job.inputs)
                if job.changed:  # its inputs are back, so it is the latest again
                    job.marker.touch()
        done = sum(cell.job.finished for cell in cells)
        print(f"{counted(len(cells), 'cell')}, {done:,} finished; {counted(len(todo), 'command')} to run.")
        failures = Runner(todo, design.out / "logs", gpus, jobs or max(1, len(gpus)), in_process).run()
        results = compare(design, cells, {job.folder: fault for job, fault in failures.items()})
        if not output.replacing or any(row["scores"] for row in results["rows"]):
            _write(output, design, results)
        else:
            print(f"No cell has a result, so the tables in {folder} are unchanged.")
    if results["missing"] and not tables_only:
        causes = "\n".join(dict.fromkeys(cell["cause"] for cell in results["missing"]))
        raise InputError(
            f"{len(results['missing']):,} of {counted(len(cells), 'cell')} failed. Run it again to retry.\n{causes}"
        )
    return results


def _check_runnable(design: Design, todo: Sequence[Job], gpus: Sequence[str], in_process: bool) -> None:
    most = max((job.gpus for job in todo), default=0)
    if design.gpus and most > len(gpus):
        raise InputError(
            f"This study needs {counted(most, 'GPU')} for a run, and this machine has {len(gpus)}. Print its commands "
            "with --commands, or use --set gpus=N. A recipe's data.global_batch is the same on any number."
        )
    if in_process and most > 1:
        raise InputError("--in-process cannot run a job on several GPUs, which takes a process for each.")
    for job in todo:
        for option, _, value in (argument.partition("=") for argument in job.arguments):
            made = any(Path(value).is_relative_to(need.folder) for need in job.needs)
            if option in READ and not made and not Path(value).exists():
                raise InputError(f"{value}: does not exist, but the study would give it to `{job.arguments[0]}`.")


def _claim(folder: Path, cells: Sequence[Cell], overwrite: bool) -> AbstractContextManager[Output]:
    """Tables may grow by more seeds or variants. Only `overwrite` lets them lose a result."""
    names = sorted({cell.job.folder.name for cell in cells})
    earlier = read_manifest(folder, KIND, VERSION)["cells"] if (folder / MANIFEST).exists() else []
    scores = cells[0].job.folder.parent
    lost = [name for name in set(earlier) - set(names) if (scores / name).exists()]
    if lost and (folder / RESULTS).exists() and not overwrite:
        changed = [*dict.fromkeys(name for job in with_needs(cell.job for cell in cells) for name in job.changed)]
        cause = f", since they were made with different {named(changed)}" if changed else ""
        raise InputError(
            f"{folder}: holds tables of {counted(len(lost), 'cell')} that this study no longer has{cause}. "
            "Give it another name with --set name=NAME, or pass --overwrite to replace them."
        )
    return claim(folder, TABLES, Provenance({"cells": names}), overwrite=True)


def _write(output: Output, design: Design, results: Results) -> None:
    from geoscaffold.studies.plot import plot

    folder, table = output.folder, tables.tabulate(design, results)
    output.write(folder / RESULTS, write_json, results)
    output.write(folder / "table.md", write_text, tables.as_markdown(table))
    output.write(folder / "table.tex", write_text, tables.as_latex(table))
    output.write(folder / "table.csv", write_text, tables.as_csv(design, results))
    output.write(folder / "plot.png", plot, design, results)
    print(f"\n{tables.as_text(table)}\nTables: {folder}")
