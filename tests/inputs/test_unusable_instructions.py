"""An instruction that no policy can be given costs its own episode, and no other."""

import json

import pytest
from PIL import Image

from geoscaffold.data.loading import Draw
from geoscaffold.data.windows import NavigationData
from geoscaffold.errors import InputError
from geoscaffold.files import read_json, read_jsonl
from geoscaffold.schedule import DialogueSettings

LONG = "Go on. " * 1200
QUICK = "--max-steps", 2, "--no-report"


@pytest.fixture
def given(world, tmp_path):
    """Options for three episodes, of which the second has this instruction."""

    def write(**instruction):
        records = read_json(world / "train/train.json.gz")["episodes"][:3]
        for name, record in zip(("first", "wordy", "third"), records, strict=True):
            record["episode_id"] = name
        records[1]["instruction"] = instruction
        (tmp_path / "e.json").write_text(json.dumps({"episodes": records}))
        return "--episodes", tmp_path / "e.json", "--scenes", world / "scenes", "--out", tmp_path / "out"

    return write


def trained_on(source):
    data = NavigationData([source])
    data.open(DialogueSettings(window=500), {})
    draws = [Draw(0, sample, None, True) for sample in range(data.train_set.sizes[0])]
    return [window.instruction for window in data.train_set[draws].windows]


@pytest.mark.parametrize("text", [LONG, None], ids=["long", "malformed"])
def test_a_language_that_is_left_out_does_not_matter(cli, given, tmp_path, text):
    cli("evaluate", "forward", *given(instruction_text=text, language="te-IN"), *QUICK, "--languages", "en")
    assert [read_json(tmp_path / "out/summary.json")[key] for key in ("episodes", "errors")] == [2, 0]


def test_evaluate_fails_that_episode_and_lends_its_instruction_to_no_other(cli, given, trained, tmp_path, capsys):
    cli("evaluate", trained / "export", *given(instruction_text=LONG), *QUICK, "--controls")
    assert [bool(row["error"]) for row in read_jsonl(tmp_path / "out/episodes.jsonl")] == [False, True, False]
    summary = read_json(tmp_path / "out/summary.json")
    assert {run["errors"] for group in ("baselines", "controls") for run in summary[group].values()} == {1}
    assert "Episode wordy: The instruction has 8,399 characters" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("text", "cause"),
    [(LONG, "has 8,399 characters"), (" \n", "is empty"), ("ఎ" * 4100, "has 12,300 bytes")],
    ids=["long", "empty", "many tokens"],
)
def test_check_names_it_and_collect_keeps_it_from_training(cli, given, tmp_path, capsys, text, cause):
    cli("collect", *given(instruction_text=text), "--rig", "small", "--workers", 1)
    assert f"Episode wordy was left out: The instruction {cause}" in capsys.readouterr().out
    assert len(trained_on(tmp_path / "out")) == 2
    cli("check", tmp_path / "e.json", "--json")
    [note] = json.loads(capsys.readouterr().out)["notes"]
    assert "Episode wordy" in note and cause in note


def test_a_folder_of_trajectories_loses_only_that_instruction(cli, tmp_path, capsys):
    (tmp_path / "a/rgb").mkdir(parents=True)
    Image.new("RGB", (8, 6)).save(tmp_path / "a/rgb/001.jpg")
    records = [{"id": 1, "video": "a", "instructions": texts, "actions": [-1]} for texts in ([LONG], [LONG, "Go."])]
    (tmp_path / "annotations.json").write_text(json.dumps(records))
    assert trained_on(tmp_path) == ["Go."]
    cli("check", tmp_path)
    assert capsys.readouterr().out.count("trajectory a is left out: The instruction has 8,399") == 2
    (tmp_path / "annotations.json").write_text(json.dumps(records[:1]))
    with pytest.raises(InputError, match=r"no trajectory can be used.*8,399"):
        trained_on(tmp_path)
