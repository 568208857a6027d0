import gzip
import json
import tarfile
from io import BytesIO

import numpy as np
import pytest
from PIL import Image

from geoscaffold.data.sources import open_trajectories
from geoscaffold.errors import InputError
from geoscaffold.frames import write_video


@pytest.fixture
def report(cli, capsys):
    def run(*arguments):
        capsys.readouterr()
        cli("check", *arguments, "--json")
        return json.loads(capsys.readouterr().out)

    return run


def test_houses_and_a_collected_store(report, world, store):
    assert report(world)["splits"]["train"] == 8
    found = report(store)
    assert (found["kind"], found["trajectories"], found["labels"]["STOP"]) == ("store", 8, 8)
    assert found["targets"]["depth"] == {"embedded": found["frames"]}
    assert len(found["sample"]["turns"]) == 8


def test_results(cli, report, world, tmp_path):
    episodes = world / "train" / "train.json.gz"
    cli("evaluate", "oracle", "--episodes", episodes, "--scenes", world / "scenes", "--out", tmp_path, "--limit", 2)
    for path in (tmp_path, tmp_path / "summary.json"):
        assert [report(path)[key] for key in ("kind", "episodes", "sr")] == ["results", 2, 1]
    (tmp_path / "summary.json").unlink()
    with pytest.raises(InputError, match="unfinished"):
        report(tmp_path)


def test_images(report, tmp_path):
    Image.new("RGB", (8, 6)).save(tmp_path / "1.JPG")
    Image.new("I;16", (4, 3)).save(tmp_path / "1.depth.png")
    found = report(tmp_path)
    assert (found["kind"], found["colour"], found["depth"]) == ("images", {"8x6": 1}, {"4x3": 1})
    with pytest.raises(InputError, match="are for trajectories"):
        report(tmp_path, "--quick")
    (tmp_path / "2.png").touch()
    with pytest.raises(InputError, match=r"1 fault.*2\.png"):
        report(tmp_path)


@pytest.mark.parametrize("text", ["", "3", "[]", "[3]", "{}", '{"a": []}', '{"episodes": 3}', '{"video": 1}'])
def test_anything_else_is_refused_by_name(report, tmp_path, text):
    (tmp_path / "odd.json").write_text(text)
    with pytest.raises(InputError, match=r"odd\.json"):
        report(tmp_path / "odd.json")


def test_instructions_cannot_steer_the_terminal(cli, tmp_path, capsys):
    (tmp_path / "a" / "rgb").mkdir(parents=True)
    Image.new("RGB", (8, 6)).save(tmp_path / "a" / "rgb" / "001.jpg")
    record = {"id": 1, "video": "a", "instructions": "Go\x1b[2J\nfault: no", "actions": [-1]}
    (tmp_path / "annotations.json").write_text(json.dumps([record]))
    cli("check", tmp_path / "annotations.json")
    assert r"instruction: Go\x1b[2J\nfault: no" in capsys.readouterr().out


def test_scenes(report, world, shared):
    found = report(next((world / "scenes").glob("*.glb")))
    assert (found["kind"], found["notes"]) == ("scene", []) and 2 < found["metres"]["z"] < 4
    assert "--up y" in report(shared / "meshes/simulation_model.glb")["notes"][0]


def packed_as_tar():
    with tarfile.open(fileobj=(file := BytesIO()), mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("images"))
    return file.getvalue()


def habitat_task(**fields):
    record = {"episode_id": "0", "scene_id": "a.glb", "start_position": [0, 0, 0], "start_rotation": [0, 0, 0, 1]}
    return gzip.compress(json.dumps({"episodes": [record | fields]}).encode())


@pytest.mark.parametrize(
    ("name", "data", "what"),
    [
        ("walk.bag", b"#ROSBAG V2.0\n\xe5\x00", "ROS 1 bag"),
        ("images.tar.gz", packed_as_tar(), "tar archive"),
        ("val.json.gz", habitat_task(object_category="bed", goals=[]), "ObjectNav"),
        ("val.json", b'{"episodes": [], "category_to_task_category_id": {"bed": 0}}', "ObjectNav"),
        ("val.json.gz", habitat_task(goals=[{"position": [1, 0, 1]}]), "PointNav"),
        ("R2R_val.json", b'[{"scan": "a", "path": ["b"], "heading": 1, "instructions": []}]', "Matterport's graph"),
        ("a.bin", bytes(range(255, 0, -1)), "does not know"),
        ("notes.txt", "Go to the café.".encode("cp1252"), "does not know"),
        ("episodes", '{"a": "é"}'.encode("utf-16"), "Save it as UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_no_command_reads_is_named_for_what_it_is(report, tmp_path, name, data, what):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(InputError, match=f"{name}: .*{what}"):
        report(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "what"),
    [("bag", "ROS 2 bag"), ("interndata-n1", "LeRobot"), ("navila/R2R", "NaVILA"), ("navila", "further down.*R2R")],
)
def test_check_and_training_say_the_same_of_other_layouts(report, shared, name, what):
    for read in report, open_trajectories:
        with pytest.raises(InputError, match=what):
            read(shared / "samples" / name)


def test_other_commands_name_another_tasks_episodes_too(cli, tmp_path):
    (tmp_path / "val.json.gz").write_bytes(habitat_task(object_category="bed"))
    with pytest.raises(InputError, match="ObjectNav"):
        cli("collect", "--episodes", tmp_path / "val.json.gz", "--scenes", tmp_path, "--out", tmp_path / "out")


def test_images_in_an_unknown_layout_are_not_called_faultless(cli, tmp_path, capsys):
    Image.new("RGB", (8, 6)).save(tmp_path / "step_0.jpg")
    (tmp_path / "action_list.json").write_text("[0]")
    cli("check", tmp_path)
    said = capsys.readouterr().out
    assert "no policy can be trained" in said and "does not know the layout of action_list.json" in said
    assert "No faults" not in said


def test_a_video_is_known_under_any_videos_suffix(report, tmp_path):
    with write_video(tmp_path / "a.mpeg", 16, 12, 5) as add:
        add(np.zeros((12, 16, 3), np.uint8))
    assert report(tmp_path / "a.mpeg")["frames"] == 1
