"""Commands run in processes that are killed at a chosen change to their folder, or whose writes fail."""

import hashlib
import io
import multiprocessing
import os
import resource
import signal
import sys
import threading
import time
from contextlib import redirect_stderr, redirect_stdout
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

import torch
from formats.record import COMMANDS, PLACE, contents, copy_of, printed
from scale.ranks import PRELOAD
from tqdm import tqdm

from geoscaffold import cli
from geoscaffold.data import packs
from geoscaffold.errors import InputError
from geoscaffold.evaluation import results

STORED = Path(__file__).parent.parent / "formats" / "v1"
OUT = Path("disk", "out")
CONTEXT = multiprocessing.get_context("forkserver")  # each process then starts with the libraries imported
CONTEXT.set_forkserver_preload([*PRELOAD, "torch.utils.tensorboard", "matplotlib.figure", "av", "trimesh"])


def at_out(command, *more):
    """The command line that `formats.record` has, aimed at `OUT`."""
    place = command.index("--out") if "--out" in command else len(command)
    return (*command[:place], *command[place + 2 :], "--out", OUT, *more)


EACH_STEP = "--checkpoint.every_minutes", 0
LONG = {
    "houses": at_out(COMMANDS["houses"]),
    "collect": at_out(COMMANDS["store"]),
    "annotate": at_out(("annotate", "bare", "--scenes", "houses/scenes", "--workers", 1)),
    "tokenizer": at_out(COMMANDS["tokenizer"], *EACH_STEP),
    "policy": at_out(COMMANDS["policy"], *EACH_STEP),
    "export": at_out(("export", "policy")),
    "int8": at_out(("export", "policy", "--weights", "int8", "--data", "store", "--steps", 2)),
    "evaluate": at_out(("evaluate", "policy/export", *PLACE, "--max-steps", 4, "--no-baselines", "--videos")),
    "answer": at_out(COMMANDS["answers"]),
    "study": at_out(("study", "--config", "grid.yaml", "--in-process")),
}
GRID = """
gpus: 0
variants: {forward: {agent: forward}, oracle: {agent: oracle}}
benchmarks: {seen: {episodes: houses/train/train.json.gz, scenes: houses/scenes}}
evaluate: {rig: small, baselines: false, report: false}
"""


def lay_out(folder):
    """The inputs of `LONG`, in a new folder that becomes the current one."""
    os.chdir(copy_of(STORED, folder))
    Path("grid.yaml").write_text(GRID)
    printed("collect", *PLACE, "--out", "bare", "--rig", "small", "--no-targets", "--workers", 1)
    OUT.parent.mkdir()
    return Path.cwd()


class Ended(NamedTuple):
    status: int
    errors: str = ""
    changes: int = 0


class Process:
    """Gets `sent` just before its change number `at` to `OUT`, and cannot grow a file beyond `largest` bytes.

    With `at` as a pattern and a number, only changes to the paths under `OUT` that match it are counted.
    """

    def __init__(self, command, at=None, sent=signal.SIGKILL, largest=None):
        self._reader, writer = CONTEXT.Pipe(duplex=False)
        self.process = CONTEXT.Process(target=_run, args=(list(map(str, command)), at, sent, largest, writer))
        with writer:
            self.process.start()

    def wait(self):
        try:
            assert self._reader.poll(120), "It hangs."
            return self._reader.recv()
        except EOFError:
            self.process.join()
            return Ended(self.process.exitcode)
        finally:
            self.process.kill()
            self.process.join()


def _run(arguments, at, sent, largest, parent):
    changes, removing, disk = 0, "", str(OUT.parent.absolute())
    pattern, at = at if isinstance(at, tuple) else ("*", at)

    def count(event, details):
        nonlocal changes, removing
        if event == "shutil.rmtree":
            removing = details[0]
        elif event in ("os.rename", "os.remove", "os.rmdir"):
            path = Path(details[0] if details[-1] == -1 else removing).absolute()
            named = os.path.relpath(details[1] if event == "os.rename" else path, OUT)
            if path.is_relative_to(disk) and path.exists() and fnmatch(named, pattern):
                changes += 1
                if changes == at:
                    _signal_all(sent)

    sys.addaudithook(count)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    torch.set_num_threads(1)
    multiprocessing.set_start_method("fork", force=True)  # of loader workers
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which a kill would leak
    packs.SHARD_SECONDS, results.PART_SECONDS = 0, -1  # each result is saved alone, as if it had taken long
    if largest is not None:
        resource.setrlimit(resource.RLIMIT_FSIZE, (largest, largest))
    sys.argv, status = ["geoscaffold", *arguments], 0
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()) as errors:
        try:
            cli.main()
        except SystemExit as end:
            status = end.code if isinstance(end.code, int) else 1
            print(end.code, file=errors)
        except BaseException:
            status = 1
            sys.excepthook(*sys.exc_info())
    parent.send(Ended(status, errors.getvalue(), changes))


def _signal_all(sent):
    """As a terminal or a scheduler does."""
    if children := multiprocessing.active_children():
        for child in children:
            os.kill(child.pid, sent)
        time.sleep(0.2)
    signal.raise_signal(sent)


def outcome():
    """What `OUT` holds, litter included, apart from how the work was split and when it was done."""
    found = {}
    for path in sorted(OUT.parent.rglob("*")):
        if (
            path.is_dir()
            or path.name in (".lock", ".gate")
            or path.name.startswith(("events.out", ".written.", ".exported."))
        ):
            continue
        if path.suffix == ".ckpt" and not path.name.startswith("."):
            checkpoint = torch.load(path)
            state = [checkpoint["state_dict"], *checkpoint["optimizer_states"][0]["state"].values()]
            data = b"".join(tensor.numpy().tobytes() for group in state for tensor in group.values())
            found[str(path)] = checkpoint["global_step"], hashlib.sha256(data).hexdigest()
        elif path not in pieces():
            found[str(path)] = hashlib.sha256(path.read_bytes().replace(bytes(Path.cwd()), b"")).hexdigest()
    if any(OUT.rglob("*.arrow")):
        found["trajectories"] = contents(OUT)
    return found


def pieces():
    """The finished parts of the work, and when each was written."""
    return {path: path.stat().st_mtime_ns for name in ("[!.]*.arrow", "[!.]*.jsonl.gz") for path in OUT.rglob(name)}


def passes_check(path):
    try:
        printed("check", path)
    except InputError:
        return False
    return True
