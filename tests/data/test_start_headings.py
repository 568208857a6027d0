"""Episodes and ground truth that agree on where each route starts, but not on which way it faces."""

import json
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from geoscaffold.data.episodes import Episode, GroundTruth, read_episodes, read_ground_truth
from geoscaffold.errors import InputError
from geoscaffold.evaluation.measures import require_own_truth
from geoscaffold.files import read_json, write_json


def turned(record, degrees):
    half = math.atan2(record["start_rotation"][1], record["start_rotation"][3]) + math.radians(degrees) / 2
    return record | {"start_rotation": [0, math.sin(half), 0, math.cos(half)]}


def test_a_subset_with_other_headings_is_stopped_by_check_and_score(cli, shared, tmp_path):
    folder, subset = shared / "r2r-ce/val_unseen", tmp_path / "val_unseen.json"
    (tmp_path / "val_unseen_gt.json.gz").symlink_to(folder / "val_unseen_gt.json.gz")
    records = read_json(folder / "val_unseen.json.gz")["episodes"][:1800:18]
    write_json(subset, {"episodes": [turned(record, 30 * (1 + n % 11)) for n, record in enumerate(records)]})
    paths = {record["episode_id"]: [{"position": record["start_position"], "stop": True}] for record in records}
    write_json(tmp_path / "paths.json", paths)
    score = "score", "--episodes", subset, "--paths", tmp_path / "paths.json", "--out", tmp_path / "out"
    for command in ("check", subset), score:
        with pytest.raises(InputError, match=r"start heading in 100 of 100 episodes.*v1-2 and v1-3"):
            cli(*command)
    write_json(subset, {"episodes": records})
    cli(*score)
    assert read_json(tmp_path / "out/summary.json")["episodes"] == 100


@pytest.mark.parametrize("places", [2, 3])
def test_rounded_locations_raise_no_alarm(shared, places):
    path = shared / "r2r-ce/val_unseen/val_unseen.json.gz"
    truth = read_ground_truth(path.with_name("val_unseen_gt.json.gz"))
    rounded = {name: GroundTruth(record.locations.round(places), record.actions) for name, record in truth.items()}
    require_own_truth("gt", rounded, "e", read_episodes(path))


def test_one_turned_episode_stops_an_evaluation(cli, world, tmp_path):
    document, truth = read_json(world / "train/train.json.gz"), world / "train/train_gt.json.gz"
    document["episodes"][3] = turned(document["episodes"][3], 30)
    (tmp_path / "e.json").write_text(json.dumps(document))
    place = "--episodes", tmp_path / "e.json", "--scenes", world / "scenes", "--out", tmp_path / "out"
    for command in [
        ("evaluate", "forward", *place, "--gt", truth),
        ("evaluate", truth, *place),
        ("check", tmp_path / "e.json", "--gt", truth),
    ]:
        with pytest.raises(InputError, match=r"start heading in 1 of 8 episodes.*by 30 degrees"):
            cli(*command)


def test_habitats_own_walks_raise_no_alarm_though_they_slide_along_walls(shared):
    episodes = {episode.id: episode for episode in read_episodes(shared / "habitat/episodes.json.gz")}
    require_own_truth("gt", read_ground_truth(shared / "habitat/episodes_gt.json.gz"), "e", list(episodes.values()))
    for walk in read_json(shared / "habitat/trajectories.json")["episodes"]:
        moved = [state for action, state in zip(walk["actions"], walk["steps"], strict=True) if action == 1]
        truth = GroundTruth(np.array([state["position"] for state in (walk["start"], *moved)]), tuple(walk["actions"]))
        require_own_truth("gt", {str(walk["episode_id"]): truth}, "e", [episodes[str(walk["episode_id"])]])


@given(
    actions=st.lists(st.sampled_from([1, 1, 1, 2, 3, 4, 5]), max_size=40),
    turn=st.sampled_from([10, 15, 22.5, 30]),
    yaw=st.floats(-math.pi, math.pi),
    blocked=st.sets(st.integers(0, 40), max_size=3),
)
def test_the_heading_is_found_whatever_the_turn(actions, turn, yaw, blocked):
    """As in RxR, the walk may look up and down, and a wall may cut a step short."""
    actions, facing, points = [*actions, *[1, 1, 2] * 4, 0], yaw, [np.zeros(3)]
    for number, action in enumerate(actions):
        facing += math.radians(turn) * {2: 1, 3: -1}.get(action, 0)
        if action == 1:
            points.append(
                points[-1] - (0.1 if number in blocked else 0.25) * np.array([np.sin(facing), 0.3, np.cos(facing)])
            )
    truth = {"1": GroundTruth(np.array(points), tuple(actions))}
    require_own_truth("gt", truth, "e", [Episode("1", "", "", (0, 0, 0), yaw)])
    with pytest.raises(InputError, match="start heading"):
        require_own_truth("gt", truth, "e", [Episode("1", "", "", (0, 0, 0), yaw + math.radians(turn))])
