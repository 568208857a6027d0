"""A cell that goes on from another variant's run, with data that the run's policy collected."""

import shlex
import subprocess
from pathlib import Path

import pytest
import torch
import yaml
from building import ROOT
from formats.record import printed

from geoscaffold.data.sources import open_trajectories
from geoscaffold.evaluation.policies import NamedPolicy
from geoscaffold.files import read_json
from geoscaffold.studies.design import read_design
from geoscaffold.studies.plan import Planner, unfinished
from geoscaffold.training.checkpoints import read_checkpoint

PAPER = ROOT / "configs/study/paper-geoscaffold-table-1.yaml"


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def options(words):
    return dict(word.removeprefix("--").split("=", 1) for word in words if "=" in word)


def test_the_printed_commands_of_table_1_train_on_from_the_first_run_with_its_dagger_walks():
    briefly = {"trainer": {"max_steps": 2, "limit_val_batches": 0, "enable_progress_bar": False, "logger": False}}
    settings = {
        "extends": "configs/study/houses-geoscaffold-table-1.yaml",
        "seeds": 0,
        "columns": "unseen",
        "inputs": {
            "houses": {"routes": "short", "train_houses": 1, "unseen_houses": 1, "episodes_per_house": 2},
            "tokenizer": {**briefly, "model.options.width": 8, "data.batch_size": 2},
            "dagger.targets": False,
            "annotated": {
                "command": "annotate",
                "data": "${dagger}",
                "episodes": "${houses}/train/train.json.gz",
                "scenes": "${houses}/scenes",
                "workers": 1,
                "replaces": "data/dagger",
            },
        },
        "train": {**briefly, "data.batch_size": 1, "model.backbone.layers": 1},
        "variants": {
            "full.train.model.scaffold.head_width": 8,
            "extra-data.train": {"data.sources": ["${walks}", "data/dagger"], "model.optimizer.rate": 1e-9},
        },
        "evaluate.max_steps": 2,
    }
    Path("grid.yaml").write_text(yaml.safe_dump(settings))
    study = "study", "--config", "grid.yaml"
    for line in printed(*study, "--commands").splitlines():
        if not line.startswith("#"):
            command, _, marking = line.partition(" && ")
            printed(*shlex.split(command)[1:])
            subprocess.run(["sh", "-ec", marking], check=True)
    assert "2 cells, 2 finished; 0 commands to run" in printed(*study)
    assert "0 commands to run" in printed(*study)

    rows = read_json(Path("runs/studies/tables/grid/results.json"))["rows"]
    first, second = (Path(cell.agent).parent for cell in Planner(read_design(Path("grid.yaml"))).cells())
    assert first != second and all(row["scores"] for row in rows)
    torch.testing.assert_close(*(read_checkpoint(run)["state_dict"] for run in (first, second)), atol=1e-6, rtol=0)
    sources = yaml.safe_load((second / "config.yaml").read_text())["data"]["init_args"]["sources"]
    walks = open_trajectories(Path(sources[1]))
    assert "depth" not in walks.base.targets and {"depth", "connectivity", "traversability"} <= walks.targets
    steered_by = read_json(walks.base.path / "manifest.json")["settings"]["policy"]
    assert steered_by == NamedPolicy(first / "export", "cpu", 1).fingerprint()


def test_each_seed_and_backbone_has_its_own_first_run_and_dagger_data():
    cells = Planner(read_design(PAPER, ["seeds=[0, 1]", "backbones=[qwen3-vl, smolvlm]", "columns=r2r"])).cells()
    runs = {(cell.variant.name, cell.backbone, cell.seed): cell.job.needs[0] for cell in cells}
    assert len(set(runs.values())) == 8
    for (name, *repeat), run in runs.items():
        if name == "extra-data":
            first, given = runs["full", *repeat], options(run.arguments)
            annotations = [job for job in run.needs if job.arguments[0] == "annotate"]
            assert given["model.init_from"] == str(first.folder)
            assert yaml.safe_load(given["data.sources"]) == [
                *(f"data/trajectories/{source}" for source in ("R2R", "RxR", "EnvDrop", "ScaleVLN")),
                *(str(job.folder) for job in annotations),
            ]
            walked = []
            for annotation in annotations:
                (collection,) = annotation.needs
                asked = options(collection.arguments)
                assert annotation.arguments[1] == str(collection.folder) and collection.needs == [first]
                assert (asked["policy"], asked["workers"], collection.gpus) == (f"{first.folder}/export", "8", 8)
                walked.append((Path(asked["episodes"]).parts[2], asked.get("languages")))
            assert walked == [("r2r", None), ("rxr", "en"), ("envdrop", None)]


def test_the_first_run_is_made_even_if_it_is_no_row_and_is_the_one_that_other_tables_have():
    alone, both = (unfinished(Planner(read_design(PAPER, rows)).cells()) for rows in (["rows=extra-data"], []))
    assert [job.arguments[0] for job in alone] == ["fit", "fit", *["collect", "annotate"] * 3, "fit", *["evaluate"] * 2]
    assert {job.folder for job in alone} < {job.folder for job in both}
