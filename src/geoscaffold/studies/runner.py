"""Running jobs in order, on the GPUs that are free, whichever of them fail."""

import os
import subprocess
import sys
import time
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from geoscaffold import cli
from geoscaffold.cli.yamlfiles import locate, read_yaml
from geoscaffold.errors import InputError
from geoscaffold.provenance import Provenance, named
from geoscaffold.studies.finished import mark
from geoscaffold.studies.plan import Job
from geoscaffold.workers import cores

CHILD = (sys.executable, "-m", "geoscaffold.studies.child")
POLL = 0.1  # seconds
LOG_TAIL = 2000  # bytes


def visible_gpus() -> list[str]:
    """By the names that `CUDA_VISIBLE_DEVICES` takes."""
    import torch

    count, named = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return named.split(",")[:count] if named else [str(index) for index in range(count)]


@dataclass(frozen=True)
class _Running:
    process: subprocess.Popen[bytes]
    gpus: list[str]
    log: Path


class Runner:
    def __init__(self, jobs: Sequence[Job], logs: Path, gpus: Sequence[str], at_once: int, in_process: bool) -> None:
        self.logs, self.at_once, self.in_process = logs, at_once, in_process
        self.free, self.has_gpus = list(gpus), bool(gpus)
        self.waiting = dict.fromkeys(jobs)
        self.running: dict[Job, _Running] = {}
        self.failures: dict[Job, str] = {}

    def run(self) -> dict[Job, str]:
        """Why each job that did not finish did not."""
        self.bar = tqdm(desc="Study", total=len(self.waiting), unit="job", disable=None)
        try:
            while self.waiting or self.running:
                for job in list(self.waiting):
                    if len(self.running) == self.at_once:
                        break
                    self._try(job)
                self._wait()
        finally:
            self.bar.close()
            for started in self.running.values():
                started.process.communicate()  # closing its input ends it
        return self.failures

    def _try(self, job: Job) -> None:
        if failed := [need for need in job.needs if need in self.failures]:
            del self.waiting[job]
            self.failures[job] = self.failures[failed[0]]
            self.bar.update()
            return
        wanted = job.gpus * self.has_gpus
        if wanted > len(self.free) or any(need in self.running or need in self.waiting for need in job.needs):
            return
        del self.waiting[job]
        if job.finished:  # meanwhile, by a scheduler or another study
            self.bar.update()
        elif edited := _edited(job):
            self._end(job, f"{edited} changed after the study began.")
        elif self.in_process:
            self._end(job, _run_here(job))
        else:
            gpus, self.free = self.free[:wanted], self.free[wanted:]
            self._start(job, gpus)

    def _start(self, job: Job, gpus: list[str]) -> None:
        log = self.logs / f"{job.folder.name}.log"
        log.parent.mkdir(parents=True, exist_ok=True)
        threads = {"OMP_NUM_THREADS": str(max(1, cores() // self.at_once))}
        environment = {**threads, **os.environ, "CUDA_VISIBLE_DEVICES": ",".join(gpus), "PYTHONUNBUFFERED": "1"}
        with log.open("ab") as file:
            process = subprocess.Popen(
                [*CHILD, *job.arguments],
                stdin=subprocess.PIPE,
                stdout=file,
                stderr=file,
                env=environment,
                start_new_session=True,
            )
        self.running[job] = _Running(process, gpus, log)
        tqdm.write(f"Started {job.folder.name}{' on GPU ' * bool(gpus)}{','.join(gpus)}")

    def _wait(self) -> None:
        while self.running and all(started.process.poll() is None for started in self.running.values()):
            time.sleep(POLL)
        for job, started in list(self.running.items()):
            if (status := started.process.poll()) is not None:
                self.running.pop(job).process.communicate()
                self.free += started.gpus
                cause = f"Killed by signal {-status}." if status < 0 else _last_line(started.log)
                self._end(job, f"{cause} See {started.log}" if status else None)

    def _end(self, job: Job, fault: str | None) -> None:
        if fault is None:
            mark(job.folder, job.read_inputs() | job.inputs)
        else:
            self.failures[job] = f"{job.folder.name}: {fault}"
        tqdm.write(f"Finished {job.folder.name}" if fault is None else f"Failed {self.failures[job]}")
        self.bar.update()


def _edited(job: Job) -> str | None:
    """The config or inputs that are no longer what the job's folder was named for."""
    for name, tree in job.configs.items():
        try:
            if read_yaml(locate(name)) != tree:
                return name
        except InputError:
            return name
    return named(Provenance(inputs=job.read_inputs()).differences(Provenance(inputs=job.inputs).record())) or None


def _run_here(job: Job) -> str | None:
    try:
        cli.run(job.arguments)
    except (InputError, OSError) as error:
        return str(error)
    except Exception as error:
        traceback.print_exc()
        return repr(error)
    return None


def _last_line(log: Path) -> str:
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - LOG_TAIL))
        lines = file.read().decode(errors="replace").splitlines()
    said = [line for line in lines if line.startswith("error: ")] or [line for line in lines if line.strip()]
    return said[-1].removeprefix("error: ") if said else "It printed nothing."
