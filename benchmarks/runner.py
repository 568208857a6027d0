"""Runs the cases and prints a Markdown table. A case is a function that yields `Row`s, named in `CASES`."""

import logging
import platform
import subprocess
import sys
import time
import traceback
import warnings
from argparse import Namespace
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from benchmarks import navigation, pipeline, training, veme
from benchmarks.bench import GPU, Bench, Case, Row, free_memory
from geoscaffold.errors import unknown
from geoscaffold.files import write_json

BACKBONES = navigation.BACKBONES | training.BACKBONES
# The targets first, in case time runs out.
CASES: dict[str, Case] = {
    **{name: case for name, case in BACKBONES.items() if "qwen3" in name},
    **training.VARIANTS,
    **BACKBONES,
    **pipeline.CASES,
    **navigation.VARIANTS,
    **veme.CASES,
    "navigate/real-weights": navigation.real_smolvlm,
}
PRIMING_SECONDS = 150


def main(options: Namespace) -> None:
    for word in (word for word in options.only if not any(word in name for name in CASES)):
        sys.exit(f"error: {unknown('case', word, CASES)}")
    names = [name for name in CASES if not options.only or any(word in name for word in options.only)]
    if options.list:
        print("\n".join(names))
        return
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    deadline, narrow = time.monotonic() + 60 * options.minutes, options.narrow or not GPU
    if not GPU:
        torch.set_num_threads(1)
    elif not (options.prime or narrow):
        _prime([name for name in names if name in BACKBONES])

    method = _method(narrow)
    print(f"{method}\n\n| Case | Measure | Unit | Ours | Stock | Gain |\n|---|---|---|--:|--:|--:|")
    rows, failed, late = [], [], []
    with TemporaryDirectory() as folder:
        bench = Bench(Path(folder), narrow, GPU or options.compile, shallow=options.prime)
        for name in names:
            if time.monotonic() > deadline:
                late.append(name)
                continue
            try:
                for row in CASES[name](bench):
                    print(_line(name, row), flush=True)
                    rows.append({"case": name, **row._asdict(), "gain": row.gain})
            except Exception:  # the other cases still say something
                traceback.print_exc()
                failed.append(name)
            torch.compiler.reset()
            free_memory()
    if options.json:
        write_json(options.json, {"kind": "benchmark", "version": 1, "method": method, "rows": rows})
    if late:
        print(f'\nOut of time. For the rest: make bench ARGS="{" ".join(late)}"')
    if failed:
        sys.exit(f"error: {', '.join(failed)} failed.")


def _prime(names: list[str]) -> None:
    """Compile side by side, on models two blocks deep. The timed cases then find their blocks in PyTorch's cache."""
    print(f"Compiling, for at most {PRIMING_SECONDS} s...", flush=True)
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    processes = [subprocess.Popen([sys.executable, "-m", "benchmarks", "--prime", name], **quiet) for name in names]
    deadline = time.monotonic() + PRIMING_SECONDS
    for process in processes:
        with suppress(subprocess.TimeoutExpired):
            process.wait(max(0, deadline - time.monotonic()))
        process.kill()
        process.wait()


def _method(narrow: bool) -> str:
    machine = f"{torch.cuda.get_device_name()}, wall time" if GPU else f"{platform.machine()} CPU, one thread, CPU time"
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers"))
    return f"{machine}; {'narrow models' if narrow else 'published sizes'}; {libraries}."


def _line(name: str, row: Row) -> str:
    ours, stock, gain = ("" if value is None else f"{value:.4g}" for value in (row.ours, row.stock, row.gain))
    return f"| {name} | {row.measure} | {row.unit} | {ours} | {stock} | {gain and f'{row.gain:.2f}x'} |"
