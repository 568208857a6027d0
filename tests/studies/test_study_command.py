"""Running a study: with agents that need no training, or with a stand-in for the commands."""

import csv
import json
import os
import subprocess
import sys
import time
from itertools import combinations
from pathlib import Path

import pytest
import yaml
from filelock import FileLock
from markdown_it import MarkdownIt

from geoscaffold.errors import InputError
from geoscaffold.studies import runner
from geoscaffold.studies import study as command
from geoscaffold.studies.design import read_design
from geoscaffold.studies.plan import Planner

AWKWARD = "=1+1 | *a* <b>_x_</b> & 50% $y$ \\end{table} #[z](u) `c` नमस्ते"

# Notes when it ran and on what, and scores four episodes.
STAND_IN = """
import json, os, pathlib, sys, time
options = dict(word.partition("=")[::2] for word in sys.argv[1:])
out, start = pathlib.Path(options["--out"]), time.time()
out.mkdir(parents=True, exist_ok=True)
time.sleep(0.3)
if options.get("--seed_everything") == "13":
    os.kill(os.getpid(), 9)
note = [sys.argv[1], os.environ["CUDA_VISIBLE_DEVICES"], options.get("--trainer.devices"), start, time.time()]
(out / "note.json").write_text(json.dumps(note))
rates = dict.fromkeys(["success", "spl", "ne", "os", "ndtw", "sdtw", "path_length"], 1)
(out / "episodes.jsonl").write_text("".join(json.dumps({"episode_id": n, "scene": n, **rates}) + "\\n" for n in "abcd"))
"""


@pytest.fixture
def write(world, tmp_path):
    def write(**settings):
        benchmark = {"episodes": str(world / "val_unseen" / "val_unseen.json.gz"), "scenes": str(world / "scenes")}
        defaults = {
            "out": str(tmp_path / "it's a $study"),
            "variants": {"forward": {"agent": "forward"}, "oracle": {"agent": "oracle"}},
            "benchmarks": {"unseen": benchmark},
            "evaluate": {"rig": "small", "baselines": False, "report": False},
            "gpus": 0,
        }
        (tmp_path / "mine.yaml").write_text(yaml.safe_dump(defaults | settings, sort_keys=False))
        return tmp_path / "mine.yaml"

    return write


@pytest.fixture
def tables(tmp_path):
    return tmp_path / "it's a $study" / "tables" / "mine"


@pytest.fixture
def stand_in(monkeypatch):
    monkeypatch.setattr(runner, "CHILD", (sys.executable, "-S", "-c", STAND_IN))


def read(tables):
    return json.loads((tables / "results.json").read_text())


def test_a_failed_cell_is_survived_and_a_rerun_does_only_that_one(cli, write, world, tables, tmp_path, capsys):
    replay = tmp_path / "replay_gt.json.gz"
    config = write(variants={"replay": {"agent": str(replay)}, "forward": {"agent": "forward"}}, against="forward")
    with pytest.raises(InputError, match=r"(?s)1 of 2 cells failed.*no such export.*See .*\.log"):
        cli("study", "--config", config, "--jobs", 2)
    first = read(tables)
    assert [bool(row["scores"]) for row in first["rows"]] == [False, True]
    assert "0 of 1" in (tables / "table.md").read_text() and "Incomplete" in (tables / "table.tex").read_text()

    replay.write_bytes((world / "val_unseen" / "val_unseen_gt.json.gz").read_bytes())
    capsys.readouterr()
    cli("study", "--config", config, "--in-process")
    assert "2 cells, 1 finished; 1 command to run" in capsys.readouterr().out
    scores = [row["scores"]["unseen"] for row in read(tables)["rows"]]
    replayed, forward = (json.loads(Path(score["folders"][0], "summary.json").read_text()) for score in scores)
    for metric in ("sr", "spl", "ne", "ndtw"):
        found = scores[0]["metrics"][metric]
        assert found["mean"] == pytest.approx(replayed[metric])
        assert found["difference"]["mean"] == pytest.approx(replayed[metric] - forward[metric])


def test_printed_commands_run_in_a_shell_and_count_as_finished(cli, write, program, tables, capsys):
    config = write(rows="forward")
    cli("study", "--config", config, "--commands")
    path = f"{Path(program).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(["sh", "-ec", capsys.readouterr().out], check=True, env=os.environ | {"PATH": path})
    cli("study", "--config", config, "--commands")
    assert capsys.readouterr().out == "# Nothing is left to run.\n"
    cli("study", "--config", write(), "--tables-only")
    assert [(cell["label"], cell["cause"]) for cell in read(tables)["missing"]] == [("oracle", "Not run yet.")]


def test_text_stays_text_and_published_figures_are_marked(cli, write, tables):
    published = {"source": AWKWARD, "rows": [{"label": "[Theirs]", "unseen": {"sr": 55.3, "ne": 5.07}}]}
    variants = {"a": {"agent": "forward", "label": AWKWARD}, "b": {"agent": "random", "label": "two\nlines"}}
    config = write(title=AWKWARD, note="- 1. " + AWKWARD, variants=variants, published=published)
    cli("study", "--config", config, "--in-process")

    parsed = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse((tables / "table.md").read_text())
    inline = [token.children for token in parsed if token.type == "inline"]
    assert {child.type for children in inline for child in children} == {"text"}
    texts = ["".join(child.content for child in children) for children in inline]
    assert texts.count(AWKWARD) == 2 and {"two lines", "[Theirs] (as published)", "55.3", "5.07"} <= set(texts)
    assert not any("list" in token.type for token in parsed)

    with (tables / "table.csv").open(newline="") as file:
        lines = {(line["variant"], line["metric"]): line for line in csv.DictReader(file)}
    assert lines["two\nlines", "sr"]["against"] == f"'{AWKWARD}" and lines[f"'{AWKWARD}", "sr"]["source"] == "measured"
    assert (lines["[Theirs]", "sr"]["source"], lines["[Theirs]", "sr"]["mean"]) == (f"published: {AWKWARD}", "0.553")

    latex = (tables / "table.tex").read_text()
    assert latex.count("\\end{table}") == 1 and r"\& 50\% \$y\$ \textbackslash{}end\{table\} \#" in latex
    assert {line.count(" & ") for line in latex.splitlines() if line.endswith("\\\\")} == {6}
    assert "\n{[}Theirs{]} (as published)" in latex and (tables / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_each_benchmark_heads_its_own_columns(cli, write, tables, world, stand_in):
    files = {"episodes": str(world / "train" / "train.json.gz"), "scenes": str(world / "scenes")}
    cli("study", "--config", write(benchmarks={"a": files, "b": files | {"metrics": ["ndtw"], "limit": 1}}))
    header = (tables / "table.md").read_text().splitlines()[2].split("|")[3:-1]
    assert [*map(str.strip, header)] == ["a: NE (m)", "OS", "SR", "SPL", "ΔSR", "b: nDTW", "ΔnDTW"]
    assert "\n& & \\multicolumn{5}{c}{a} & \\multicolumn{2}{c}{b} \\\\\n" in (tables / "table.tex").read_text()


def test_rows_on_other_episodes_are_not_paired(write):
    variants = {"all": {"agent": "forward"}, "some": {"agent": "forward", "evaluate": {"limit": 4}}}
    scores = command.study(config=write(variants=variants), in_process=True)["rows"][1]["scores"]["unseen"]
    assert scores["metrics"]["sr"]["difference"] is None and "not those of the row" in scores["cautions"][0]


def test_tables_may_grow_but_lose_nothing_unasked(cli, write, tables, stand_in):
    cli("study", "--config", write(rows="forward"))
    cli("study", "--config", write())
    with pytest.raises(InputError, match="1 cell that this study no longer has"):
        cli("study", "--config", write(rows="oracle"))
    assert len(read(tables)["rows"]) == 2
    cli("study", "--config", write(rows="oracle"), "--overwrite")
    assert len(read(tables)["rows"]) == 1 and len(list(tables.parent.with_name("scores").iterdir())) == 2
    with FileLock(tables / ".lock"), pytest.raises(InputError, match="another run"):
        cli("study", "--config", write(rows="oracle"))


def test_gpus_are_shared_out_and_a_killed_run_costs_only_its_cells(cli, write, tables, stand_in, monkeypatch):
    monkeypatch.setattr(command, "visible_gpus", lambda: ["4", "5", "6", "7"])
    variants = {"plain": {"config": "configs/baseline.yaml"}}
    with pytest.raises(InputError, match="needs 8 GPUs for a run, and this machine has 4"):
        cli("study", "--config", write(variants=variants, gpus=8))
    with pytest.raises(InputError, match=r"(?s)1 of 4 cells failed.*seed13.*Killed by signal 9"):
        cli("study", "--config", write(variants=variants, gpus=2, seeds=[0, 1, 13, 2]))
    assert read(tables)["rows"][0]["scores"]["unseen"]["seeds"] == [0, 1, 2]
    notes = [json.loads(path.read_text()) for path in tables.parent.parent.rglob("note.json")]
    assert sorted((name, len(gpus.split(",")), devices) for name, gpus, devices, *_ in notes) == [
        *[("evaluate", 1, None)] * 3,
        *[("fit", 2, "2")] * 3,
    ]
    assert {gpu for note in notes for gpu in note[1].split(",")} == set("4567")
    for one, other in combinations(notes, 2):
        together = one[3] < other[4] and other[3] < one[4]
        assert not (together and set(one[1].split(",")) & set(other[1].split(",")))


def test_missing_benchmark_files_show_before_any_training(cli, write, tmp_path):
    config = write(variants={"plain": {"config": "configs/baseline.yaml"}})
    with pytest.raises(InputError, match="nowhere: does not exist"):
        cli("study", "--config", config, "--set", f"benchmarks.unseen.scenes={tmp_path / 'nowhere'}")


def test_a_config_edited_during_the_study_is_not_trained_under_its_old_name(write, tmp_path):
    (recipe := tmp_path / "recipe.yaml").write_text("trainer: {max_steps: 1}")
    (job,) = Planner(read_design(write(variants={"mine": {"config": str(recipe)}}))).cells()[0].job.needs
    recipe.write_text("trainer: {max_steps: 2}")
    assert "changed after the study began" in runner.Runner([job], tmp_path, [], 1, False).run()[job]


def test_a_killed_study_leaves_no_job_running(program, write, tmp_path):
    houses = {"command": "houses", "train_houses": 5000, "workers": 1}
    benchmark = {"episodes": "${houses}/val_seen/val_seen.json.gz", "scenes": "${houses}/scenes"}
    config = write(inputs={"houses": houses}, benchmarks={"seen": benchmark})
    with subprocess.Popen([program, "study", "--config", config]) as process:
        while not (found := list(tmp_path.glob("*/data/*/manifest.json"))) and process.poll() is None:
            time.sleep(0.05)
        process.kill()
    with FileLock(found[0].with_name(".lock"), timeout=30):
        assert not found[0].with_name(".finished").exists()
