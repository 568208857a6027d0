"""Both stages through `lightning fit`."""

import gzip
import json
import shutil

import numpy as np
import pytest
import torch
from building import FAMILIES
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from geoscaffold.data.loading import Draw, Source
from geoscaffold.data.sources import open_trajectories
from geoscaffold.data.windows import NavigationData
from geoscaffold.errors import InputError
from geoscaffold.schedule import DialogueSettings
from geoscaffold.training.checkpoints import read_checkpoint
from geoscaffold.training.learner import Learner
from geoscaffold.training.policy import PolicyModule


def logged(run):
    return EventAccumulator(str(run / "tensorboard")).Reload()


def weights(run):
    return read_checkpoint(run)["state_dict"]


def stage_one(out, source, *more):
    return [
        *("fit", "--config", "configs/tokenizer.yaml", "--out", out, "--data.sources", f"[{source}]"),
        *("--model.options", "{width: 16}", "--data.workers", 0, "--data.batch_size", 8),
        *("--trainer.max_steps", 2, "--trainer.val_check_interval", 1, *more),
    ]


@pytest.fixture(scope="module")
def few(cli, tmp_path_factory):
    """Three short routes, and the expert's walks on them."""
    out = tmp_path_factory.mktemp("few")
    sizes = ("--train-houses", 1, "--unseen-houses", 1, "--episodes-per-house", 3)
    cli("houses", "--out", out / "world", "--routes", "short", *sizes)
    place = ("--episodes", out / "world/train/train.json.gz", "--scenes", out / "world/scenes")
    cli("collect", *place, "--out", out / "store", "--rig", "small", "--workers", 1)
    return place, out / "store"


@pytest.mark.parametrize("name", FAMILIES)
def test_each_backbone_overfits_and_walks_from_its_export(name, cli, fit_arguments, few, tmp_path):
    place, store = few
    cli(
        *fit_arguments(tmp_path / "run", "--data.sources", f"[{store}]", "--data.augment", "false", backbone=name),
        *("--trainer.max_steps", 200, "--trainer.max_epochs", -1, "--trainer.limit_val_batches", 0),
        *("--data.batch_size", 4, "--model.optimizer.rate", 3e-3),
    )
    cli("evaluate", tmp_path / "run/export", *place, "--out", tmp_path / "eval", "--no-baselines", "--no-report")
    summary = json.loads((tmp_path / "eval/summary.json").read_text())
    assert (summary["episodes"], summary["sr"]) == (3, 1)
    assert summary["ndtw"] == pytest.approx(1, abs=1e-3)


def test_stage_one_logs_metres_codes_and_pictures(tokenizer):
    events = logged(tokenizer)
    errors = [event.value for event in events.Scalars("train/error_metres")]
    assert errors[-1] < errors[0]
    assert events.Scalars("probe/codes_in_use")[-1].value > 0.25
    assert events.Tags()["images"] == ["probe/depth"]


def test_stage_one_trains_on_real_depth_images(cli, shared, tmp_path):
    folder = shared / "rgbd" / "7scenes-kitchen"
    with pytest.raises(InputError, match=r"do not state their unit.*data\.depth_scale"):
        cli(*stage_one(tmp_path, folder))
    with pytest.raises(InputError, match="Check the scale"):
        cli(*stage_one(tmp_path, folder, "--data.depth_scale", 1))
    cli(
        *stage_one(
            tmp_path, folder, "--data.depth_scale", 0.001, "--trainer.max_steps", 60, "--trainer.val_check_interval", 10
        )
    )
    errors = [event.value for event in logged(tmp_path).Scalars("probe/error_metres")]
    assert errors[-1] < 0.9 * errors[0] < 1


def test_depth_files_give_the_same_metres_in_any_form(tmp_path):
    from geoscaffold.data.depth import DepthImages

    millimetres = np.random.default_rng(0).integers(500, 9000, (80, 80)).astype(np.uint16)
    millimetres[0, :2] = 0, 65535
    metres = np.where(millimetres % 65535, millimetres / 1000, 0)
    for name in ("png", "npy"):
        (tmp_path / name / "a room").mkdir(parents=True)
        Image.new("RGB", (8, 8)).save(tmp_path / name / "colour.png")
    Image.fromarray(millimetres).save(tmp_path / "png/a room/1.PNG")
    np.save(tmp_path / "npy/1.npy", np.where(metres, metres / 10, np.nan)[..., None])
    for name, scale in [("png", 0.001), ("npy", 10)]:
        images = DepthImages(tmp_path / name, scale)
        assert len(images) == 1
        np.testing.assert_allclose(images.read(0)[0], metres, rtol=1e-6)


def test_evaluation_splits_are_refused(cli, fit_arguments, world, tmp_path):
    place = ("--episodes", world / "val_unseen/val_unseen.json.gz", "--scenes", world / "scenes")
    cli("collect", *place, "--out", tmp_path / "held", "--rig", "small", "--workers", 1, "--limit", 1)
    (tmp_path / "depth/val").mkdir(parents=True)
    np.save(tmp_path / "depth/val/0.npy", np.ones((8, 8)))
    for arguments in [
        stage_one(tmp_path / "a", tmp_path / "held"),
        stage_one(tmp_path / "b", tmp_path / "depth", "--data.depth_scale", 1),
        fit_arguments(tmp_path / "c", "--data.sources", f"[{tmp_path / 'held'}]"),
    ]:
        with pytest.raises(InputError, match="evaluation split val"):
            cli(*arguments)


def test_validation_logs_geometry_and_closed_loop_scores(cli, fit_arguments, world, store, tmp_path):
    cli(
        *fit_arguments(tmp_path, "--trainer.val_check_interval", 2, "--data.val_sources", f"[{store}]"),
        *("--closed_loop.episodes", world / "val_seen/val_seen.json.gz", "--closed_loop.scenes", world / "scenes"),
        *("--closed_loop.limit", 2, "--closed_loop.max_steps", 10, "--data.val_samples", 4),
        *("--data.allow_held_out", "true"),
    )
    events = logged(tmp_path)
    assert [event.step for event in events.Scalars("closed_loop/sr")] == [1, 3]
    assert events.Scalars("closed_loop/ne")[-1].value > 1
    assert events.Scalars("val/depth_tokens")[-1].value == pytest.approx(np.log(128), abs=0.5)
    assert events.Images("val/geometry")[0].width > 7 * 160


def test_a_closed_loop_episode_that_starts_off_the_floor_does_not_stop_training(cli, fit_arguments, world, tmp_path):
    episodes = json.loads(gzip.decompress((world / "val_seen/val_seen.json.gz").read_bytes()))["episodes"][:2]
    episodes[0]["start_position"][0] += 100
    (tmp_path / "moved.json").write_text(json.dumps({"episodes": episodes}))
    cli(
        *fit_arguments(tmp_path / "run", "--trainer.val_check_interval", 4, "--closed_loop.max_steps", 2),
        *("--closed_loop.episodes", tmp_path / "moved.json", "--closed_loop.scenes", world / "scenes"),
    )
    assert [event.step for event in logged(tmp_path / "run").Scalars("closed_loop/sr")] == [3]


def test_the_baseline_has_no_queries(cli, fit_arguments, tmp_path):
    cli(*fit_arguments(tmp_path, stage="baseline"))
    assert json.loads((tmp_path / "export/geoscaffold.json").read_text())["methods"] == {}
    assert all(name.startswith("learner.policy.backbone.") for name in weights(tmp_path))


@pytest.mark.parametrize(
    ("options", "frozen", "trained"),
    [
        (["--model.optimizer.vision_rate", 0], ["visual.blocks"], ["visual.merger", "layers.0.mlp", "scaffold.embed"]),
        (["--model.lora.rank", 2], ["base_layer", "embed_tokens"], ["lora_B", "visual.blocks", "scaffold.embed"]),
        (["--model.checkpointing", 0.5], ["scaffold.tokenizer"], ["visual.blocks", "layers.1.mlp"]),
    ],
)
def test_only_the_chosen_weights_train(options, frozen, trained, cli, fit_arguments, tmp_path):
    cli(*fit_arguments(tmp_path, *options, "--checkpoint.keep_every_steps", 2, "--trainer.callbacks", "[]"))
    early, late = weights(tmp_path / "checkpoints/step-2.ckpt"), weights(tmp_path)
    for part in frozen + trained:
        moved = {not torch.equal(early[name], late[name]) for name in late if part in name}
        assert moved == {part in trained}, part


@pytest.mark.parametrize(("step", "workers"), [(2, 0), (3, 0), (4, 1)])  # an epoch ends with step 3
def test_a_resumed_run_matches_an_unbroken_one_bit_for_bit(step, workers, cli, fit_arguments, few, tmp_path):
    size = -(-int(np.ceil(open_trajectories(few[1]).lengths / 8).sum()) // 6)
    options = ["--data.sources", f"[{few[1]}]", "--data.batch_size", size, "--model.dialogue.window", 8]
    options += ["--trainer.accumulate_grad_batches", 2, "--trainer.max_epochs", 3, "--trainer.max_steps", -1]
    options += ["--model.lora.dropout", 0.2, "--checkpoint.keep_every_steps", 1, "--trainer.callbacks", "[]"]
    cli(*fit_arguments(tmp_path / "whole", *options))
    shutil.copytree(tmp_path / "whole", tmp_path / "cut")
    (tmp_path / f"cut/checkpoints/step-{step}.ckpt").replace(tmp_path / "cut/checkpoints/last.ckpt")
    cli(*fit_arguments(tmp_path / "cut", *options, "--data.workers", workers))
    whole, cut = read_checkpoint(tmp_path / "whole"), read_checkpoint(tmp_path / "cut")
    assert whole["global_step"] == cut["global_step"] > 5
    torch.testing.assert_close(cut["state_dict"], whole["state_dict"], atol=0, rtol=0)


def test_a_run_is_not_overwritten_or_resumed_with_other_settings(cli, fit_arguments, trained, tmp_path):
    before = (trained / "checkpoints/last.ckpt").read_bytes()
    with pytest.raises(InputError, match=r"different model\.dialogue.*--overwrite"):
        cli(*fit_arguments(trained, "--model.dialogue.window", 4))
    with pytest.raises(InputError, match=r"different model\.dialogue\.window"):
        cli(*fit_arguments(tmp_path, "--model.dialogue.window", 4, "--ckpt_path", trained / "checkpoints/last.ckpt"))
    assert (trained / "checkpoints/last.ckpt").read_bytes() == before


def test_a_new_run_starts_from_a_checkpoints_weights(cli, fit_arguments, trained, tmp_path):
    cli(*fit_arguments(tmp_path / "a", "--model.init_from", trained, "--model.optimizer.rate", 0))
    torch.testing.assert_close(weights(tmp_path / "a"), weights(trained))
    with pytest.raises(InputError, match="holds another model"):
        cli(*fit_arguments(tmp_path / "b", "--model.init_from", trained, backbone="smolvlm"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--model.scaffold.tokenizer", "nowhere.ckpt"], r"nowhere\.ckpt does not exist\. Train Stage I"),
        (["--model.backbone.name", "qwen4"], "Unknown backbone 'qwen4'"),
        (["--model.attention", "flash_attention_2"], "would ignore the hybrid mask"),
        (["--trainer.precision", "bf16-true"], "rounds rotary frequencies"),
        (["--data.sources", "[nowhere]"], "nowhere: no such"),
        (["--model.lora.targets", "[q_prog]"], "Did you mean 'q_proj'"),
        (["--model.dialogue.windw", 4], "windw"),
    ],
)
def test_bad_settings_get_a_short_error(options, message, cli, fit_arguments, tmp_path):
    with pytest.raises(InputError, match=message) as error:
        cli(*fit_arguments(tmp_path, *options))
    assert len(str(error.value)) < 400


def test_a_target_that_the_data_lacks_is_named(cli, fit_arguments, few, tmp_path):
    cli("collect", *few[0], "--out", tmp_path / "bare", "--rig", "small", "--workers", 1, "--no-targets")
    with pytest.raises(InputError, match=r"bare: has no .*depth.*annotate"):
        cli(*fit_arguments(tmp_path / "run", "--data.sources", f"[{tmp_path / 'bare'}]"))


def test_a_loss_that_is_not_finite_names_its_sample(cli, fit_arguments, store, tmp_path, monkeypatch):
    forward = Learner.forward

    def spoiled(self, batch, flex):
        losses = forward(self, batch, flex)
        spoiled.name = batch.windows[1].name
        return losses._replace(windows=losses.windows / torch.tensor([1, 0]))

    monkeypatch.setattr(Learner, "forward", spoiled)
    with pytest.raises(InputError, match="not finite at step 0") as error:
        cli(*fit_arguments(tmp_path))
    assert spoiled.name in str(error.value)


def test_an_epoch_shows_every_step_as_often_as_its_source_is_weighted(store, few):
    data = NavigationData([Source(store), Source(few[1], weight=2)], batch_size=5, workers=0)
    data.open(DialogueSettings(), {})
    labels = {str(store): 0, str(few[1]): 0}
    for batch in data.train_dataloader():
        for window in batch.windows:
            labels[window.name.split(",")[0]] += len(window.labels)
    assert list(labels.values()) == [
        open_trajectories(store).lengths.sum(),
        2 * open_trajectories(few[1]).lengths.sum(),
    ]

    batch, source = data.train_set[[Draw(0, 1, None, True)]], open_trajectories(store)
    assert np.array_equal(batch.frames, np.stack(source.rgb(0, range(16))))
    assert batch.windows[0].labels == tuple(source[0].labels[8:16])


def test_a_run_that_was_cut_short_goes_on_from_its_next_sample(cli, fit_arguments, few, tmp_path, monkeypatch):
    seen, step = [], PolicyModule.training_step
    monkeypatch.setattr(PolicyModule, "training_step", lambda self, b, i: seen.extend(b.windows) or step(self, b, i))
    common = ["--data.sources", f"[{few[1]}]", "--trainer.callbacks", "[]", "--trainer.limit_val_batches", 0]
    cli(*fit_arguments(tmp_path, *common, "--trainer.max_steps", 2))
    cli(*fit_arguments(tmp_path, *common, "--trainer.max_steps", -1))
    assert len(seen) == len(set(seen)) == np.ceil(open_trajectories(few[1]).lengths / 8).sum() > 4


def test_an_export_is_not_lost_to_a_later_run(cli, fit_arguments, trained, tmp_path):
    shutil.copytree(trained, tmp_path, dirs_exist_ok=True)
    (tmp_path / "export/README.md").write_text("my notes")
    cli(*fit_arguments(tmp_path))
    sizes = ("--model.backbone.width", "null", "--model.backbone.layers", "null")
    with pytest.raises(InputError, match=r"would delete .*export"):
        cli(*fit_arguments(tmp_path, *sizes, "--model.backbone.weights", tmp_path / "export", "--overwrite"))
    shutil.rmtree(tmp_path / "checkpoints")
    with pytest.raises(InputError, match="an export but no checkpoint"):
        cli(*fit_arguments(tmp_path))
    assert (tmp_path / "export/README.md").read_text() == "my notes"


def test_a_checkpoint_does_not_override_the_rate(cli, fit_arguments, trained, tmp_path):
    with pytest.raises(InputError, match=r"different model\.optimizer\.rate"):
        cli(*fit_arguments(tmp_path, "--model.optimizer.rate", 1e-6, "--ckpt_path", trained / "checkpoints/last.ckpt"))


def test_stage_one_names_a_missing_source(cli, tmp_path):
    with pytest.raises(InputError, match="nowhere: no such file or folder"):
        cli(*stage_one(tmp_path, "nowhere"))


def test_the_progress_bar_shows_the_loss_and_no_logger_version(cli, fit_arguments, tmp_path, capsys):
    shown = "--trainer.enable_progress_bar", "true", "--trainer.max_steps", 1
    cli(*fit_arguments(tmp_path, *shown, "--trainer.callbacks", "[]", stage="baseline"))
    printed = capsys.readouterr().out
    assert "train/loss=" in printed
    assert "v_num" not in printed
