"""The program that runs Habitat. It needs Python 3.9, NumPy, habitat-lab and habitat-sim, and nothing of ours.

    python worker.py REQUESTS_FD REPLIES_FD SETTINGS_JSON

A request is one line of JSON: a method of `Session` and its arguments. A reply is a 4-byte length, that much JSON, and
the raw bytes of the arrays that the JSON lists, so the two sides' versions of NumPy never meet. The first reply comes
unasked, once Habitat has shown that it can start. Standard input is a pipe that only tells when the parent has gone.
"""

from __future__ import annotations

import faulthandler
import fcntl
import heapq
import json
import math
import os
import platform
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

STOP, FORWARD, LEFT, RIGHT = range(4)
FAR = 1000.0  # Habitat's far plane, in metres
PLAN_CELL = 0.05
# For scenes without a navmesh. Habitat's default cells, 0.2 m high, would lift each floor by a different amount.
NAVMESH = {"cell_size": 0.025, "cell_height": 0.01, "detail_sample_max_error": 3.0}
# Habitat frees scenes only with its renderer, which 0.3 takes seconds to rebuild in software. Small ones may pile up.
MAX_KEPT_BYTES = 2**23
MAX_START_OFFSET = 0.5  # metres between an episode's start and a navmesh that we built
LOWEST_CEILING = 1.8  # metres; a camera may look over anything lower
MAX_SEARCHED = 20_000  # places
MESH_HINT = "Is the scene Z-up, and in metres?"


class Refusal(Exception):
    """The episode cannot go on, but the worker can."""


class Session:
    """One agent in Habitat. Points come and go in the episode's frame, which lies `lift` below the navmesh."""

    def __init__(self, rig: dict[str, Any], depth: bool, gpu: int) -> None:
        import habitat
        import habitat_sim  # noqa: F401  (habitat-lab would put off this failure)
        from habitat.sims import make_sim

        # The benchmark's own file, since the config groups behind it moved between 0.2.4 and 0.3.
        self.config = habitat.get_config("benchmark/nav/vln_r2r.yaml").habitat.simulator
        with habitat.config.read_write(self.config):
            self.config.scene = "NONE"  # an empty stage, so that a bad graphics driver fails before any episode
            self.config.forward_step_size, self.config.turn_angle = rig["forward_step"], rig["turn_angle"]
            self.config.habitat_sim_v0.gpu_device_id, self.config.habitat_sim_v0.allow_sliding = gpu, rig["sliding"]
            agent = self.config.agents.main_agent
            agent.radius, agent.height = rig["agent_radius"], rig["agent_height"]
            for sensor in agent.sim_sensors.values():
                sensor.width, sensor.height, sensor.hfov = rig["width"], rig["height"], rig["hfov"]
                sensor.position = [0.0, rig["camera_height"], 0.0]
            agent.sim_sensors.depth_sensor.normalize_depth, agent.sim_sensors.depth_sensor.max_depth = False, FAR
            if not depth:
                del agent.sim_sensors["depth_sensor"]
        self.rig = rig
        self.sim = make_sim(self.config.type, config=self.config)
        self.scene: str | None = None
        self.kept_bytes = 0
        self.own_navmesh = False
        self.lift = 0.0
        self.goal: Sequence[float] | None = None
        self.plan: list[tuple[Any, float]] = []  # what is left of the expert's last `search`
        self.planned_for: tuple[Sequence[float], float] | None = None

    def versions(self) -> dict[str, str]:
        import habitat
        import habitat_sim

        return {
            "habitat-sim": habitat_sim.__version__,
            "habitat-lab": habitat.__version__,
            "habitat-python": platform.python_version(),
        }

    def reset(self, scene: str, start: Sequence[float], yaw: float, goal: Sequence[float] | None) -> dict[str, Any]:
        if scene != self.scene:
            self._load(scene)
        if (height := self.rig["camera_height"]) > LOWEST_CEILING:
            top = self.sim.get_active_scene_graph().get_root_node().compute_cumulative_bb().top - start[1]
            if LOWEST_CEILING < top < height:
                raise Refusal(f"{scene}: ends {top:.2f} m above the start, under a camera_height of {height:g} m.")
        self.goal, self.lift, self.planned_for = goal, 0.0, None
        if self.own_navmesh:
            nearest = [float(value) for value in self.sim.pathfinder.snap_point(self._lifted(start))]
            if not math.dist(nearest, start) <= MAX_START_OFFSET:
                raise Refusal(f"{scene}: there is nowhere to stand at the start {tuple(start)}. {MESH_HINT}")
            self.lift = nearest[1] - start[1]
        self.sim.set_agent_state(self._lifted(start), _rotation(yaw))
        if self.own_navmesh:
            state = self.sim.get_agent_state()
            for sensor in state.sensor_states.values():
                sensor.position = sensor.position - [0.0, self.lift, 0.0]
            self.sim.get_agent(0).set_state(state, infer_sensor_states=False)
        frames = self.sim.get_observations_at()
        self._check_repeatable(frames["rgb"])
        return self._observation(frames)

    def step(self, action: int) -> dict[str, Any]:
        return self._observation(self.sim.get_observations_at() if action == STOP else self.sim.step(action))

    def distance(self, start: Sequence[float], end: Sequence[float]) -> dict[str, float]:
        return {"distance": float(self.sim.geodesic_distance(self._lifted(start), self._lifted(end)))}

    def expert(self, target: Sequence[float], radius: float) -> dict[str, int]:
        from habitat.tasks.nav.shortest_path_follower import ShortestPathFollower
        from habitat_sim.errors import GreedyFollowerError

        aim, (position, yaw) = self._lifted(target), self._pose()
        if self.planned_for != (target, radius):
            self.planned_for, self.plan = (target, radius), []
        while self.plan and math.dist(position, self.plan[0][0]) > 0.01:
            del self.plan[0]
        if self.rig["sliding"] and not self.plan:  # without sliding, Habitat's follower wedges itself against edges
            # A new one each time: one that is kept queues actions, which go stale when its advice is not taken.
            follower = ShortestPathFollower(self.sim, radius, return_one_hot=False, stop_on_error=False)
            with suppress(GreedyFollowerError):
                return {"action": int(follower.get_next_action(aim))}
        self.plan = self.plan or search(self.sim, self.rig, position, yaw, aim, radius)
        if not self.plan:
            return {"action": STOP}
        turns = round(math.degrees(math.remainder(self.plan[0][1] - yaw, math.tau)) / self.rig["turn_angle"])
        return {"action": FORWARD if turns == 0 else LEFT if turns > 0 else RIGHT}

    def floor_plan(self) -> dict[str, Any]:
        low = self.sim.pathfinder.get_bounds()[0]
        free = self.sim.pathfinder.get_topdown_view(PLAN_CELL, float(self._pose()[0][1]))
        origin = [float(low[axis]) - PLAN_CELL / 2 for axis in (0, 2)]  # Habitat samples each cell's centre from `low`
        return {"free": free, "origin": origin, "cell": PLAN_CELL}

    def _load(self, scene: str) -> None:
        import habitat
        import habitat_sim

        shipped = Path(scene).with_suffix(".navmesh")
        own_navmesh = not shipped.exists()
        # Habitat would replace a broken navmesh without a word, and the scores would no longer be the benchmark's.
        if not own_navmesh and not habitat_sim.nav.PathFinder().load_nav_mesh(str(shipped)):
            raise Refusal(f"{shipped}: not a navmesh that Habitat can read.")
        with habitat.config.read_write(self.config):
            self.config.scene = scene
        afresh = self.kept_bytes > MAX_KEPT_BYTES
        self.sim.reconfigure(self.config, should_close_on_new_scene=afresh)
        self.kept_bytes = Path(scene).stat().st_size + (0 if afresh else self.kept_bytes)
        self.scene, self.own_navmesh = scene, own_navmesh
        if own_navmesh:
            settings = habitat_sim.nav.NavMeshSettings()
            settings.agent_radius, settings.agent_height = self.rig["agent_radius"], self.rig["agent_height"]
            for name, value in NAVMESH.items():
                setattr(settings, name, value)
            if not self.sim.recompute_navmesh(self.sim.pathfinder, settings):
                self.scene = None
                raise Refusal(f"{scene}: Habitat finds no floor to build a navmesh on. {MESH_HINT}")

    def _lifted(self, point: Sequence[float]) -> Any:
        import numpy as np

        return np.array([point[0], point[1] + self.lift, point[2]], dtype=np.float32)

    def _pose(self) -> tuple[Any, float]:
        state = self.sim.get_agent_state()
        return state.position, math.remainder(2 * math.atan2(state.rotation.y, state.rotation.w), math.tau)

    def _observation(self, frames: dict[str, Any]) -> dict[str, Any]:
        lifted, yaw = self._pose()
        position = [float(lifted[0]), float(lifted[1]) - self.lift, float(lifted[2])]
        observation = {
            "rgb": frames["rgb"].copy(),  # Habitat draws the next frame into the same buffer
            "position": position,
            "yaw": yaw,
            "distance": math.inf if self.goal is None else self.distance(position, self.goal)["distance"],
            "collided": bool(self.sim.previous_step_collided),
        }
        if "depth" in frames:
            observation["depth"] = frames["depth"][..., 0]
            if not math.isfinite(frames["depth"].max()):
                raise RuntimeError("Corrupt rendering: the depth is not finite.")
        if not observation["rgb"].any():
            self._check_black(observation["rgb"], lifted, yaw)
        return observation

    def _check_repeatable(self, rgb: Any) -> None:
        first = rgb.astype(int)
        if (abs(self.sim.get_observations_at()["rgb"] - first) > 16).mean() > 0.01:
            raise RuntimeError("Corrupt rendering: the same view, drawn twice, differs.")

    def _check_black(self, rgb: Any, position: Any, yaw: float) -> None:
        """One black view may be a hole in a scan. It is a fault if it does not repeat, or if every side is black."""
        self._check_repeatable(rgb)
        sides = (_rotation(yaw + quarter * math.pi / 2) for quarter in (1, 2, 3))
        if not any(self.sim.get_observations_at(position, side)["rgb"].any() for side in sides):
            raise RuntimeError("Corrupt rendering: the view is black in every direction.")


def search(sim: Any, rig: dict[str, Any], start: Any, yaw: float, aim: Any, radius: float) -> list[tuple[Any, float]]:
    """Weighted A* over the agent's moves: the place and heading of each forward step to within `radius` of `aim`."""
    import numpy as np

    move = sim.pathfinder.try_step if rig["sliding"] else sim.pathfinder.try_step_no_sliding
    stride, half = rig["forward_step"], 180 // rig["turn_angle"]
    queue: list[Any] = [(0.0, 0, 0.0, sim.geodesic_distance(start, aim), start, yaw, [])]
    seen: set[tuple[int, ...]] = set()
    while queue and len(seen) < MAX_SEARCHED:
        _, _, cost, remaining, here, yaw, steps = heapq.heappop(queue)
        if remaining < radius:
            return steps
        if math.isinf(remaining):
            break
        for turns in sorted(range(-half, half + 1), key=abs):
            heading = yaw + math.radians(turns * rig["turn_angle"])
            wanted = here + np.array([-math.sin(heading), 0, -math.cos(heading)], np.float32) * stride
            there = np.array(move(here, wanted), np.float32)
            cell = tuple(round(float(value) * 5 / stride) for value in there)
            if cell in seen or math.dist(here, there) < 0.02:
                continue
            seen.add(cell)
            blocked = math.dist(there[::2], wanted[::2]) > 1e-3
            cramped = sim.pathfinder.distance_to_closest_obstacle(there, 0.1) < 0.05
            spent, left = cost + 1 + abs(turns) / 4 + 8 * blocked + cramped, sim.geodesic_distance(there, aim)
            entry = spent + 2 * left / stride, len(seen), spent, left, there, heading, [*steps, (here, heading)]
            heapq.heappush(queue, entry)
    raise Refusal("The expert finds no way to its target.")


def _rotation(yaw: float) -> list[float]:
    return [0.0, math.sin(yaw / 2), 0.0, math.cos(yaw / 2)]


def send(replies: BinaryIO, message: dict[str, Any]) -> None:
    arrays = {name: value for name, value in message.items() if getattr(value, "ndim", 0)}
    header = {name: value for name, value in message.items() if name not in arrays}
    header["arrays"] = [[name, array.dtype.str, array.shape] for name, array in arrays.items()]
    text = json.dumps(header).encode()
    replies.write(len(text).to_bytes(4, "big") + text)
    for array in arrays.values():
        replies.write(array.tobytes())
    replies.flush()


def serve(requests: BinaryIO, replies: BinaryIO, settings: dict[str, Any]) -> None:
    """Any error but a `Refusal` ends the worker, since Habitat's state is then unknown."""
    try:
        session = Session(**settings)
    except ModuleNotFoundError as error:
        traceback.print_exc()
        send(replies, {"missing": error.name})
        return
    send(replies, session.versions())
    for line in requests:
        method, arguments = json.loads(line)
        try:
            reply = getattr(session, method)(**arguments)
        except Refusal as error:
            reply = {"refusal": str(error)}
        send(replies, reply)


def main() -> None:
    # When the parent's end of standard input closes, Linux sends SIGIO, which ends even a worker stuck in a driver.
    fcntl.fcntl(0, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(0, fcntl.F_SETFL, fcntl.fcntl(0, fcntl.F_GETFL) | os.O_ASYNC)
    faulthandler.enable()
    here = Path(__file__).resolve().parent  # named `habitat`, so its parent must not be searched either
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() not in (here, here.parent)]
    serve(os.fdopen(int(sys.argv[1]), "rb"), os.fdopen(int(sys.argv[2]), "wb"), json.loads(sys.argv[3]))


if __name__ == "__main__":
    main()
