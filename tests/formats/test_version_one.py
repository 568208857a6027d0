"""What the first release stored still opens whole, and what a later one stores is refused by name."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from formats.record import COMMANDS, FURTHER, PLACE, contents, copy_of, movement, printed, probabilities

from geoscaffold.errors import InputError

STORED = Path(__file__).with_name("v1")
RECORDED = json.loads((STORED / "recorded.json").read_text())
SCORES = "episodes", "sr", "spl", "ne", "os", "ndtw", "sdtw"


@pytest.fixture(autouse=True)
def within_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(copy_of(STORED, tmp_path / "v1"))


def read(path):
    return json.loads(Path(path).read_text("utf-8"))


def scores(folder):
    summary = read(Path(folder, "summary.json"))
    return [run[name] for run in (summary, *summary["baselines"].values()) for name in SCORES]


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("houses", {"kind": "houses", "episodes": 6}),
        ("store", {"kind": "store", "episodes": 2}),
        ("large", {"kind": "store", "episodes": 1}),
        ("tokenizer/checkpoints/last.ckpt", {"kind": "tokenizer-checkpoint", "steps": 3}),
        ("policy/checkpoints/last.ckpt", {"kind": "policy-checkpoint", "steps": 3}),
        ("policy/export", {"kind": "export"}),
        ("int8", {"kind": "export"}),
        ("results", {"kind": "results", "episodes": 2, "sr": 0}),
        ("oracle", {"kind": "results", "episodes": 2, "sr": 1}),
        ("answers", {"kind": "answers", "questions": 3}),
    ],
)
def test_check_finds_it_whole(path, expected):
    report = json.loads(printed("check", path, "--json"))
    assert {name: report[name] for name in (*expected, "faults")} == expected | {"faults": []}


@pytest.mark.parametrize("name", ["store", "large"])
def test_a_store_gives_its_frames_and_targets(name):
    inexact = {"colours": None} | ({"rgb": None} if name == "large" else {})
    for found, recorded in zip(contents(name), RECORDED[name], strict=True):
        assert found | inexact == recorded | inexact
        assert found["colours"] == pytest.approx(recorded["colours"], abs=0.3)


@pytest.mark.parametrize("name", ["policy/export", "int8"])
def test_an_export_gives_its_probabilities(name):
    np.testing.assert_allclose(probabilities(name), RECORDED[name], atol=1e-4)


def test_a_checkpoint_exports_to_the_same_policy():
    shutil.rmtree("backbone")
    shutil.rmtree("tokenizer")
    printed("export", "policy", "--out", "again")
    np.testing.assert_allclose(probabilities("again"), RECORDED["policy/export"], atol=1e-4)


@pytest.mark.parametrize("name", ["tokenizer", "policy"])
def test_training_goes_on_as_it_would_have(name):
    assert max(RECORDED[name].values()) > 0
    assert movement(name) == pytest.approx(RECORDED[name], rel=0.01)


def test_a_new_run_starts_from_both_checkpoints():
    printed(*COMMANDS["policy"], "--out", "new", "--model.init_from", "policy", "--model.optimizer.rate", 0)
    np.testing.assert_allclose(probabilities("new/export"), RECORDED["policy/export"], atol=1e-4)


@pytest.mark.parametrize("name", ["houses", "store", "targets", "policy", "results", "oracle", "answers"])
def test_the_command_that_made_it_takes_it_as_finished(name):
    def results():
        patterns = "*.arrow", "*.glb", "*.gz", "*.safetensors", "*.jsonl"
        return {path: path.read_bytes() for pattern in patterns for path in Path().rglob(pattern)}

    before = results()
    printed(*COMMANDS[name])
    assert results() == before


@pytest.mark.parametrize("name", ["results", "oracle"])
def test_results_give_their_scores_when_totalled_or_run_again(name):
    Path(name, "summary.json").unlink()
    printed(*COMMANDS[name])
    assert scores(name) == pytest.approx(scores(STORED / name))
    printed(*COMMANDS[name], "--overwrite")
    assert scores(name) == pytest.approx(scores(STORED / name), abs=1e-4)


def test_results_go_on_their_exports_card():
    printed("card", "policy/export", "--results", "results")
    assert f"| {read('results/summary.json')['ne']:.2f} |" in Path("policy/export/README.md").read_text("utf-8")


def readers(*commands, of):
    return [pytest.param(of, command, id=f"{of}: {command[0]}") for command in commands]


def checked(path):
    return "check", path


ELSEWHERE = "--out", "elsewhere"
NEW_POLICY, NEW_TOKENIZER = (*COMMANDS["policy"], *ELSEWHERE), (*COMMANDS["tokenizer"], *ELSEWHERE)
CARD = "card", "policy/export", "--results", "results"
NEWER = [
    *readers(checked("houses"), COMMANDS["houses"], of="houses/manifest.json"),
    *readers(checked("store"), COMMANDS["store"], ("annotate", "store"), NEW_TOKENIZER, of="store/manifest.json"),
    *readers(checked("large"), COMMANDS["targets"], of="large/targets/manifest.json"),
    *readers(checked("large"), COMMANDS["targets"], of="large/targets/replay/manifest.json"),
    *readers(COMMANDS["tokenizer"], of="tokenizer/manifest.json"),
    *readers(
        *(checked("tokenizer/checkpoints/last.ckpt"), (*COMMANDS["tokenizer"], *FURTHER), NEW_POLICY),
        of="tokenizer/checkpoints/last.ckpt",
    ),
    *readers(
        *(checked("policy/checkpoints/last.ckpt"), (*COMMANDS["policy"], *FURTHER), ("export", "policy", *ELSEWHERE)),
        ("evaluate", "policy", *PLACE, *ELSEWHERE),
        of="policy/checkpoints/last.ckpt",
    ),
    *readers(
        *(checked("policy/export"), COMMANDS["results"], COMMANDS["answers"], CARD, (*COMMANDS["int8"], "--overwrite")),
        ("navigate", "policy/export", "frames", "--instruction", "Stop."),
        (*NEW_POLICY, "--model.backbone.weights", "policy/export"),
        of="policy/export/geoscaffold.json",
    ),
    *readers(checked("results"), COMMANDS["results"], of="results/manifest.json"),
    *readers(checked("results"), CARD, of="results/summary.json"),
    *readers(checked("answers"), COMMANDS["answers"], of="answers/manifest.json"),
    *readers(checked("answers"), of="answers/summary.json"),
]


@pytest.mark.parametrize(("path", "command"), NEWER)
def test_a_newer_version_is_refused_by_name(path, command):
    if path.endswith(".ckpt"):
        checkpoint = torch.load(path)
        header = checkpoint["geoscaffold"]
        header["version"] = 99
        torch.save(checkpoint, path)
    else:
        header = read(path) | {"version": 99}
        Path(path).write_text(json.dumps(header))
    before = Path(path).read_bytes()
    with pytest.raises(InputError, match=f"{path.split('/')[0]}.*: {header['kind']} format version 99 is newer"):
        printed(*command)
    assert Path(path).read_bytes() == before
