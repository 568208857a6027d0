import gzip
import json
import math
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from geoscaffold.data.episodes import (
    find_ground_truth,
    parse_episodes,
    read_episodes,
    read_ground_truth,
    split_of,
)
from geoscaffold.data.splits import named_split
from geoscaffold.errors import InputError

TEXTS = {"en-US": "Go left.", "en-IN": "Go right.", "hi-IN": "बाएं मुड़ें।", "te-IN": "ఎడమవైపు తిరగండి."}


def record(number=1, **changes):
    return {
        "episode_id": number,
        "scene_id": "data/scene_datasets/mp3d/a/a.glb",
        "start_position": [1, 0, 2],
        "start_rotation": [0, 0, 0, 1],
        "goals": [{"position": [4, 0, 2], "radius": 3.0}],
        "instruction": {"instruction_text": "Go. "},
        **changes,
    }


def write(path, *records):
    path.write_text(json.dumps({"episodes": records}))
    return path


@pytest.mark.parametrize(("split", "count", "goals"), [("val_unseen", 1839, 1839), ("test", 3408, 0)])
def test_check_reads_the_real_r2r_ce_files(cli, shared, capsys, split, count, goals):
    cli("check", shared / "r2r-ce" / split / f"{split}.json.gz", "--json")
    report = json.loads(capsys.readouterr().out)
    assert (report["kind"], report["episodes"], report["with_goals"]) == ("episodes", count, goals)
    assert (report["split"], report["faults"]) == (split, [])


def test_real_ground_truth_first_moves_along_our_heading(shared):
    path = shared / "r2r-ce" / "val_unseen" / "val_unseen.json.gz"
    truth, episodes, agreeing = read_ground_truth(find_ground_truth(path)), read_episodes(path), 0
    for episode in episodes:
        turns = truth[episode.id].actions[: truth[episode.id].actions.index(1)]
        yaw = episode.yaw + math.radians(15) * (turns.count(2) - turns.count(3))
        x, _, z = truth[episode.id].locations[1] - episode.start
        agreeing += math.dist((x, z), (-0.25 * math.sin(yaw), -0.25 * math.cos(yaw))) < 0.01
    assert agreeing > 0.9 * len(episodes)  # the rest slide along a wall


@given(st.floats(-math.pi, math.pi), st.sampled_from([1, -1]))
def test_yaw_agrees_with_scipy(angle, sign):
    rotation = Rotation.from_euler("y", angle)
    [episode] = parse_episodes({"episodes": [record(start_rotation=(sign * rotation.as_quat()).tolist())]}, Path())
    assert rotation.apply([0, 0, -1]) == pytest.approx([-math.sin(episode.yaw), 0, -math.cos(episode.yaw)], abs=1e-9)


def test_rxr_with_all_its_scripts(cli, tmp_path, capsys):
    records = [
        record(
            str(number),
            goals=None,
            instruction={"instruction_id": str(90 + number), "instruction_text": text, "language": language},
        )
        for number, (language, text) in enumerate(TEXTS.items())
    ]
    path = tmp_path / "val_seen_follower.json.gz"
    path.write_bytes(gzip.compress(json.dumps({"episodes": records}, ensure_ascii=False).encode("utf-8-sig")))
    episodes = read_episodes(path)
    assert {episode.language: episode.instruction for episode in episodes} == TEXTS
    assert (episodes[0].scene, episodes[0].goal, episodes[0].instruction_id) == ("mp3d/a/a.glb", None, "90")
    assert [episode.id for episode in read_episodes(path, ["en"])] == ["0", "1"]
    assert [episode.id for episode in read_episodes(path, ["TE", "en-us"])] == ["0", "3"]
    with pytest.raises(InputError, match="no episodes in language 'e', only in en-IN, en-US, hi-IN, te-IN"):
        read_episodes(path, ["e"])
    cli("check", path, "--json")
    report = json.loads(capsys.readouterr().out)
    assert (report["split"], report["role"], report["languages"]) == ("val_seen", "follower", dict.fromkeys(TEXTS, 1))


@pytest.mark.parametrize(
    ("name", "split", "held_out"),
    [
        ("train/train_guide.json.gz", "train", False),
        ("test_challenge/test_challenge_guide.json.gz", "test_challenge", True),
        ("envdrop/envdrop.json.gz", "envdrop", False),
        ("scalevln_subset_150k.json.gz", "scalevln", False),
        ("val_unseen/mine.json", "val_unseen", True),
        ("Val-Unseen.JSON", "val_unseen", True),
        ("test_runs/latest_interval.json", None, False),
    ],
)
def test_splits(name, split, held_out):
    assert (split_of(Path(name)), bool(named_split(Path(name)))) == (split, held_out)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"episode_id": "1"}, "2 episodes have the id 1"),
        ({"start_position": [0, 1]}, "number 2 .*three numbers"),
        ({"start_position": [0, math.nan, 0]}, "not finite"),
        ({"start_position": [0, 10**400, 0]}, "too large"),
        ({"start_rotation": [0.7, 0, 0.7, 0]}, "x, y, z, w order"),
        ({"instruction": {}}, "has no 'instruction_text'"),
        ({"instruction": {"instruction_text": None}}, "an instruction is text"),
        ({"scene_id": None}, "scene_id"),
    ],
)
def test_bad_episodes_are_named(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        read_episodes(write(tmp_path / "e.json", record(), record(2, **changes)))


def test_check_finds_ground_truth_of_another_split(cli, tmp_path, capsys):
    path = write(tmp_path / "e.json", record(1), record(2), record(3))
    truth = {"1": {"locations": [[1, 0, 2]], "actions": [0]}, "2": {"locations": [[9, 0, 2]], "actions": [1, 0]}}
    (tmp_path / "e_gt.json").write_text(json.dumps(truth))
    with pytest.raises(InputError, match="2 faults"):
        cli("check", path)
    printed = capsys.readouterr().out
    assert "episode 2 starts 8.0 m away" in printed
    assert "has no episode 3" in printed
    cli("check", tmp_path / "e_gt.json", "--json")
    assert json.loads(capsys.readouterr().out)["actions"] == {"STOP": 2, "FORWARD": 1, "LEFT": 0, "RIGHT": 0}
