"""A study whose inputs change under it. A stand-in trains, and the scores of the built-in agents are real."""

import json
import os
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml
from faults.spoiling import flip, repaint
from formats.record import PLACE, copy_of, printed

from geoscaffold.errors import InputError
from geoscaffold.files import read_json, write_json
from geoscaffold.studies import runner
from geoscaffold.studies.design import read_design
from geoscaffold.studies.plan import Planner, unfinished

STUDY = "study", "--config", "grid.yaml", "--out", "out", "--in-process"
EPISODES = Path(PLACE[1])
QUESTIONS = "houses/train/train_grounding.jsonl"
TRAIN = {"data.sources": ["large"], "data.questions": [QUESTIONS], "model.init_from": "policy"}
TRAIN |= {"model.backbone.weights": "backbone", "model.scaffold.tokenizer": "tokenizer"}
RECIPE = {"model": {"compile": False}, "trainer": {"max_steps": 1}}


@pytest.fixture(autouse=True)
def within_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(copy_of(Path(__file__).parents[1] / "formats" / "v1", tmp_path / "v1"))
    Path("recipe.yaml").write_text(yaml.safe_dump(RECIPE))


def write(**variant):
    benchmarks = {"seen": {"episodes": PLACE[1], "scenes": PLACE[3]}}
    grid = {"out": "out", "gpus": 0, "variants": {"mine": variant}, "benchmarks": benchmarks}
    Path("grid.yaml").write_text(yaml.safe_dump(grid | {"evaluate": {"rig": "small", "report": False}}))


@pytest.fixture
def ran(monkeypatch):
    """The commands that a study of one trained variant runs."""
    commands = []

    def stand_in(job):
        commands.append(job.arguments[0])
        job.folder.mkdir(parents=True)
        rates = dict.fromkeys(["success", "spl", "ne", "os", "ndtw", "sdtw", "path_length"], 1)
        (job.folder / "episodes.jsonl").write_text(json.dumps({"episode_id": "1", "scene": "a", **rates}))

    monkeypatch.setattr(runner, "_run_here", stand_in)
    write(config="recipe.yaml", train=TRAIN)
    return commands


def scored():
    return read_json(Path("out/tables/grid/results.json"))["rows"][0]["scores"]["seen"]


def test_other_episodes_get_new_scores_and_the_old_ones_stay():
    write(agent="oracle")
    printed(*STUDY)
    first, original = scored(), EPISODES.read_bytes()
    write_json(EPISODES, {"episodes": read_json(EPISODES)["episodes"][:1]})
    with pytest.raises(InputError, match=f"made with different {EPISODES}"):
        printed(*STUDY)
    printed(*STUDY, "--overwrite")
    assert (first["episodes"], scored()["episodes"]) == (2, 1)
    EPISODES.write_bytes(original)
    assert "0 commands to run" in printed(*STUDY, "--overwrite")
    assert scored() == first
    shutil.rmtree("houses")
    assert "0 commands to run" in printed(*STUDY)


@pytest.mark.parametrize(
    ("change", "again"),
    [
        (lambda: flip("policy/checkpoints/last.ckpt"), ["fit", "evaluate"]),
        (lambda: flip("tokenizer/checkpoints/last.ckpt"), ["fit", "evaluate"]),
        (lambda: flip("backbone/model.safetensors"), ["fit", "evaluate"]),
        (lambda: flip("backbone/config.json"), ["fit", "evaluate"]),
        (lambda: flip("houses/videos/views/train_0_0000_train/3.png"), ["fit", "evaluate"]),
        (lambda: shutil.rmtree("large/targets/replay"), ["fit", "evaluate"]),
        (lambda: flip(next(Path("large").glob("*.arrow")), 5000), ["fit", "evaluate"]),
        (lambda: flip("houses/train/train_gt.json.gz", 4), ["evaluate"]),
        (repaint, ["evaluate"]),
    ],
    ids=["init_from", "tokenizer", "weights", "config", "video", "targets", "frame", "truth", "scene"],
)
def test_what_depends_on_a_changed_input_is_made_again(ran, change, again):
    printed(*STUDY)
    for unread in "backbone/README.md", "houses/scenes/other.glb", "large/notes.txt", "policy/config.yaml":
        Path(unread).write_text("no input")
    printed(*STUDY)
    change()
    printed(*STUDY, "--overwrite")
    printed(*STUDY)
    assert ran == ["fit", "evaluate", *again]


def test_scores_know_the_data_of_a_model_that_was_deleted(ran):
    printed(*STUDY)
    shutil.rmtree("out/models")
    printed(*STUDY)
    flip("backbone/model.safetensors")
    printed(*STUDY, "--overwrite")
    assert ran == ["fit", "evaluate"] * 2


def test_a_replaced_agent_is_scored_again(ran):
    write(agent="policy/export")
    printed(*STUDY)
    flip("policy/export/model.safetensors")
    printed(*STUDY, "--overwrite")
    assert ran == ["evaluate"] * 2


def test_a_hub_name_is_known_by_the_files_that_were_fetched(ran, monkeypatch):
    def fetch(commit):
        shutil.copytree("backbone", f"hub/models--lab--model/snapshots/{commit}")
        Path("hub/models--lab--model/refs").mkdir(exist_ok=True)
        Path("hub/models--lab--model/refs/main").write_text(commit)

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", "hub")
    write(config="recipe.yaml", train={"model.backbone.weights": "lab/model"})
    for commit in "a", "b":
        fetch(commit)
        printed(*STUDY)
    flip("backbone/model.safetensors")
    fetch("c")
    printed(*STUDY, "--overwrite")
    assert ran == ["fit", "evaluate"] * 2


def test_a_scheduled_command_records_its_inputs(ran):
    write(agent="oracle")
    [line] = printed(*STUDY[:-1], "--commands").splitlines()[1:]
    Path(next(word for word in shlex.split(line) if word.startswith("--out="))[6:]).mkdir(parents=True)
    subprocess.run(["sh", "-ec", line.partition(" && ")[2]], check=True)
    assert "Nothing is left" in printed(*STUDY[:-1], "--commands")
    repaint()
    assert "geoscaffold evaluate" in printed(*STUDY[:-1], "--commands")


def test_an_input_that_changes_during_the_study_is_not_read_under_its_old_name(ran):
    job = unfinished(Planner(read_design(Path("grid.yaml"))).cells())[0]
    flip("backbone/model.safetensors")
    assert "backbone changed after the study began" in runner.Runner([job], Path(), [], 1, True).run()[job]


def test_how_fast_a_model_trains_does_not_rename_it_and_how_long_does(ran):
    printed(*STUDY)
    printed(*STUDY, "--set", "train.model.attention=sdpa", "--set", "train.model.feature_cache.gigabytes=1")
    assert len(ran) == 2
    printed(*STUDY, "--set", "train.trainer.max_steps=2", "--overwrite")
    assert len(ran) == 4


FIRST_RELEASE = "models/recipe_seed0-c40bcbd1bd", "scores/recipe_seed0_seen-d5b327d5f0"  # its names for `ran`'s study


def test_the_first_releases_cells_are_kept_unless_an_input_is_newer(ran):
    for name in FIRST_RELEASE:
        shutil.copytree("oracle", Path("out", name))
        Path("out", name, ".finished").touch()
    os.utime("backbone/config.json", (2e9, 2e9))
    with pytest.raises(InputError, match="is older than backbone, which it knows only by date"):
        printed(*STUDY)
    os.utime("backbone/config.json", (1e9, 1e9))
    printed(*STUDY)
    assert (ran, scored()["episodes"]) == ([], 2)
    flip("backbone/config.json")
    printed(*STUDY, "--overwrite")
    assert ran == ["fit", "evaluate"]
