import json

import pytest
from PIL import Image

from geoscaffold.errors import InputError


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
