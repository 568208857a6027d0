"""VEME and questions through `lightning fit`."""

import json
import shutil
import sys

import numpy as np
import pytest
import torch
import transformers
import trimesh
from building import FAMILIES
from PIL import Image
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from geoscaffold.answering import Answerer
from geoscaffold.callbacks.episodic import retrieval
from geoscaffold.data.loading import Draw
from geoscaffold.data.sources import open_trajectories
from geoscaffold.data.windows import NavigationData
from geoscaffold.errors import InputError
from geoscaffold.methods.veme.images import Dinov2
from geoscaffold.navigator import Navigator
from geoscaffold.schedule import DialogueSettings
from geoscaffold.training.checkpoints import read_checkpoint

UNCHECKED = "--trainer.limit_val_batches", 0
NO_EXPORT = "--trainer.callbacks", "[]"
COLOURS = {"red": (220, 30, 30), "blue": (30, 30, 220)}


@pytest.fixture(scope="module")
def fit(cli, store):
    def run(out, *more, config="veme", backbone="qwen3-vl"):
        names = config, f"backbone/{backbone}", "hardware/cpu"
        cli(
            *("fit", *(part for name in names for part in ("--config", f"configs/{name}.yaml")), "--out", out),
            *("--data.sources", f"[{store}]", "--data.batch_size", 2, "--trainer.enable_progress_bar", "false"),
            *("--model.backbone.width", 64, "--model.backbone.layers", 1, "--trainer.max_steps", 2),
            *("--model.dialogue.window", 3, "--trainer.log_every_n_steps", 1, *more),
        )
        return out

    return run


@pytest.fixture
def questions(tmp_path):
    """LLaVA conversations about folders of frames, and ScanQA questions about the same with their rooms."""
    for name, colour in COLOURS.items():
        (tmp_path / "videos" / name).mkdir(parents=True)
        for number in range(2):
            Image.new("RGB", (64, 36), colour).save(tmp_path / "videos" / name / f"{number}.png")
        trimesh.PointCloud(np.random.default_rng(0).random((50, 3)), [*colour, 255]).export(tmp_path / f"{name}.ply")
    said = {
        name: [{"from": "human", "value": "<video>\nWhat is it?"}, {"from": "gpt", "value": f"a {name} room"}]
        for name in COLOURS
    }
    (tmp_path / "llava.json").write_text(json.dumps([{"video": k, "conversations": v} for k, v in said.items()]))
    rows = [{"question_id": name, "scene_id": name, "question": "Which?", "answers": [name]} for name in COLOURS]
    (tmp_path / "scanqa.json").write_text(json.dumps(rows))
    return tmp_path


def logged(run):
    tags = EventAccumulator(str(run / "tensorboard")).Reload().Tags()
    return {tag.partition("/")[2] for tag in tags["scalars"] + tags["images"]}


def weights(run):
    return read_checkpoint(run)["state_dict"]


def walked(cli, run, world, out):
    place = "--episodes", world / "train/train.json.gz", "--scenes", world / "scenes"
    cli(
        "evaluate",
        run / "export",
        *place,
        "--out",
        out,
        "--limit",
        1,
        "--max-steps",
        4,
        "--no-baselines",
        "--no-report",
    )
    return [json.loads(line) for line in (out / "episodes.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("name", FAMILIES)
def test_each_backbone_trains_exports_and_navigates_on_rgb_alone(name, fit, cli, world, tmp_path):
    run = fit(tmp_path / "run", *UNCHECKED, backbone=name)
    assert any("episodic.encoder" in key for key in weights(run))
    assert not [key for key in load_file(run / "export/methods.safetensors") if "episodic" in key]
    assert not Navigator.load(run / "export").senses
    assert [episode.get("error") for episode in walked(cli, run, world, tmp_path / "eval")] == [None]


def test_the_appended_episodic_feature_is_exported_and_reads_the_simulators_depth(
    fit, cli, world, tmp_path, monkeypatch
):
    run, counts, scan = fit(tmp_path / "run", "--model.veme.append_episodic", "true", *UNCHECKED), [], Navigator._scan

    def counting(*arguments):
        scans = scan(*arguments)
        counts.extend(len(found.points) for found in scans.values())
        return scans

    monkeypatch.setattr(Navigator, "_scan", counting)
    assert [episode.get("error") for episode in walked(cli, run, world, tmp_path / "eval")] == [None]
    assert min(counts) > 100


def parts_of(run):
    """The losses that a run logged, and which of VEME's modules its checkpoint holds."""
    modules = {
        "world",
        "encoders.geometry",
        "methods.veme.grounding",
        "trajectory",
        "episodic.encoder",
        "episodic.recall",
    }
    held = {name for name in modules if any(name in key for key in weights(run))}
    return held | (logged(run) & {"spatial", "episodic"})


@pytest.fixture(scope="module")
def full(fit, tmp_path_factory):
    return fit(tmp_path_factory.mktemp("full"))


@pytest.mark.parametrize(
    ("name", "dropped"),
    [
        ("spatial", {"spatial", "world", "episodic.recall"}),
        ("episodic", {"episodic", "episodic.encoder", "episodic.recall"}),
        ("grounding", {"spatial", "methods.veme.grounding", "encoders.geometry"}),
        ("trajectory", {"trajectory"}),
        ("vggt", {"encoders.geometry"}),
    ],
)
def test_each_ablation_drops_what_it_names_and_no_more(name, dropped, fit, full, tmp_path):
    fit(tmp_path, "--config", f"configs/ablation/veme-no-{name}.yaml", *UNCHECKED, *NO_EXPORT)
    assert len(parts_of(full)) == 8
    assert parts_of(full) - parts_of(tmp_path) == dropped


def test_without_fine_tuning_only_vemes_modules_move_from_those_of_an_export(fit, full, tmp_path):
    start = "--model.backbone", json.dumps({"weights": str(full / "export"), "width": None, "layers": None})
    light = "--model.veme", "{semantic: backbone, geometry: depth-anything, geometry_weights: small, points: plain}"
    fit(tmp_path, *start, *light, "--config", "configs/ablation/veme-no-finetune.yaml", *UNCHECKED, *NO_EXPORT)
    before, after = weights(full), weights(tmp_path)
    moved = {key: float((before[key] - after[key]).abs().max()) for key in before if ".policy." in key}
    assert {change for key, change in moved.items() if ".backbone." in key} == {0}
    assert 0 < moved["learner.policy.methods.veme.world"] < 0.01


def test_both_methods_train_together_on_walks_summaries_and_questions(fit, tokenizer, questions):
    scaffold = "--model.scaffold.tokenizer", tokenizer, "--model.scaffold.head_width", 16
    asked = "--data.questions", f"[{{path: {questions / 'llava.json'}, weight: 30}}]", "--data.summaries", 1
    run = fit(questions / "run", *scaffold, *asked, "--trainer.max_steps", 8, *UNCHECKED, config="veme-geoscaffold")
    assert logged(run) >= {"policy", "answer", "depth_tokens", "connectivity", "spatial", "episodic", "grounding_norm"}
    spans = Navigator.load(run / "export").policy.dialogue.spans
    assert spans[-3:] == ["world", "trajectory", "queries"]


def test_a_resumed_run_at_batch_size_1_matches_an_unbroken_one(fit, tmp_path):
    options = (
        "--data.batch_size",
        1,
        "--trainer.max_steps",
        4,
        "--checkpoint.keep_every_steps",
        2,
        *UNCHECKED,
        *NO_EXPORT,
    )
    whole = fit(tmp_path / "whole", *options)
    halfway = next(
        path for path in sorted(whole.glob("checkpoints/*.ckpt")) if read_checkpoint(path)["global_step"] == 2
    )
    resumed = fit(tmp_path / "resumed", *options, "--ckpt_path", halfway)
    torch.testing.assert_close(weights(resumed), weights(whole), atol=0, rtol=0)


def test_validation_draws_figure_5(fit, tmp_path):
    fit(tmp_path, "--trainer.val_check_interval", 2, "--data.batch_size", 4)
    scores = json.loads((tmp_path / "episodic.json").read_text())
    assert (scores["scenes"], scores["episodes"], scores["chance"]) == (2, 8, pytest.approx(0.25))
    assert len(np.unique(np.array(Image.open(tmp_path / "episodic.png")).reshape(-1, 3), axis=0)) > 50
    assert logged(tmp_path) >= {"episodic", "episodic_retrieval"}


def test_retrieval_looks_only_within_a_scene():
    features, frames = torch.eye(3), torch.tensor([[0.5, 0.9, 0], [0, 0.5, 0], [0, 0, 0], [1, 0, 0]])
    scores = retrieval(features, frames, owners=torch.tensor([0, 1, 1, 2]), scenes=torch.tensor([0, 0, 1]))
    assert scores == pytest.approx({"retrieval": 2 / 3, "chance": (1 / 3 + 2 / 3 + 1) / 3})


def test_frozen_features_are_computed_once_and_the_export_needs_no_other_file(fit, questions, monkeypatch):
    config = transformers.Dinov2Config(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, patch_size=4)
    (encoder := transformers.Dinov2Model(config)).save_pretrained(questions / "dinov2")
    options = "--model.veme", f"{{semantic: dinov2, semantic_weights: {questions / 'dinov2'}, geometry: null}}"
    options += "--data.sources", "[]", "--data.summaries", 0, "--data.questions", f"[{questions / 'llava.json'}]"
    options += "--trainer.max_epochs", 3, "--trainer.max_steps", 3, *UNCHECKED
    seen, maps = [], Dinov2.maps

    def counted(self, pixels):
        seen.extend([] if pixels.is_meta else [len(pixels)])  # the plan looks only at shapes
        return maps(self, pixels)

    monkeypatch.setattr(Dinov2, "maps", counted)

    plain = fit(questions / "plain", *options, *NO_EXPORT, "--model.feature_cache.gigabytes", 0)
    assert seen == [4, 4, 4, 4]  # the first is the rehearsal's, which always encodes
    cached = fit(questions / "cached", *options, *NO_EXPORT)
    assert seen[4:] == [4, 2]  # each video shows one picture twice
    again = fit(questions / "again", *options, "--model.feature_cache.folder", cached / "features")
    assert seen[6:] == [4, 3, 4, 1, 1, 1, 1]  # then only the export's check of itself
    torch.testing.assert_close(weights(cached), weights(plain), atol=1e-4, rtol=0)
    torch.testing.assert_close(weights(again), weights(cached), atol=0, rtol=0)

    shutil.rmtree(questions / "dinov2")
    exported = Answerer.load(again / "export").policy.methods["veme"].encoders["semantic"].model
    torch.testing.assert_close(exported.state_dict(), encoder.state_dict(), atol=0, rtol=0)
    assert str(questions) not in (again / "export/geoscaffold.json").read_text()


def test_questions_alone_are_learned_from_the_video_with_rooms_as_points(fit, questions):
    files = f"[{questions / 'llava.json'}, {{path: {questions / 'scanqa.json'}, rooms: {questions}}}]"
    alone = "--data.sources", "[]", "--data.summaries", 0, "--data.questions", files, "--data.batch_size", 4
    run = fit(
        questions / "run",
        *alone,
        "--trainer.max_epochs",
        50,
        "--trainer.max_steps",
        50,
        *UNCHECKED,
        "--model.optimizer.rate",
        5e-3,
    )
    assert "episodic" in logged(run)
    answerer = Answerer.load(run / "export")
    for name, colour in COLOURS.items():
        assert answerer.answer([np.full((36, 64, 3), colour, np.uint8)] * 2, ["What is it?"]) == [f"a {name} room"]


def test_summaries_show_a_whole_walk_and_sources_mix_by_weight(store, questions):
    data = NavigationData([store], questions=[questions / "scanqa.json"], summaries=0.5)
    data.open(DialogueSettings(question_frames=3), {})
    source = open_trajectories(store)
    assert data.shares[1:] == [2, len(source) // 2]
    batch = data.train_set[[Draw(2, 1, None, True), Draw(0, 0, None, True)]]
    assert batch.exchanges[0].turns[0][1] == source[1].instructions[0]
    assert np.array_equal(batch.videos[[0, -1]], source.rgb(1, [0, source.lengths[1] - 1]))
    assert (len(batch.windows), len(batch.videos)) == (1, 3)


def test_mistakes_are_refused_before_training(fit, questions, monkeypatch):
    monkeypatch.setitem(sys.modules, "vggt.models.aggregator", None)
    shutil.copy(questions / "llava.json", questions / "val.json")
    (questions / "open.json").write_text(json.dumps([{"question_id": 1, "scene_id": "red", "question": "Which?"}]))
    shutil.rmtree(questions / "videos/blue")
    for options, message in [
        (("--data.questions", f"[{questions / 'llava.json'}]"), "1 of its 2 videos are missing.*blue"),
        (("--data.questions", f"[{questions / 'val.json'}]"), "evaluation split"),
        (("--data.questions", f"[{questions / 'open.json'}]"), "question 1 has no answer"),
        (("--model.veme.geometry", "vggt"), "pip install"),
        (("--model.veme.grounding", "false"), "spatial_weight"),
        (("--model.veme.semantic_weights", "facebook/dinov2-small"), "use no semantic encoder"),
    ]:
        with pytest.raises(InputError, match=message):
            fit(questions / "run", *options, "--overwrite")
    assert not list(questions.glob("run/checkpoints/*"))
