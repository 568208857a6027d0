"""Against the real Habitat: in this interpreter, and in the one that GEOSCAFFOLD_HABITAT_PYTHON names."""

import gzip
import json
import math
import os
import shutil
import signal
import sys
from contextlib import closing
from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import pytest
import trimesh
from PIL import Image

from geoscaffold.data.episodes import Episode, read_episodes
from geoscaffold.data.store import Store
from geoscaffold.evaluation.rollout import rollout
from geoscaffold.files import read_json, read_jsonl
from geoscaffold.rig import RIGS, Action, Rig
from geoscaffold.simulators.base import EpisodeError, SimulatorCrash
from geoscaffold.simulators.embedded import EmbeddedSimulator
from geoscaffold.simulators.expert import RouteExpert
from geoscaffold.simulators.habitat import HabitatSimulator

INTERPRETERS = {"this": find_spec("habitat_sim") and sys.executable, "other": os.getenv("GEOSCAFFOLD_HABITAT_PYTHON")}
PYTHON = INTERPRETERS["other"] or INTERPRETERS["this"]
HABITAT = ("--simulator", "habitat")
QUICK = ("--workers", 1, "--no-baselines", "--no-report")
RIG = Rig(width=160, height=120)
STOREY = 16 * 0.17

pytestmark = pytest.mark.skipif(not PYTHON, reason="Habitat is not installed; set GEOSCAFFOLD_HABITAT_PYTHON")


@pytest.fixture(params=INTERPRETERS)
def python(request):
    return INTERPRETERS[request.param] or pytest.skip(f"no Habitat in {request.param} interpreter")


@pytest.fixture(scope="module")
def reference(shared):
    return shared / "habitat"


@pytest.fixture(scope="module")
def habitat(tmp_path_factory):
    """One worker for most tests, which name their scenes by absolute path."""
    with closing(HabitatSimulator(tmp_path_factory.mktemp("scenes"), RIG, targets=True)) as simulator:
        yield simulator


@pytest.fixture(scope="module")
def apartment(reference):
    return Episode("0", str(reference / "scenes/apartment/apartment.glb"), "", (1.0, 0.199999, -1.0), 0.0)


def yaw_of(rotation):
    return 2 * math.atan2(rotation[1], rotation[3])


def write_boxes(path, boxes, rgb=(200, 150, 100)):
    """Boxes as (low corner, high corner) in Habitat's frame, saved Z-up."""
    mesh = trimesh.util.concatenate([trimesh.creation.box(bounds=bounds) for bounds in boxes])
    mesh.apply_transform(trimesh.transformations.rotation_matrix(math.pi / 2, (1, 0, 0)))
    mesh.visual = trimesh.visual.TextureVisuals(material=trimesh.visual.material.PBRMaterial(baseColorFactor=rgb))
    mesh.export(path)
    return str(path)


def test_recorded_episodes_replay(reference, python):
    episodes = {episode.id: episode for episode in read_episodes(reference / "episodes.json.gz")}
    recordings = read_json(reference / "trajectories.json")["episodes"]
    assert len(recordings) == 24
    with closing(HabitatSimulator(reference / "scenes", RIGS["small"], python=python)) as simulator:
        for recorded in recordings:
            seen = [simulator.reset(episodes[str(recorded["episode_id"])])]
            seen += [simulator.step(Action(action)) for action in recorded["actions"]]
            for ours, theirs in zip(seen, [recorded["start"], *recorded["steps"]], strict=True):
                assert math.dist(ours.position, theirs["position"]) < 1e-4
                assert abs(math.remainder(ours.yaw - yaw_of(theirs["rotation"]), math.tau)) < 1e-4
                assert ours.distance == pytest.approx(theirs["distance_to_goal"], abs=1e-4)
                assert ours.collided == theirs.get("collided", False)
                assert not ours.targets


def test_evaluate_gives_the_recorded_measures(cli, reference, python, tmp_path):
    recordings = {str(entry["episode_id"]): entry for entry in read_json(reference / "trajectories.json")["episodes"]}
    actions = tmp_path / "actions_gt.json.gz"
    replayed = {
        key: {"actions": entry["actions"], "locations": [entry["start"]["position"]]}
        for key, entry in recordings.items()
    }
    actions.write_bytes(gzip.compress(json.dumps(replayed).encode()))
    inputs = "--episodes", reference / "episodes.json.gz", "--scenes", reference / "scenes", "--rig", "small"
    cli("evaluate", actions, *inputs, "--out", tmp_path / "out", *HABITAT, "--habitat-python", python, *QUICK)
    rows = read_jsonl(tmp_path / "out" / "episodes.jsonl")
    assert len(rows) == 24
    names = {"success": "success", "spl": "spl", "ne": "distance_to_goal", "os": "oracle_success", "ndtw": "ndtw"}
    for row in rows:
        measures = recordings[str(row["episode_id"])]["measures"]
        assert {name: row[name] for name in names} == pytest.approx(
            {name: measures[theirs] for name, theirs in names.items()}, abs=1e-4
        )


def test_frames_and_raw_depth_match_the_recording(habitat, reference, apartment):
    depths = np.load(reference / "frames/depth.npz")["depth_mm"] / 1000
    for frame, depth in zip(read_json(reference / "frames/poses.json")["frames"], depths, strict=True):
        seen = habitat.reset(replace(apartment, start=frame["agent_position"], yaw=yaw_of(frame["agent_rotation"])))
        assert (seen.rgb == np.array(Image.open(reference / "frames" / frame["rgb"]))).mean() > 0.995
        assert (abs(seen.targets["depth"] - depth) < 0.005).mean() > 0.995
        assert seen.distance == math.inf


def test_geodesics_and_floor_plan(habitat, reference, apartment):
    habitat.reset(apartment)
    recorded = read_json(reference / "geodesics.json")
    for pair in recorded["pairs"]:
        assert habitat.distance(pair["start"], pair["end"]) == pytest.approx(pair["distance"], abs=1e-4)
    plan = habitat.floor_plan()
    floor = read_json(reference / "navmesh.json")["islands"][0]
    assert plan.free.sum() * plan.cell**2 == pytest.approx(floor["area"], rel=0.1)
    starts = np.array([pair["start"] for pair in recorded["pairs"]])
    columns, rows = ((starts[:, [0, 2]] - plan.origin) // plan.cell).astype(int).T
    assert plan.free[rows, columns].mean() > 0.95
    for pair in recorded["unreachable_pairs"]:
        assert habitat.reset(replace(apartment, start=pair["start"], goal=pair["end"])).distance == math.inf
        with pytest.raises(EpisodeError, match="no way"):
            habitat.expert(pair["end"], 0.25)


def test_a_shipped_navmesh_rules_its_own_scene_only(habitat, reference, apartment, tmp_path):
    pair = read_json(reference / "geodesics.json")["pairs"][0]
    shutil.copy(reference / "scenes/apartment/apartment.navmesh", tmp_path / "shipped.navmesh")
    for name, expected in ("shipped", pair["distance"]), ("bare", math.dist(pair["start"], pair["end"])):
        scene = write_boxes(tmp_path / f"{name}.glb", [((-1, -0.1, -10), (13, 0, 1))])
        seen = habitat.reset(replace(apartment, scene=scene, start=pair["start"], goal=pair["end"]))
        assert seen.distance == pytest.approx(expected, abs=1e-4)


def test_the_expert_is_habitats_follower(habitat, reference, apartment):
    truth = read_json(reference / "episodes_gt.json.gz")
    for episode in read_episodes(reference / "episodes.json.gz")[:4]:
        habitat.reset(replace(episode, scene=apartment.scene))
        for action in truth[episode.id]["actions"]:
            assert habitat.expert(episode.goal, 0.25) == action
            habitat.step(Action(action))


def expert_pilot(episode):
    expert = RouteExpert(episode)
    return lambda walk: expert.action(walk.simulator, walk.observation)


@pytest.fixture
def climb(tmp_path):
    ground, upstairs = ((-3, -0.1, -8), (3, 0, 2)), ((-3, STOREY - 0.1, -8), (3, STOREY, -4.48))
    steps = [((1, 0, -0.28 * (step + 1)), (2.2, 0.17 * (step + 1), -0.28 * step)) for step in range(16)]
    scene = write_boxes(tmp_path / "two floors.glb", [ground, upstairs, *steps])
    return Episode("up", scene, "", (-2.0, 0.0, -6.0), 0.0, goal=(-2.0, STOREY, -6.0))


def test_the_expert_climbs_to_a_second_floor(habitat, climb, tmp_path):
    down = replace(climb, start=climb.goal, goal=climb.start)
    for walk in rollout([climb, down], [habitat], expert_pilot):
        assert walk.error is None and walk.stopped
        assert walk.distances[0] > 12  # by the stairs, although the goal is straight above or below
        assert walk.distances[-1] < 0.25
        assert walk.positions[-1][1] == pytest.approx(walk.episode.goal[1], abs=0.02)
        plan = habitat.floor_plan()
        assert (plan.free.sum() * plan.cell**2 < 25) == (walk.episode is climb)  # upstairs is the smaller floor
    assert [path.name for path in tmp_path.iterdir()] == ["two floors.glb"]


@pytest.mark.parametrize("start_height", [0.0, 0.2])
def test_without_a_navmesh_the_camera_is_above_the_start(habitat, tmp_path, start_height):
    scene = write_boxes(tmp_path / "floor.glb", [((-9, -0.13, -9), (9, 0, 9))])
    views = [habitat.reset(Episode("0", scene, "", (0.0, start_height, 0.0), 0.0))]
    views += [habitat.step(action) for action in (Action.FORWARD, Action.LEFT, Action.FORWARD)]
    for seen in views:
        height = seen.targets["depth"][-1, 80] * (RIG.height / 2 - 0.5) / RIG.focal
        assert height == pytest.approx(start_height + 1.25, abs=0.002)
        assert seen.position[1] == pytest.approx(start_height, abs=1e-4)


def test_the_rxr_rig_reaches_habitat_and_its_expert_climbs_without_sliding(reference, apartment, climb):
    rig = replace(RIGS["rxr"], width=64, height=48, agent_radius=0.18)
    with closing(HabitatSimulator(reference, rig, targets=True)) as simulator:
        seen = simulator.reset(apartment)
        height = seen.targets["depth"][-1, 32] * 23.5 / rig.focal
        assert height == pytest.approx(0.2 + 0.88, abs=0.01)
        assert simulator.step(Action.LEFT).yaw == pytest.approx(math.radians(30))
        walked = [simulator.step(Action.FORWARD) for _ in range(12)]
        climbs = [replace(climb, start=(-2.0 + step / 7, 0.0, -6.0), yaw=step) for step in range(12)]
        for walk in rollout(climbs, [simulator], expert_pilot):
            assert walk.stopped and walk.distances[-1] < 0.25 and not any(walk.collisions)
    assert walked[-1].collided
    assert math.dist(walked[-1].position, walked[-3].position) < 0.01  # no sliding along the wall


def test_black_rendering_is_a_crash_but_one_black_view_is_not(habitat, tmp_path):
    ledge = write_boxes(tmp_path / "ledge.glb", [((-4, -0.1, 0), (4, 0, 8))])
    assert not habitat.reset(Episode("0", ledge, "", (0.0, 0.0, 0.5), 0.0)).rgb.any()
    assert habitat.step(Action.FORWARD).position == pytest.approx((0, 0, 0.25), abs=1e-4)
    black = write_boxes(tmp_path / "black.glb", [((-4, -0.1, 0), (4, 0, 8))], rgb=(0, 0, 0))
    with pytest.raises(SimulatorCrash, match="black in every direction"):
        habitat.reset(Episode("0", black, "", (0.0, 0.0, 0.5), 0.0))


def test_bad_scenes_fail_only_their_episodes(habitat, apartment, tmp_path):
    (tmp_path / "broken.glb").write_bytes(b"not a mesh")
    shutil.copy(apartment.scene, tmp_path / "copy.glb")
    (tmp_path / "copy.navmesh").write_bytes(b"not a navmesh")
    write_boxes(tmp_path / "elsewhere.glb", [((20, -0.1, 0), (24, 0, 4))])
    cases = {"broken": "broken.glb", "copy": "copy.navmesh: not a navmesh", "elsewhere": "nowhere to stand"}
    for name, message in cases.items():
        with pytest.raises(EpisodeError, match=message):
            habitat.reset(replace(apartment, scene=str(tmp_path / f"{name}.glb")))
    assert habitat.reset(apartment).rgb.any()


def test_an_episode_is_retried_after_its_worker_is_killed(habitat, apartment):
    def pilot(walk):
        if walk.attempt == 1 and len(walk.actions) == 2:
            os.kill(habitat.worker.pid, signal.SIGKILL)
        return Action.FORWARD if len(walk.actions) < 4 else Action.STOP

    (walk,) = rollout([apartment], [habitat], lambda episode: pilot)
    assert (walk.attempt, walk.error) == (2, None)
    assert walk.positions[-1] == pytest.approx((1, 0.2, -2), abs=1e-4)


def test_a_camera_over_the_scene_is_refused(apartment, tmp_path):
    simulator = HabitatSimulator(tmp_path, replace(RIG, camera_height=3))
    with closing(simulator), pytest.raises(EpisodeError, match=r"ends 2\.40 m above the start, under a camera_height"):
        simulator.reset(apartment)


def test_generated_houses_look_the_same_in_both_simulators(habitat, world):
    embedded = EmbeddedSimulator(world / "scenes", RIG, targets=True)
    for episode in read_episodes(world / "val_unseen/val_unseen.json.gz"):
        ours, theirs = embedded.reset(episode), habitat.reset(replace(episode, scene=world / "scenes" / episode.scene))
        assert (abs(ours.rgb.astype(int) - theirs.rgb).max(axis=2) <= 2).mean() > 0.98
        assert (abs(ours.targets["depth"] - theirs.targets["depth"]) < 0.01).mean() > 0.98
        assert theirs.position == pytest.approx(ours.position, abs=1e-4)
        assert theirs.distance == pytest.approx(ours.distance, rel=0.2)


@pytest.mark.parametrize("agent", ["oracle", "val_unseen/val_unseen_gt.json.gz"])
def test_the_expert_and_the_embedded_experts_actions_succeed(cli, world, tmp_path, agent):
    inputs = "--episodes", world / "val_unseen/val_unseen.json.gz", "--scenes", world / "scenes", "--rig", "small"
    cli("evaluate", agent if agent == "oracle" else world / agent, *inputs, "--out", tmp_path, *HABITAT, *QUICK)
    assert read_json(tmp_path / "summary.json")["sr"] == 1
    assert "habitat-sim" in (tmp_path / "summary.json").read_text()
    assert not list(world.rglob("*.navmesh"))


def test_collect_records_depth(cli, world, store, tmp_path):
    inputs = "--episodes", world / "train/train.json.gz", "--scenes", world / "scenes", "--rig", "small"
    cli("collect", *inputs, "--out", tmp_path, *HABITAT, "--workers", 1)
    ours, embedded = Store(tmp_path), Store(store)
    assert len(ours) == len(embedded) and ours.targets == {"depth", "pose"}
    indices = {embedded[index].id: index for index in range(len(embedded))}
    for index in range(len(ours)):
        (depth,), (expected,) = ours.target("depth", index, [0]), embedded.target("depth", indices[ours[index].id], [0])
        assert (abs(depth - expected) < 0.01).mean() > 0.97


def test_the_whole_recipe_runs_with_a_dagger_round(cli, fit_arguments, world, tmp_path):
    habitat = (*HABITAT, "--habitat-python", PYTHON, "--workers", 1, "--scenes", world / "scenes")
    train = ("--episodes", world / "train/train.json.gz")
    expert, dagger = tmp_path / "expert", tmp_path / "dagger"
    cli("collect", *train, *habitat, "--rig", "small", "--out", expert)
    cli(
        *("fit", "--config", "configs/tokenizer.yaml", "--config", "configs/demo/tokenizer.yaml"),
        *("--data.sources", f"[{expert}]", "--trainer.max_steps", 10, "--out", tmp_path / "tokenizer"),
    )
    scaffold = ("--config", "configs/ablation/depth-only.yaml", "--model.scaffold.tokenizer", tmp_path / "tokenizer")
    cli(*fit_arguments(tmp_path / "first", *scaffold, "--data.sources", f"[{expert}]"))

    cli("collect", *train, *habitat, "--policy", tmp_path / "first/export", "--streams", 1, "--out", dagger)
    walks = Store(dagger)
    assert any((walks[index].actions != walks[index].labels).any() for index in range(len(walks)))
    both = ("--data.sources", f"[{expert}, {dagger}]", "--model.init_from", tmp_path / "first")
    cli(*fit_arguments(tmp_path / "second", *scaffold, *both))
    cli("export", tmp_path / "second", "--out", tmp_path / "export")

    unseen = ("--episodes", world / "val_unseen/val_unseen.json.gz", "--streams", 1, "--max-steps", 20)
    cli("evaluate", tmp_path / "export", *unseen, *habitat, "--no-report", "--out", tmp_path / "eval")
    rows = read_jsonl(tmp_path / "eval/episodes.jsonl")
    assert [row["error"] for row in rows] == [None] * 8
