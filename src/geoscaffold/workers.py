"""Splitting work over processes and GPUs."""

import multiprocessing
import os
import signal
import threading
import traceback
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NoReturn, TypeVar, cast

from geoscaffold.errors import InputError

T = TypeVar("T")
R = TypeVar("R")

GRACE = 10.0  # seconds for a worker to close its simulators


@dataclass(frozen=True)
class Worker:
    """Part `index` of `count`, counted from 0."""

    index: int = 0
    count: int = 1

    def share(self, items: Sequence[T]) -> Sequence[T]:
        """A contiguous part, which keeps the episodes of a scene together."""
        return items[len(items) * self.index // self.count : len(items) * (self.index + 1) // self.count]

    def device(self, wanted: str | None) -> str | None:
        """Where this worker's model runs; None leaves the choice to the navigator."""
        if self.count == 1:
            return wanted
        import torch

        torch.set_num_threads(max(1, torch.get_num_threads() // self.count))
        gpus = torch.cuda.device_count()
        if not gpus or wanted not in (None, "cuda"):
            return wanted
        torch.cuda.set_device(self.index % gpus)
        return f"cuda:{self.index % gpus}"

    def sharing(self, wanted: str | None) -> int:
        """How many workers' models run on this one's `device`."""
        gpus = count_gpus() if wanted in (None, "cuda") else 0
        return len(range(self.index % gpus, self.count, gpus)) if gpus else self.count

    def gpu(self) -> int | None:
        """This worker's GPU, where there are several."""
        gpus = count_gpus()
        return self.index % gpus if gpus > 1 else None


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def count_gpus() -> int:
    """Without torch, which the expert's workers would take seconds and a gigabyte each to import."""
    present = len(list(Path("/dev").glob("nvidia[0-9]*")))
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return present if visible is None else min(present, sum(name not in ("", "-1") for name in visible.split(",")))


def spread(job: Callable[[Sequence[T], Worker], Iterator[R]], items: Sequence[T], workers: int) -> Generator[R]:
    """Run `job` on shares of `items` in up to `workers` processes, and yield its results as they come.

    Close it before giving up the folder. After that, or Ctrl-C or SIGTERM, each job unwinds and so saves its work.
    """
    count = min(workers, len(items))
    with _unwinding_on_sigterm():
        if count > 1:
            yield from _in_processes(job, items, count)
        elif items:
            yield from job(items, Worker())


@contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    ours = threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    if ours:
        signal.signal(signal.SIGTERM, _unwind)
    try:
        yield
    finally:
        if ours:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _unwind(number: int, _: Any) -> NoReturn:
    """Only once: a scheduler signals every process, and then a worker's parent signals it again while it saves."""
    signal.signal(signal.SIGTERM, lambda *_: None)
    raise SystemExit(128 + number)


def _in_processes(job: Callable[[Sequence[T], Worker], Iterator[R]], items: Sequence[T], count: int) -> Iterator[R]:
    context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
    running: dict[Any, Any] = {}
    try:
        for index in range(count):
            reader, writer = context.Pipe(duplex=False)
            worker = Worker(index, count)
            process = context.Process(target=_work, args=(job, worker.share(items), worker, writer))
            with writer:
                process.start()
            running[reader] = process
        while running:
            for reader in cast(list[Connection], wait(running)):
                try:
                    result = reader.recv()
                except (EOFError, OSError):
                    process = running.pop(reader)
                    process.join()
                    if process.exitcode:
                        raise ChildProcessError(
                            f"A worker ended with status {process.exitcode}, perhaps for lack of memory. "
                            "Run the same command again to resume."
                        ) from None
                    continue
                if isinstance(result, Exception):
                    raise result
                yield result
    finally:
        for reader, process in running.items():
            process.terminate()  # first, or a worker that found its pipe broken would get this in the midst of saving
            reader.close()
        for process in running.values():
            process.join(GRACE)
            process.kill()


def _work(job: Callable[..., Any], items: Sequence[Any], worker: Worker, parent: Connection) -> None:
    signal.signal(signal.SIGTERM, _unwind)
    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C reaches the parent too, which passes it on as SIGTERM
    threading.Thread(target=_end_with_parent, daemon=True).start()
    with suppress(BrokenPipeError):
        try:
            with closing(job(items, worker)) as results:
                for result in results:
                    parent.send(result)
        except (InputError, OSError) as error:
            parent.send(error)
        except Exception:
            parent.send(RuntimeError(f"A worker failed:\n{traceback.format_exc()}"))


def _end_with_parent() -> None:
    """At once, and without saving: the folder's lock went with the parent, and another run may hold it by now."""
    cast(Any, multiprocessing.parent_process()).join()
    os._exit(1)
