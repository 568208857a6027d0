"""Results are replaced only by results, and only what a command wrote itself is ever deleted."""

import gzip
import json
import shutil
from pathlib import Path

import pytest
from formats.record import COMMANDS, FURTHER, PLACE, contents, printed
from mishaps import LONG, OUT, at_out
from spoiling import held

from geoscaffold.data.sources import open_trajectories
from geoscaffold.errors import InputError
from geoscaffold.simulators.base import EpisodeError
from geoscaffold.simulators.embedded import EmbeddedSimulator
from geoscaffold.simulators.houses import dataset

ORACLE = at_out(COMMANDS["oracle"])
SCORE = at_out(("score", *PLACE, "--paths", "oracle/submission.json"))
SIMULATING = {"collect": LONG["collect"], "annotate": LONG["annotate"], "evaluate": ORACLE, "score": SCORE}
CARD = Path("policy/export/README.md")
EXPORT = "export", "policy", "--out", CARD.parent, "--overwrite"


def refusing(*_):
    raise EpisodeError("there is no floor")


@pytest.mark.parametrize("name", SIMULATING)
def test_results_survive_a_wrong_axis_and_a_run_in_which_no_episode_works(name, monkeypatch):
    printed(*SIMULATING[name])
    before = held(OUT)
    with pytest.raises(InputError, match="--up"):
        printed(*SIMULATING[name], "--overwrite", "--up", "y")
    assert held(OUT) == before
    with monkeypatch.context() as patch, pytest.raises(InputError, match="there is no floor"):
        patch.setattr(EmbeddedSimulator, "reset", refusing)
        printed(*SIMULATING[name], "--overwrite")
    assert held(OUT) == before
    printed(*SIMULATING[name])
    assert held(OUT) == before


@pytest.mark.parametrize("name", ["collect", "evaluate"])
def test_failures_before_the_first_result_are_kept_with_it(name, monkeypatch):
    printed(*SIMULATING[name])
    reset, first = EmbeddedSimulator.reset, open_trajectories(Path("store"))[0].id
    monkeypatch.setattr(
        EmbeddedSimulator, "reset", lambda own, walk: (refusing if walk.id == first else reset)(own, walk)
    )
    assert "there is no floor" in printed(*SIMULATING[name], "--overwrite")
    report = json.loads(printed("check", OUT, "--json"))
    assert report["errors" if name == "evaluate" else "trajectories"] == 1


def test_workers_replace_a_store_once():
    printed(*LONG["collect"], "--seed", 1)
    printed(*at_out(COMMANDS["store"][:-2]), "--workers", 2, "--overwrite")
    assert contents(OUT) == contents("store")


def test_answers_survive_a_model_that_cannot_load_and_videos_that_cannot_be_read():
    before = held("answers")
    with pytest.raises(InputError, match="not a device"):
        printed(*COMMANDS["answers"], "--overwrite", "--device", "gpu")
    for picture in Path("houses/videos").rglob("*.png"):
        picture.write_text("broken")
    with pytest.raises(InputError, match="None of the 3 videos"):
        printed(*COMMANDS["answers"], "--overwrite")
    assert held("answers") == before


@pytest.mark.parametrize("command", [COMMANDS["houses"], ("demo", "--out", "demo", "--quick")], ids=lambda c: c[0])
def test_houses_survive_an_order_that_cannot_be_met(command, monkeypatch):
    folder = Path(command[2])
    if command[0] == "demo":
        shutil.copytree("houses", folder / "houses")
        (folder / "manifest.json").write_text(json.dumps({"kind": "demo", "version": 1, "settings": {}}))
        (folder / "report.html").write_text("earlier")
    before = held(folder)
    monkeypatch.setattr(dataset, "HOUSE_TRIES", 0)
    with pytest.raises(InputError, match="too few distinct routes"):
        printed(*command, "--seed", 1, "--overwrite")
    assert held(folder) == before


def test_tables_survive_a_study_in_which_no_cell_works():
    printed(*LONG["study"])
    before = held(OUT / "tables")
    with pytest.raises(InputError, match="2 of 2 cells failed"):
        printed(*LONG["study"], "--set", "evaluate.up=y", "--overwrite")
    assert held(OUT / "tables") == before


MINE = {
    "store": ["my-labels.arrow"],
    "oracle": ["videos/mine.mp4", "parts/1-mine.jsonl.gz"],
    "answers": ["parts/1-mine.jsonl.gz"],
    "houses": ["scenes/train_mine.glb", "scenes/train_0_0077.glb", "videos/views/train_0_0000_train/99.png"],
    "targets": ["replay/my-labels.arrow"],
}


@pytest.mark.parametrize("name", MINE)
def test_files_that_look_like_ours_stay(name):
    mine = [Path("large/targets" if name == "targets" else name, path) for path in MINE[name]]
    for path in mine:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    for _ in ("as the first release left it", "with a ledger"):
        printed(*COMMANDS[name], "--overwrite")
        assert [path.read_text() for path in mine] == ["mine"] * len(mine)


def test_an_export_leaves_its_users_files_and_reads_none_as_its_weights():
    printed(*EXPORT)
    mine = [CARD.with_name(name) for name in ("vocab.json", "quantised.safetensors")]
    for path in mine:
        path.write_text("{}")
    printed(*EXPORT)
    assert (mine[0].exists(), mine[1].exists(), Path(f"{mine[1]}.kept").exists()) == (True, False, True)


def test_nothing_is_deleted_through_a_link():
    printed(*ORACLE, "--videos")
    outside = Path(shutil.move(OUT / "videos", "outside")).absolute()
    (OUT / "videos").symlink_to(outside)
    (outside / "holiday.mp4").write_text("mine")
    before = held(outside), held(OUT)
    with pytest.raises(InputError, match="videos: is a link"):
        printed(*ORACLE, "--overwrite")
    assert (held(outside), held(OUT)) == before
    for video in outside.glob("[0-9]*.mp4"):
        video.unlink()
    printed(*ORACLE, "--overwrite")
    assert (outside / "holiday.mp4").exists()


@pytest.mark.parametrize(
    ("command", "name"),
    [
        (ORACLE, "summary.json"),
        ((*ORACLE, "--overwrite"), "episodes.jsonl"),
        (LONG["study"], "tables/grid/table.tex"),
        ((*LONG["houses"], "--overwrite"), "train/train_grounding.jsonl"),
        ((*LONG["export"], "--overwrite"), "generation_config.json"),
    ],
    ids=lambda value: value if isinstance(value, str) else value[0],
)
def test_an_edited_result_is_set_aside_by_name(command, name, capsys):
    printed(*command)
    written = (OUT / name).read_text()
    for kept in f"{name}.kept", f"{name}.kept-2":
        (OUT / name).write_text(f"{written} {kept}")
        printed(*command)
        assert ((OUT / name).read_text(), (OUT / kept).read_text()) == (written, f"{written} {kept}")
        assert f"kept as {Path(kept).name}." in capsys.readouterr().err


@pytest.mark.parametrize("folder", [OUT, Path("houses")], ids=["new", "first release"])
def test_houses_make_what_is_missing_and_leave_what_was_edited(folder):
    command = (*LONG["houses"][:-1], folder)
    printed(*command)
    episodes = folder / "train/train.json.gz"
    episodes.write_bytes(gzip.compress(gzip.decompress(episodes.read_bytes()).replace(b" the ", b" that ")))
    before = held(folder)
    for pattern in "scenes/unseen*.glb", "videos/views/*/*.png", "val_seen/*_gt.json.gz", "train/*.jsonl":
        next(folder.glob(pattern)).unlink()
        said = printed(*command)
        assert held(folder).keys() == before.keys()
        assert held(folder)[episodes.relative_to(folder)] == before[episodes.relative_to(folder)]
        assert f"{episodes} has been edited" in said
    assert folder != OUT or held(folder) == before


def test_a_house_that_would_come_out_differently_is_not_mixed_in(monkeypatch):
    printed(*LONG["houses"])
    next(OUT.glob("scenes/*.glb")).unlink()
    draw = dataset.draw_house
    monkeypatch.setattr(dataset, "draw_house", lambda random: draw(random) and draw(random))
    with pytest.raises(InputError, match="now comes out differently"):
        printed(*LONG["houses"])


def annotate_card():
    CARD.write_text(CARD.read_text().replace("tags:", "license: mit\ntags:") + "\nTrained for our lab.\n")


@pytest.mark.parametrize(
    "command",
    [(*COMMANDS["policy"], *FURTHER), (*COMMANDS["policy"], *FURTHER, "--overwrite")],
    ids=["further", "afresh"],
)
def test_a_card_keeps_its_users_text_and_loses_the_scores_of_other_weights(command):
    annotate_card()
    printed("card", CARD.parent, "--results", "results")
    CARD.write_bytes(CARD.read_bytes().replace(b"\n", b"\r\n") + b"Cite us.")
    printed(*command)
    card = CARD.read_text()
    assert all(text in card for text in ("license: mit", "for our lab", "Cite us.", "| training.steps | `6` |"))
    assert "| this policy |" not in card and "| training.steps | `3` |" not in card


def test_the_same_export_keeps_its_scores_and_a_quantised_one_its_users_text():
    printed(*EXPORT)
    printed("evaluate", CARD.parent, *PLACE, "--out", OUT, "--max-steps", 1, "--no-report", "--no-baselines")
    printed("card", CARD.parent, "--results", OUT)
    annotate_card()
    before = CARD.read_text()
    printed(*EXPORT)
    assert CARD.read_text() == before
    printed(*EXPORT, "--weights", "int8", "--data", "store", "--steps", 1)
    card = CARD.read_text()
    assert "for our lab" in card and "## Quantisation" in card and "| this policy |" not in card


def test_a_card_that_was_edited_among_our_facts_is_set_aside():
    CARD.write_text(edited := CARD.read_text().replace("79 degrees", "79 degrees, as on our robot"))
    printed(*EXPORT)
    assert CARD.with_name("README.md.kept").read_text() == edited
    assert "79 degrees |" in CARD.read_text()
