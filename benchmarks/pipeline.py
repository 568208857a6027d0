"""The other commands, each at one size and at ten times that."""

import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path

from benchmarks.bench import Bench, Case, Row, command, timed
from geoscaffold.data.windows import NavigationData
from geoscaffold.methods.scaffold.heads import ScaffoldSettings
from geoscaffold.schedule import DialogueSettings

FIRST_ACTION = """
import sys, numpy, geoscaffold
navigator = geoscaffold.Navigator.load(sys.argv[1], "cpu")
navigator.reset("Stop.")
navigator.act(numpy.zeros((480, 640, 3), numpy.uint8))
"""


def stage_one(bench: Bench) -> Iterator[Row]:
    _ = bench.tokenizer  # so that neither size pays for imports
    for steps in (3, 30):
        yield Row(f"{steps} steps of 16 maps", "s", timed(bench.stage_one, steps))


def collect_and_annotate(bench: Bench) -> Iterator[Row]:
    world, alone = bench.scratch(), ("--workers", 1)
    sizes = ("--train-houses", 4, "--unseen-houses", 1, "--episodes-per-house", 10)
    command("houses", "--out", world, *sizes, "--tours", 0, "--grounding-questions", 0, *alone)
    place = ("--episodes", world / "train/train.json.gz", "--scenes", world / "scenes", *alone)
    for episodes in (4, 40):
        collect, bare = partial(command, "collect", *place, "--rig", "small", "--limit", episodes), bench.scratch()
        yield Row(f"collect {episodes} episodes at 64x48", "s", timed(collect, "--out", bench.scratch()))
        collect("--out", bare, "--no-targets")
        yield Row(f"annotate {episodes} episodes by replay", "s", timed(command, "annotate", bare, *place))


def loader(bench: Bench) -> Iterator[Row]:
    """In one process, with every target."""
    data = NavigationData([bench.store], batch_size=2, workers=0)
    data.open(DialogueSettings(), ScaffoldSettings().target_sizes)
    for batches in (5, 50):
        counts: list[int] = []
        seconds = timed(counts.extend, (len(batch.frames) for batch in islice(data.train_dataloader(), batches)))
        yield Row(f"{2 * batches} windows at 640x480", "frames/s", sum(counts) / seconds)


def export_and_start(bench: Bench) -> Iterator[Row]:
    for command_line in (["--help"], ["fit", "--help"], ["evaluate", "--help"]):
        yield Row(f"geoscaffold {' '.join(command_line)}", "s", timed(_python, "-m", "geoscaffold", *command_line))
    for layers in (3, 30):
        run = bench.fit(
            *("--config", "configs/baseline.yaml", "--config", "configs/hardware/cpu.yaml", "--data.batch_size", 1),
            *("--model.backbone.width", 256, "--model.backbone.layers", layers),
            *("--trainer.max_steps", 1, "--trainer.callbacks", "[]"),
        )
        yield Row(f"export {layers} layers", "s", timed(command, "export", run, "--out", run / "export"))
        yield Row(
            f"new process to first action, {layers} layers", "s", timed(_python, "-c", FIRST_ACTION, run / "export")
        )


def _python(*arguments: str | Path) -> None:
    subprocess.run([sys.executable, "-P", *arguments], check=True, stdout=subprocess.DEVNULL)


CASES: dict[str, Case] = {
    "pipeline/loader": loader,
    "pipeline/stage-one": stage_one,
    "pipeline/collect-annotate": collect_and_annotate,
    "pipeline/export-start-up": export_and_start,
}
