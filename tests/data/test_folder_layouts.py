import gc
import json
import shutil
import sys

import numpy as np
import pytest
from PIL import Image

from geoscaffold.data.sources import open_trajectories
from geoscaffold.errors import InputError
from geoscaffold.files import read_json, write_json
from geoscaffold.rig import Rig

MOVES = [1, 1, 2, 3, 1, 1, 1, 2, 2, 1, 3]
NAMES = ["STOP", "MOVE_FORWARD", "TURN_LEFT", "TURN_RIGHT"]


def paint(path, step):
    """A frame whose grey level tells its step."""
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (16, 12), (10 * step,) * 3).save(path)


def steps_of(frames):
    return [round(frame.mean() / 10) for frame in frames]


def streamvln(folder, pattern="{:03}.jpg", first=1, count=2):
    records = [
        {
            "id": number,
            "video": f"images/scene_r2r_{number:06}",
            "instructions": ["Go.", "Walk."],
            "actions": [-1, *MOVES],
        }
        for number in range(count)
    ]
    for record in records:
        for step in range(len(MOVES) + 1):
            paint(folder / record["video"] / "rgb" / pattern.format(first + step), step)
    (folder / "annotations.json").write_text(json.dumps(records))
    return records


@pytest.fixture
def janus(tmp_path):
    place = {"scene_id": "mp3d/a/a.glb", "start_position": [0, 0, 0], "start_rotation": [0, 0, 0, 1]}
    records = [{"episode_id": n, "instruction": {"instruction_text": f"Route {n}. "}, **place} for n in (2, 10, 11)]
    (tmp_path / "train.json").write_text(json.dumps({"episodes": records}))
    for name in ("10", "2"):
        for step, action in enumerate([*MOVES, 0]):
            paint(tmp_path / "R2R" / "train" / name / f"step_{step:04}_{NAMES[action]}.png", step)
    return tmp_path / "R2R", tmp_path / "train.json"


@pytest.mark.parametrize(("pattern", "first"), [("{:03}.jpg", 1), ("{:03}.jpg", 0), ("frame {}.PNG", 1)])
def test_each_frame_is_labelled_with_the_next_action_and_the_last_with_stop(cli, tmp_path, capsys, pattern, first):
    folder = tmp_path / "my data"
    streamvln(folder, pattern, first)
    for stray in ("._001.jpg", "Thumbs.db", "preview.jpg"):
        (folder / "images/scene_r2r_000001/rgb" / stray).write_text("not a frame")
    source = open_trajectories(folder)
    assert (source[1].labels.tolist(), source[1].actions.tolist()) == ([*MOVES, 0], [*MOVES, 0])
    assert (source[1].scene, source[1].instructions) == ("scene", ("Go.", "Walk."))
    assert steps_of(source.rgb(1, range(12))) == list(range(12))
    assert (source.rig, source.targets, source.poses(0)) == (Rig(width=16, height=12), set(), None)
    cli("check", folder, "--json")
    report = json.loads(capsys.readouterr().out)
    assert report["labels"] == {"STOP": 2, "FORWARD": 12, "LEFT": 6, "RIGHT": 4}
    assert [(turn["frame"], turn["label"]) for turn in report["sample"]["turns"]][::7] == [(4, "FORWARD"), (11, "STOP")]
    assert any("mistakes included" in note for note in report["notes"]) == (first == 0)


def test_other_annotation_files(tmp_path):
    records = streamvln(tmp_path)
    (tmp_path / "annotations.json").rename(tmp_path / "annotations_v1-3.json")
    assert len(open_trajectories(tmp_path / "annotations_v1-3.json")) == 2
    for rank, record in enumerate(records):
        windows = {**record, "video": record["video"].replace("/", "\\"), "instructions": "Go."}
        windows["actions"] = [(float, str)[rank](action) for action in record["actions"]]
        (tmp_path / f"annotations_{rank}.json").write_text(json.dumps([windows]))
    source = open_trajectories(tmp_path)
    source.verify()
    assert source.instruction_counts.tolist() == [1, 1]
    assert source[0].labels.tolist() == source[1].labels.tolist() == [*MOVES, 0]


def test_check_lists_every_missing_and_broken_frame(shell, tmp_path):
    folders = [tmp_path / record["video"] / "rgb" for record in streamvln(tmp_path, count=4)]
    shutil.rmtree(folders[0])
    for name in ("003.jpg", "004.jpg", "009.jpg"):
        (folders[1] / name).unlink()
    (folders[2] / "005.jpg").write_bytes((folders[2] / "005.jpg").read_bytes()[:-30])
    Image.new("RGB", (12, 16)).save(folders[3] / "002.jpg")
    result = shell("check", tmp_path, "--json")
    assert result.returncode == 1
    expected = ["000000/rgb: all 12 frames", "missing: 3-4, 9.", "005.jpg: not a readable", "002.jpg: is 12x16"]
    for part, fault in zip(expected, json.loads(result.stdout)["faults"], strict=True):
        assert part in fault
    source = open_trajectories(tmp_path)
    with pytest.raises(InputError, match="all 12 frames are missing"):
        source.verify()
    with pytest.raises(InputError, match="9 frames for 12 actions"):  # never a frame under another's label
        source.rgb(1, [5])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"actions": [1, 1, 0]}, "placeholder -1"),
        ({"actions": [-1, 1, 0]}, "STOP is implied"),
        ({"actions": [-1, 700]}, "1, 2 or 3, not 700"),
        ({"instructions": []}, "is empty"),
        ({"video": 3}, "video"),
    ],
)
def test_bad_annotations_are_named(tmp_path, changes, message):
    good = {"id": 1, "video": "a", "instructions": ["Go."], "actions": [-1]}
    (tmp_path / "annotations.json").write_text(json.dumps([good, good | changes]))
    with pytest.raises(InputError, match=f"trajectory number 2 .*{message}"):
        open_trajectories(tmp_path)


def test_an_open_source_keeps_no_object_per_trajectory(tmp_path):
    [record] = streamvln(tmp_path, count=1)
    open_trajectories(tmp_path)
    (tmp_path / "annotations.json").write_text(json.dumps([{**record, "id": number} for number in range(5000)]))
    gc.collect()
    before = sys.getallocatedblocks()
    source = open_trajectories(tmp_path)
    gc.collect()
    assert len(source) == 5000
    assert sys.getallocatedblocks() - before < 1000


def test_janusvln(janus):
    folder, episodes = janus
    for path in (folder, folder / "train"):
        source = open_trajectories(path, episodes)
        source.verify()
        assert [(walk.id, walk.instructions) for walk in (source[0], source[1])] == [
            ("2", ("Route 2.",)),
            ("10", ("Route 10.",)),
        ]
        assert (source[0].labels.tolist(), source.splits) == ([*MOVES, 0], {"train"})
        np.testing.assert_array_equal(steps_of(source.rgb(1, [11, 0])), [11, 0])
    with pytest.raises(InputError, match="hold no instructions"):
        open_trajectories(folder)


def test_janusvln_gaps(cli, janus, capsys):
    folder, episodes = janus
    (folder / "train/2/step_0003_TURN_RIGHT.png").unlink()
    (folder / "train/10/step_0011_STOP.png").unlink()
    (folder / "train/11").mkdir()
    with pytest.raises(InputError, match="3 faults"):
        cli("check", folder, "--episodes", episodes)
    printed = capsys.readouterr().out
    for part in ("2: missing: 3.", "frames after step_0010_TURN_RIGHT.png are missing", "11: holds no frames"):
        assert part in printed


def rxr_walked(cli, world, folder, turn):
    """The expert's walks with this turn, saved as JanusVLN saves RxR's."""
    document = read_json(world / "train/train.json.gz")
    for record in document["episodes"]:
        record["instruction"]["language"] = "en-US"
    write_json(episodes := folder / "train_guide.json", document)
    given = "--episodes", episodes, "--scenes", world / "scenes", "--limit", 4, "--workers", 1, "--no-targets"
    cli("collect", *given, "--rig", f"small,width=4,height=3,turn_angle={turn}", "--out", folder / "store")
    for walk in map(open_trajectories(folder / "store").__getitem__, range(4)):
        for step, action in enumerate(walk.actions):
            paint(folder / "RxR/train" / walk.id / f"step_{step:04}_{NAMES[action]}.png", 0)
    return folder / "RxR", episodes


@pytest.mark.parametrize("turn", [15, 30])
def test_janusvlns_turn_is_measured_from_where_its_labels_lead(cli, world, tmp_path, turn):
    folder, episodes = rxr_walked(cli, world, tmp_path, turn)
    assert open_trajectories(folder, episodes).rig == Rig(width=16, height=12, turn_angle=turn)
    with pytest.raises(InputError, match=f"turns of {turn} degrees, not the rig's {45 - turn}"):
        cli("check", folder, "--episodes", episodes, "--quick", "--rig", f"small,turn_angle={45 - turn}")


def test_an_rxr_folder_whose_turn_cannot_be_measured_needs_a_rig(janus):
    folder, episodes = janus
    episodes.write_text(episodes.read_text().replace('"instruction_text"', '"language": "en-IN", "instruction_text"'))
    with pytest.raises(InputError, match="30 or of 15 degrees"):
        open_trajectories(folder, episodes)
    open_trajectories(folder, episodes, Rig(turn_angle=30)).verify()
