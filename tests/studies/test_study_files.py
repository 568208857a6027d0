"""The shipped study files, and mistakes in users' own."""

import re
import shlex
from dataclasses import replace

import pytest
from building import ROOT

from geoscaffold.errors import InputError
from geoscaffold.studies.design import read_design
from geoscaffold.studies.plan import Planner, unfinished

STUDIES = ROOT / "configs" / "study"
SCAFFOLD = STUDIES / "houses-scaffold.yaml"


def jobs(name, *changes):
    return unfinished(Planner(read_design(STUDIES / f"{name}.yaml", changes)).cells())


def names(name, *changes):
    return {job.folder.name for job in jobs(name, *changes)}


def test_each_table_of_both_papers_has_a_study_at_both_sizes():
    tables = [*(f"geoscaffold-table-{n}" for n in range(1, 7)), *(f"veme-table-{n}" for n in range(1, 5))]
    assert {f"{size}-{table}.yaml" for size in ("paper", "houses") for table in tables} <= {
        path.name for path in STUDIES.iterdir()
    }


@pytest.mark.parametrize("path", sorted(STUDIES.glob("*.yaml")), ids=lambda path: path.stem)
def test_a_shipped_study_plans_from_any_folder(cli, path, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    cli("study", "--config", f"configs/study/{path.name}", "--commands")
    commands = [words for line in capsys.readouterr().out.splitlines() if (words := shlex.split(line, comments=True))]
    made = set()
    for words in commands:  # each reads only what an earlier one made
        out = next(word.removeprefix("--out=") for word in words if word.startswith("--out="))
        made.add(out)
        assert set(re.findall(rf"{tmp_path}/runs/studies/\w+/[\w.-]+", " ".join(words))) <= made
    cells = Planner(read_design(path)).cells()
    assert sum(words[1] in ("evaluate", "answer") for words in commands) == len(cells)  # no two rows are the same
    assert not list(tmp_path.iterdir())


def test_the_scaffold_study_makes_its_data_and_tokenizer_once():
    commands = [job.arguments[0] for job in jobs("houses-scaffold")]
    assert {name: commands.count(name) for name in commands} == {"houses": 1, "collect": 1, "fit": 1 + 9, "evaluate": 9}
    assert not any("tokenizer" in name for name in names("houses-scaffold", "rows=[baseline, no-reconstruction]"))


def test_tables_share_the_full_model_and_blocking_trains_nothing():
    shared = names("paper-geoscaffold-table-3") & names("paper-geoscaffold-table-6")
    assert {name.rpartition("-")[0] for name in shared} == {"tokenizer", "geoscaffold_seed0", "geoscaffold_seed0_r2r"}
    assert [job.arguments[0] for job in jobs("paper-geoscaffold-table-6", "rows=[full, blocked]")] == [
        *("fit", "fit", "evaluate", "evaluate")
    ]


@pytest.mark.parametrize(
    ("change", "kept"),
    [
        ("inputs.houses.routes=short", 0),
        ("inputs.walks.noise=0.1", 1),
        ("train.trainer.max_steps=7", 3),
        ("evaluate.max_steps=9", 12),
        ("inputs.tokenizer.trainer.max_steps=7", 14),
        ("train.data.workers=3", 21),
        ("evaluate.compile=false", 21),
        ("out=elsewhere", 21),
    ],
)
def test_a_change_renames_exactly_what_depends_on_it(change, kept):
    assert len(names("houses-scaffold") & names("houses-scaffold", change)) == kept


def test_a_config_counts_by_what_it_says(tmp_path):
    overlay = tmp_path / "mine.yaml"
    found = []
    for text in ("trainer: {max_time: '00:01:00:00'}", "# why\ntrainer.max_time: '00:01:00:00'", "trainer: {}"):
        overlay.write_text(text)
        found.append(names("houses-scaffold", f"variants.full.config=[configs/geoscaffold.yaml, {overlay}]"))
    assert found[0] == found[1] != found[2]


def test_a_file_as_people_have_it(tmp_path):
    text = f"\ufeffextends: {SCAFFOLD}\r\n\r\ntitle: अध्ययन\r\ntrain:\r\n  model.optimizer.rate: 2e-5\r\n"
    (path := tmp_path / "my study.YAML").write_bytes(text.encode())
    design = replace(read_design(path), out=tmp_path)
    assert (design.name, design.title) == ("my_study", "अध्ययन")
    assert "--model.optimizer.rate=2e-5" in Planner(design).cells()[0].job.needs[0].arguments


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("seed=1", "Did you mean 'seeds'"),
        ("seeds=[1, a]", "whole numbers"),
        ("seeds=[]", "whole numbers"),
        ("rows=[ful]", "Did you mean 'full'"),
        ("against=nobody", "Unknown variant"),
        ("backbones=[qwen3vl]", "Did you mean 'qwen3-vl'"),
        ("variants.full.lable=x", "Did you mean 'label'"),
        ("variants.full.like=no-reconstruction", "like itself"),
        ("variants.full.agent=oracle", "either a `config`"),
        ("variants.full.config=configs/none.yaml", "none.yaml: cannot be read"),
        ("variants=3", "variants cannot be 3"),
        ("variants.a/b.agent=oracle", "only letters"),
        ("name=../up", "only letters"),
        ("evaluate.max_step=5", "max-steps"),
        ("evaluate.max_steps=many", "many"),
        ("evaluate.out=here", "manages the folders"),
        ("train.seed_everything=4", "Use `seeds`"),
        ("benchmarks.unseen.metrics=[srr]", "Did you mean 'sr'"),
        ("benchmarks.unseen.scenes=${house}", "Did you mean 'houses'"),
        ("inputs.walks.scenes=${walks}", "made from itself"),
        ("inputs.walks.command=serve", "Known: annotate, collect, fit, houses"),
        ("inputs.walks.command=annotate", "inputs.walks needs `data`"),
        ("train.model.init_from=${full}", "variants.full is made from itself"),
        ("inputs.walks.policy=${full}/export", "made from itself"),
        ("train.model.init_from=${forward}", "variants.forward is an `agent`"),
        ("published.rows=[]", "needs a `source`"),
        ("gpus", "KEY=VALUE"),
        ("title=[", "cannot be read as YAML"),
        (f"seeds={list(range(4000))}", "limit of 10,000 cells"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_is_named_before_anything_is_written(cli, tmp_path, change, message):
    with pytest.raises(InputError, match=re.escape(message)):
        cli("study", "--config", SCAFFOLD, "--out", tmp_path / "out", "--set", change)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("extends: study.yaml", "extends itself"),
        ("- a list", "expected a YAML mapping"),
        ("title: nothing", "has no variants"),
        ("#" * 2**21, "limit of 1 MiB"),
        ("a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)), "100,000 values"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_is_refused_by_name(cli, tmp_path, text, message):
    (tmp_path / "study.yaml").write_text(text)
    with pytest.raises(InputError, match=f"study.yaml.*{message}"):
        cli("study", "--config", tmp_path / "study.yaml")
