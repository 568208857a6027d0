"""The embedded simulator against recordings of real Habitat."""

import json
import math
from itertools import pairwise

import numpy as np
import pytest
from PIL import Image

from geoscaffold.data.episodes import Episode
from geoscaffold.rig import Action, Rig
from geoscaffold.simulators.embedded import EmbeddedSimulator


@pytest.fixture(scope="module")
def folder(shared):
    return shared / "habitat"


def place(simulator, position, rotation=(0, 0, 0, 1), goal=None):
    yaw = 2 * math.atan2(rotation[1], rotation[3])
    return simulator.reset(Episode("1", "apartment/apartment.glb", "", tuple(position), yaw, goal and tuple(goal)))


def test_colour_and_depth(folder):
    simulator = EmbeddedSimulator(folder / "scenes", Rig(width=160, height=120), targets=True)
    depths = np.load(folder / "frames/depth.npz")["depth_mm"] / 1000
    for frame in json.loads((folder / "frames/poses.json").read_text())["frames"]:
        seen = place(simulator, frame["agent_position"], frame["agent_rotation"])
        assert (abs(seen.targets["depth"] - depths[frame["index"]]) < 0.01).mean() > 0.999
        assert (seen.rgb == np.array(Image.open(folder / "frames" / frame["rgb"]))).all(2).mean() > 0.999
        assert set(seen.targets) == {"depth", "traversability"}


def test_every_recorded_step(folder):
    simulator = EmbeddedSimulator(folder / "scenes", Rig(width=1, height=1))
    free, touching = [], []
    for episode in json.loads((folder / "trajectories.json").read_text())["episodes"]:
        for action, (before, after) in zip(
            episode["actions"], pairwise([episode["start"], *episode["steps"]]), strict=True
        ):
            start = place(simulator, before["position"], before["rotation"])
            seen = simulator.step(action)
            yaw = 2 * math.atan2(after["rotation"][1], after["rotation"][3])
            assert abs(math.remainder(seen.yaw - yaw, math.tau)) < 1e-4
            error = math.dist(seen.position, after["position"])
            if action != Action.FORWARD:
                assert error < 1e-3
                continue
            # Habitat does not call a slide a collision if it comes out as long as a whole step.
            straight = np.add(start.position, [-0.25 * math.sin(yaw), 0, -0.25 * math.cos(yaw)])
            (free if math.dist(straight, after["position"]) < 1e-3 else touching).append(error)
    assert len(free) > 790
    assert max(free) < 1e-3
    assert np.median(touching) < 0.06


def test_geodesics_and_expert(folder):
    simulator = EmbeddedSimulator(folder / "scenes", Rig(width=1, height=1))
    recorded = json.loads((folder / "geodesics.json").read_text())
    errors = []
    for pair in recorded["pairs"]:
        seen = place(simulator, pair["start"], goal=pair["end"])
        errors.append(abs(seen.distance / pair["distance"] - 1))
        assert simulator.distance(pair["end"], pair["start"]) == pytest.approx(seen.distance, abs=1e-3)
        for _ in range(200):
            if (action := simulator.expert(pair["end"], 0.25)) == Action.STOP:
                break
            seen = simulator.step(action)
        assert action == Action.STOP
        assert seen.distance < 0.25
    assert np.median(errors) < 0.02
    for pair in recorded["unreachable_pairs"]:
        assert simulator.distance(pair["start"], pair["end"]) == math.inf
