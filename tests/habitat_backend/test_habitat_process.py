"""Workers that die, hang or lack Habitat. The real worker program runs here, around a stand-in for Habitat."""

import ast
import gc
import math
import os
import shutil
import signal
import subprocess
import sys
import time
import venv
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from geoscaffold.data.episodes import Episode
from geoscaffold.errors import InputError
from geoscaffold.rig import Action, Rig
from geoscaffold.simulators.base import EpisodeError, SimulatorCrash
from geoscaffold.simulators.habitat import HabitatSimulator
from geoscaffold.simulators.habitat.process import PROGRAM

EPISODE = Episode("1", "fine.glb", "Walk.", (0.0, 0.0, 0.0), 0.0)

# The scene's name says how a step fails.
STAND_IN = """
import ctypes, math, os, sys
import numpy as np

sys.argv = sys.argv[2:]
program = {"__name__": "worker", "__file__": sys.argv[0]}
exec(compile(open(sys.argv[0]).read(), sys.argv[0], "exec"), program)
print("chatter on standard output")

class Session:
    def __init__(self, rig, depth, gpu):
        self.shape, self.gpu = (rig["height"], rig["width"]), gpu
        if gpu == 7:
            sys.exit("unable to find CUDA device 7")

    def versions(self):
        return {"gpu": str(self.gpu)}

    def reset(self, scene, start, yaw, goal):
        self.fault = os.path.basename(scene)[:-4]
        return self.observe()

    def step(self, action):
        os.write(1, b"chatter\\n" * 20000 + b"last words \\xff\\n")
        if self.fault == "segfault":
            ctypes.string_at(0)
        if self.fault == "exit":
            os._exit(3)
        if self.fault == "exception":
            raise RuntimeError("Corrupt rendering")
        if self.fault == "hang":
            open(__file__ + ".hanging", "w").close()
            ctypes.PyDLL(None).sleep(600)  # keeps the interpreter's lock, as a stuck driver would
        if self.fault == "refusal":
            raise program["Refusal"]("No way.")
        return self.observe()

    def observe(self):
        random = np.random.RandomState(0)
        rgba, depth = random.randint(256, size=(*self.shape, 4)).astype("u1"), random.rand(*self.shape).astype("f4")
        pose = {"position": [0.1, 0.2, 0.3], "yaw": 1.0, "distance": math.inf, "collided": False}
        return {"rgb": rgba[::-1, :, :3], "depth": depth, **pose}

program["Session"] = Session
program["main"]()
"""


@pytest.fixture
def stand_in(tmp_path):
    (tmp_path / "stand_in.py").write_text(STAND_IN)
    python = tmp_path / "an interpreter"
    python.write_text(f'#!/bin/sh\nulimit -c 0\nexec "{sys.executable}" -u "{tmp_path}/stand_in.py" "$@"\n')
    python.chmod(0o755)
    for name in "fine", "segfault", "exit", "exception", "hang", "refusal":
        (tmp_path / f"{name}.glb").touch()
    return python


@pytest.fixture
def launch(stand_in, tmp_path):
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(
            closing(HabitatSimulator(tmp_path, Rig(), True, **{"python": stand_in} | options))
        )


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    """An environment with nothing installed."""
    folder = tmp_path_factory.mktemp("bare")
    venv.create(folder, symlinks=True)
    return folder


def running(pid):
    stat = Path(f"/proc/{pid}/stat")
    try:
        return stat.read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def test_observations_arrive_intact_whatever_the_worker_prints(launch):
    simulator = launch()
    simulator.reset(EPISODE)
    seen = simulator.step(Action.FORWARD)
    random = np.random.RandomState(0)
    np.testing.assert_array_equal(seen.rgb, random.randint(256, size=(480, 640, 4))[::-1, :, :3])
    np.testing.assert_array_equal(seen.targets["depth"], random.rand(480, 640).astype(np.float32))
    assert (seen.position, seen.yaw, seen.distance) == ((0.1, 0.2, 0.3), 1.0, math.inf)
    assert seen.rgb.dtype == np.uint8 and seen.rgb.flags.writeable


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("segfault", "died .Segmentation fault"),
        ("exit", "exited with status 3"),
        ("exception", "Corrupt rendering"),
        ("hang", "did not answer within 2 s"),
    ],
)
def test_a_failed_worker_is_reported_with_its_log_and_replaced(launch, fault, message):
    simulator = launch()
    simulator.reset(replace(EPISODE, scene=f"{fault}.glb"))
    first = simulator.worker.pid
    simulator.timeout = 2 if fault == "hang" else 60
    with pytest.raises(SimulatorCrash, match=message) as crash:
        simulator.step(Action.FORWARD)
    assert "last words" in str(crash.value) and len(str(crash.value)) < 2500
    assert not running(first)
    with pytest.raises(SimulatorCrash, match="next reset"):
        simulator.step(Action.FORWARD)
    simulator.timeout = 60
    simulator.reset(EPISODE)
    assert simulator.step(Action.FORWARD).yaw == 1.0


def test_a_worker_killed_between_episodes_is_replaced(launch):
    simulator = launch()
    simulator.reset(EPISODE)
    os.kill(simulator.worker.pid, signal.SIGKILL)
    assert eventually(lambda: not running(simulator.worker.pid))
    with pytest.raises(SimulatorCrash, match="Killed"):
        simulator.reset(EPISODE)
    assert simulator.reset(EPISODE).yaw == 1.0


def test_a_refusal_is_no_crash_and_keeps_the_worker(launch):
    simulator = launch()
    simulator.reset(replace(EPISODE, scene="refusal.glb"))
    first = simulator.worker.pid
    with pytest.raises(EpisodeError, match="No way") as error:
        simulator.step(Action.FORWARD)
    assert not isinstance(error.value, SimulatorCrash)
    simulator.reset(EPISODE)
    assert simulator.worker.pid == first


def test_a_worker_outlives_the_thread_that_started_it_but_not_its_simulator(stand_in, tmp_path):
    descriptors = set(Path("/proc/self/fd").iterdir())
    with ThreadPoolExecutor(1) as pool:
        simulator = pool.submit(HabitatSimulator, tmp_path, Rig(), python=stand_in).result()
        pool.submit(simulator.reset, EPISODE).result()
    assert simulator.step(Action.LEFT).yaw == 1.0
    pid = simulator.worker.pid
    del simulator
    gc.collect()
    assert not running(pid)
    assert len(list(Path("/proc/self/fd").iterdir())) <= len(descriptors)


def test_even_a_hung_worker_ends_with_its_parent(stand_in, tmp_path):
    script = f"""
from pathlib import Path
from geoscaffold.data.episodes import Episode
from geoscaffold.rig import Action, Rig
from geoscaffold.simulators.habitat import HabitatSimulator
simulator = HabitatSimulator(Path({str(tmp_path)!r}), Rig(), python=Path({str(stand_in)!r}))
simulator.reset(Episode("1", "hang.glb", "", (0, 0, 0), 0))
print(simulator.worker.pid, flush=True)
simulator.step(Action.FORWARD)
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as parent:
        worker = int(parent.stdout.readline())
        assert eventually((tmp_path / "stand_in.py.hanging").exists)
        parent.kill()
    assert eventually(lambda: not running(worker))


def test_missing_habitat_says_how_to_install_it(launch, bare, tmp_path, monkeypatch):
    (tmp_path / "habitat.py").write_text("raise SystemExit('imported from the PYTHONPATH of another interpreter')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("GEOSCAFFOLD_HABITAT_PYTHON", str(bare))
    with pytest.raises(
        InputError, match=r"(?s)bin/python: Habitat is not installed .no module 'habitat'.*conda create"
    ):
        launch(python=None).reset(EPISODE)


def test_our_folder_is_not_taken_for_habitat(launch, bare, monkeypatch):
    monkeypatch.setattr(sys, "executable", str(bare / "bin" / "python"))
    monkeypatch.delenv("GEOSCAFFOLD_HABITAT_PYTHON", raising=False)
    monkeypatch.setenv("PYTHONPATH", str(PROGRAM.parent.parent))
    with pytest.raises(InputError, match="no module 'habitat'"):
        launch(python=None).versions()


def test_bad_settings_are_named(launch, tmp_path):
    with pytest.raises(InputError, match="absent: not a Python interpreter"):
        launch(python=tmp_path / "absent")
    with pytest.raises(InputError, match="timeout"):
        launch(timeout=0)
    with pytest.raises(InputError, match=r"(?s)does not start on GPU 7.*unable to find CUDA device 7.*EGL"):
        launch(gpu=7).reset(EPISODE)


def test_the_worker_is_python_3_9_and_imports_nothing_of_ours():
    nodes = list(ast.walk(ast.parse(PROGRAM.read_text(), feature_version=(3, 9))))
    modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    assert {name.split(".")[0] for name in modules} - sys.stdlib_module_names == {"numpy", "habitat", "habitat_sim"}


def test_the_worker_starts_under_python_3_9(launch, tmp_path):
    command = ["python3.9", "-m", "venv", "--without-pip", tmp_path / "old"]
    if not shutil.which("python3.9") or subprocess.run(command, check=False).returncode:  # pyenv's may be inactive
        pytest.skip("no working python3.9 on PATH")
    with pytest.raises(InputError, match="Habitat is not installed"):
        launch(python=tmp_path / "old").versions()


def test_evaluate_without_habitat_prints_the_advice_and_no_traceback(shell, world, bare, tmp_path):
    inputs = "--episodes", world / "val_unseen/val_unseen.json.gz", "--scenes", world / "scenes", "--out", tmp_path
    done = shell("evaluate", "oracle", *inputs, "--simulator", "habitat", "--habitat-python", bare)
    assert done.returncode == 1
    assert "conda create" in done.stderr and "Traceback" not in done.stderr
