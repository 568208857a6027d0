"""The `Simulator` interface over a Habitat worker that is replaced when it fails."""

import os
import shutil
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

from geoscaffold.data.episodes import Episode, Point
from geoscaffold.errors import InputError
from geoscaffold.rig import ANGLES, Action, Rig
from geoscaffold.simulators.base import EpisodeError, FloorPlan, Observation, Simulator, SimulatorCrash
from geoscaffold.simulators.habitat.process import WorkerProcess
from geoscaffold.workers import count_gpus

PYTHON_VARIABLE = "GEOSCAFFOLD_HABITAT_PYTHON"
START_TIMEOUT = 300.0  # importing Habitat from a cluster's shared disk can take minutes
INSTALL = f"""Habitat can have an environment of its own, which needs nothing of geoscaffold:
  conda create -n habitat python=3.9 habitat-sim=0.2.4 headless -c conda-forge -c aihabitat
  git clone --branch v0.2.4 https://github.com/facebookresearch/habitat-lab.git
  conda run -n habitat pip install -e habitat-lab/habitat-lab "opencv-python<5" "numpy<2"
Then name that environment with --habitat-python or {PYTHON_VARIABLE}."""
GRAPHICS = """Habitat needs habitat-sim and habitat-lab of the same version (0.2.4 or 0.3.x), and a working EGL driver.
In a container, that takes NVIDIA_DRIVER_CAPABILITIES=all. GPU -1 renders without NVIDIA's driver (from 0.3.2)."""


class HabitatSimulator(Simulator):
    """Of the geometric targets, Habitat knows depth.

    Args:
        python: The interpreter that has Habitat, or its environment's folder. By default the one that
            `GEOSCAFFOLD_HABITAT_PYTHON` names, or else this one.
        gpu: The CUDA device that renders, or -1 for none. By default 0 where there is one.
        timeout: Seconds that one call, loading a scene included, may take before the worker counts as hung.
    """

    concurrent = True

    def __init__(
        self,
        scenes: Path,
        rig: Rig,
        targets: bool = False,
        python: Path | None = None,
        gpu: int | None = None,
        timeout: float = 120.0,
    ) -> None:
        super().__init__(Path(scenes), rig, targets)
        if not 0 < timeout <= 86400:
            raise InputError(f"Habitat's timeout must be over 0 and at most 86400 seconds, not {timeout}.")
        for name in ANGLES:
            if (angle := getattr(rig, name)) % 1:
                raise InputError(
                    f"Habitat takes whole degrees only, and the rig's {name} is {angle}. "
                    "Round it in --rig, or use the embedded simulator."
                )
        self.python, self.timeout = _interpreter(python), timeout
        self.gpu = (0 if count_gpus() else -1) if gpu is None else gpu
        self._versions: dict[str, str] = {}
        self._launch()

    def reset(self, episode: Episode) -> Observation:
        self._placed = False
        if self.worker.closed:
            self._launch()
        self._await_start()
        scene = (self.scenes / episode.scene).absolute()
        if not scene.is_file():
            raise InputError(f"{scene}: no such scene, for episode {episode.id}.")
        reply = self._call("reset", scene=str(scene), start=episode.start, yaw=episode.yaw, goal=episode.goal)
        self._placed = True
        return _observation(reply)

    def step(self, action: Action) -> Observation:
        return _observation(self._in_episode("step", action=int(action)))

    def distance(self, start: Point, end: Point) -> float:
        return self._in_episode("distance", start=list(start), end=list(end))["distance"]

    def expert(self, target: Point, radius: float) -> Action:
        return Action(self._in_episode("expert", target=list(target), radius=radius)["action"])

    def floor_plan(self) -> FloorPlan:
        reply = self._in_episode("floor_plan")
        return FloorPlan(reply["free"], tuple(reply["origin"]), reply["cell"])

    def versions(self) -> dict[str, str]:
        if not self._versions:
            if self.worker.closed:
                self._launch()
            self._await_start()
        return dict(self._versions)

    def close(self) -> None:
        self.worker.close()

    def _launch(self) -> None:
        self._started = self._placed = False
        try:
            self.worker = WorkerProcess(self.python, {"rig": asdict(self.rig), "depth": self.targets, "gpu": self.gpu})
        except OSError as error:
            raise InputError(f"{self.python}: cannot be run ({error.strerror}).") from None

    def _await_start(self) -> None:
        """A worker that has never started is a fault of the installation, which no retry would cure."""
        if self._started:
            return
        try:
            reply = self.worker.receive(max(self.timeout, START_TIMEOUT))
        except SimulatorCrash as crash:
            if self._versions:
                raise
            raise InputError(f"{self.python}: Habitat does not start on GPU {self.gpu}. {crash}\n{GRAPHICS}") from None
        if "missing" in reply:
            self.worker.close()
            raise InputError(f"{self.python}: Habitat is not installed (no module {reply['missing']!r}).\n{INSTALL}")
        self._versions, self._started = reply, True

    def _in_episode(self, method: str, **arguments: Any) -> dict[str, Any]:
        if self.worker.closed:
            raise SimulatorCrash("The Habitat worker has ended. It restarts at the next reset.")
        if not self._placed:
            raise EpisodeError("No episode is under way: call reset first.")
        return self._call(method, **arguments)

    def _call(self, method: str, **arguments: Any) -> dict[str, Any]:
        self.worker.send(method, arguments)
        reply = self.worker.receive(self.timeout)
        if "refusal" in reply:
            raise EpisodeError(reply["refusal"])
        return reply


def _observation(reply: dict[str, Any]) -> Observation:
    targets = {"depth": reply["depth"]} if "depth" in reply else {}
    position = tuple(reply["position"])
    return Observation(reply["rgb"], position, reply["yaw"], reply["distance"], reply["collided"], targets)


def _interpreter(python: Path | None) -> Path:
    """Links are left as they are, since a virtual environment's interpreter is a link out of it."""
    named = Path(python or os.environ.get(PYTHON_VARIABLE) or sys.executable).expanduser()
    found = shutil.which(named / "bin" / "python" if named.is_dir() else named)
    if not found:
        raise InputError(f"{named}: not a Python interpreter or environment.\n{INSTALL}")
    return Path(found).absolute()
