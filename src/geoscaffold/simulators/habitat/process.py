"""Our end of one worker process. `worker.py` describes the messages."""

import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
import weakref
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np

from geoscaffold.simulators.base import SimulatorCrash

PROGRAM = Path(__file__).with_name("worker.py")
LOG_TAIL_BYTES = 2000


class WorkerProcess:
    """Starts without waiting, so that several load Habitat at once. After any failure it is closed for good."""

    def __init__(self, python: Path, settings: dict[str, Any]) -> None:
        with ExitStack() as ours, ExitStack() as theirs:
            self._log = ours.enter_context(tempfile.TemporaryFile())
            # Pipes of their own, since Habitat and its dependencies write to standard output.
            (their_requests, self._requests), (self._replies, their_replies) = os.pipe(), os.pipe()
            for stack, ends in (ours, (self._requests, self._replies)), (theirs, (their_requests, their_replies)):
                for end in ends:
                    stack.callback(os.close, end)
            self._process = subprocess.Popen(
                [python, "-u", PROGRAM, str(their_requests), str(their_replies), json.dumps(settings)],
                stdin=subprocess.PIPE,
                stdout=self._log,
                stderr=self._log,
                pass_fds=(their_requests, their_replies),
                env=_environment(python),
                start_new_session=True,  # Ctrl-C is for the parent, which would take a dead worker for a crash
            )
            ours.enter_context(self._process)
            ours.callback(_kill, self._process)
            self.close = weakref.finalize(self, _release, ours.pop_all(), os.getpid())
        self._readable = select.poll()
        self._readable.register(self._replies, select.POLLIN)

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def closed(self) -> bool:
        return not self.close.alive

    def send(self, method: str, arguments: dict[str, Any]) -> None:
        with suppress(BrokenPipeError):  # `receive` will say how it died
            os.write(self._requests, json.dumps([method, arguments], default=float).encode() + b"\n")

    def receive(self, timeout: float) -> dict[str, Any]:
        deadline = time.monotonic() + timeout
        try:
            reply = json.loads(self._read(int.from_bytes(self._read(4, deadline), "big"), deadline))
            for name, dtype, shape in reply.pop("arrays"):
                size = np.dtype(dtype).itemsize * int(np.prod(shape))
                reply[name] = np.frombuffer(self._read(size, deadline), dtype).reshape(shape)
        except (EOFError, TimeoutError) as error:
            what = self._ending() if isinstance(error, EOFError) else f"did not answer within {timeout:g} s"
            crash = SimulatorCrash(f"The Habitat worker {what}. {self.log_tail()}")
            self.close()
            raise crash from None
        except BaseException:  # the rest of this reply would be taken for the next
            self.close()
            raise
        return reply

    def log_tail(self) -> str:
        log = self._log.fileno()
        tail = os.pread(log, LOG_TAIL_BYTES, max(0, os.fstat(log).st_size - LOG_TAIL_BYTES)).strip()
        return f"Its log ends:\n{tail.decode(errors='replace')}" if tail else "Its log is empty."

    def _read(self, size: int, deadline: float) -> bytearray:
        data = bytearray(size)
        rest = memoryview(data)
        while rest:
            if not self._readable.poll(max(0, deadline - time.monotonic()) * 1000):
                raise TimeoutError
            count = os.readv(self._replies, [rest])
            if not count:
                raise EOFError
            rest = rest[count:]
        return data

    def _ending(self) -> str:
        try:
            status = self._process.wait(5)
        except subprocess.TimeoutExpired:
            return "failed"
        return f"exited with status {status}" if status >= 0 else f"died ({signal.strsignal(-status)})"


def _environment(python: Path) -> dict[str, str]:
    """Our search path would give another interpreter packages that were built for this one."""
    dropped = () if python == Path(sys.executable) else ("PYTHONPATH", "PYTHONHOME")
    defaults = {"HABITAT_SIM_LOG": "quiet", "MAGNUM_LOG": "quiet", "OMP_NUM_THREADS": "1"}
    return defaults | {name: value for name, value in os.environ.items() if name not in dropped}


def _kill(process: subprocess.Popen[bytes]) -> None:
    """The worker writes no files, so it needs no time to finish. Its group covers a wrapper script's children."""
    if process.poll() is None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def _release(resources: ExitStack, owner: int) -> None:
    if os.getpid() == owner:  # not a forked copy, such as a data loader's
        resources.close()
