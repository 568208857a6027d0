"""`lightning fit` on several CPU processes, against one process with the same batch."""

import json
import os
import shutil
import sys
from collections import Counter

import pytest
import ranks
import torch
from formats.record import printed
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from geoscaffold.errors import InputError
from geoscaffold.training.checkpoints import joined, read_checkpoint

STRATEGIES = ["ddp", "fsdp"]
BARE = ("--trainer.callbacks", "[]", "--trainer.limit_val_batches", 0)
KEEP = ("--checkpoint.keep_every_steps", 1)


def moments(checkpoint):
    """AdamW's first moments, which are sums of the gradients so far."""
    state = joined(read_checkpoint(checkpoint)["optimizer_states"][0]["state"])
    return torch.cat([state[index]["exp_avg"].flatten() for index in sorted(state)])


def assert_same_moments(first, second, tolerance=1e-4):
    first, second = moments(first), moments(second)
    assert (first - second).norm() < tolerance * first.norm()


def seen(tmp_path):
    return [name for file in tmp_path.glob("rank-*.seen") for name in file.read_text().splitlines()]


@pytest.mark.parametrize(
    ("strategy", "slurm", "clip"), [("ddp", False, "null"), ("fsdp", True, "null"), ("fsdp", False, 1)]
)
def test_two_processes_give_the_gradients_of_the_doubled_batch(
    strategy, slurm, clip, launch, cli, fit_arguments, tmp_path
):
    # Windows of 16 steps hold unequal numbers of labels.
    options = [*BARE, "--trainer.max_steps", 1, "--model.dialogue.window", 16, "--model.optimizer.clip_norm", clip]
    cli(*fit_arguments(tmp_path / "one", *options, "--data.batch_size", 8))
    options += ["--trainer.accumulate_grad_batches", 2, "--model.checkpointing", 0.5]
    launch(fit_arguments(tmp_path / "two", *options), strategy, slurm)
    assert_same_moments(tmp_path / "one", tmp_path / "two")


def test_so_does_stage_one(launch, cli, store, tmp_path):
    def arguments(out, size):
        return [
            *("fit", "--config", "configs/tokenizer.yaml", "--out", tmp_path / out, "--data.sources", f"[{store}]"),
            *("--model.options", "{width: 16}", "--data.workers", 0, "--data.batch_size", size, *KEEP),
            *("--trainer.max_steps", 3, "--trainer.val_check_interval", 3, "--trainer.enable_progress_bar", "false"),
        ]

    cli(*arguments("one", 8))  # its first step draws the codebook from one process's batch, so both start after it
    launch([*arguments("two", 4), "--ckpt_path", tmp_path / "one/checkpoints/step-1.ckpt"], "ddp")
    assert_same_moments(tmp_path / "one", tmp_path / "two")
    with pytest.raises(InputError, match="too small to shard"):
        cli(*arguments("three", 8), "--trainer.strategy", "fsdp")


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_run_moves_between_one_and_two_processes(strategy, launch, cli, fit_arguments, tmp_path):
    def arguments(out, size, *more):
        return fit_arguments(tmp_path / out, *BARE, *KEEP, "--data.batch_size", size, *more)

    cli(*arguments("whole", 4))
    launch(arguments("two", 2, "--ckpt_path", tmp_path / "whole/checkpoints/step-1.ckpt"), strategy)
    launch(arguments("again", 2, "--ckpt_path", tmp_path / "two/checkpoints/step-2.ckpt"), strategy)
    cli(*arguments("one", 4, "--ckpt_path", tmp_path / "again/checkpoints/step-3.ckpt"))
    assert torch.equal(moments(tmp_path / "two"), moments(tmp_path / "again"))
    assert_same_moments(tmp_path / "whole", tmp_path / "one", 1e-2)


def test_resuming_with_another_batch_repeats_and_skips_nothing(launch, cli, fit_arguments, tmp_path):
    options = [*BARE, "--trainer.max_steps", -1, "--trainer.max_epochs", 2, "--model.dialogue.window", 24]
    with ranks.recording(tmp_path / "first.seen"):
        cli(*fit_arguments(tmp_path / "one", *options, "--data.batch_size", 16))
    expected = Counter((tmp_path / "first.seen").read_text().splitlines())
    with ranks.recording(tmp_path / "rank-alone.seen", stop_after=1), pytest.raises(KeyError):
        cli(*fit_arguments(tmp_path / "run", *options, "--data.batch_size", 5, "--checkpoint.every_minutes", 0))
    launch(fit_arguments(tmp_path / "run", *options, "--data.batch_size", 7, "--data.workers", 1), "fsdp")
    assert Counter(seen(tmp_path)) == expected
    schedule = read_checkpoint(tmp_path / "run")["lr_schedulers"][0]
    assert schedule["_last_lr"][0] < 0.2 * schedule["base_lrs"][0]


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=ranks.slow)])
def test_validation_and_export_work_on_two_processes(
    strategy, compiled, launch, cli, fit_arguments, world, store, tmp_path
):
    run = tmp_path / "run"
    options = ["--trainer.val_check_interval", 2, "--data.val_sources", f"[{store}]", "--data.val_samples", 5]
    options += ["--data.allow_held_out", "true"]
    options += ["--closed_loop.episodes", world / "val_seen/val_seen.json.gz", "--closed_loop.scenes", world / "scenes"]
    options += ["--closed_loop.limit", 1, "--closed_loop.max_steps", 5]  # so one process has nothing to walk
    options += ["--trainer.precision", "bf16-mixed", "--trainer.log_every_n_steps", 2, "--checkpoint.every_minutes", 0]
    options += ["--model.checkpointing", 0.5, *["--model.compile", "true"] * compiled]
    launch(fit_arguments(run, *options, "--model.lora.rank", 2), strategy)
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    assert len(events.Scalars("closed_loop/ne")) == len(events.Images("val/geometry")) == 2
    assert events.Scalars("speed/turns_per_s")[0].value > 0
    assert events.Scalars("speed/memory_gib")[0].value > 0.1
    assert [event.value > 0 for event in events.Scalars("speed/hours_left")] == [True, False]
    assert json.loads((run / "export/geoscaffold.json").read_text())["training"]["steps"] == 4
    if strategy == "fsdp":
        assert sorted(file.name for file in run.glob("checkpoints/last.shards/*/*")) == ["0.pt", "1.pt"]
        shutil.copy(run / "checkpoints/last.ckpt", tmp_path / "alone.ckpt")
        with pytest.raises(InputError, match=r"is sharded.*alone\.shards"):
            cli("export", tmp_path / "alone.ckpt", "--out", tmp_path / "export")


@pytest.mark.parametrize(
    ("strategy", "fault", "message"),
    [("ddp", "loss", "not finite at step 1, on"), ("fsdp", "frame", "a broken frame"), ("fsdp", "disk", "No space")],
)
def test_a_fault_on_one_process_ends_both_and_spoils_nothing(strategy, fault, message, launch, fit_arguments, tmp_path):
    arguments = fit_arguments(tmp_path / "run", *BARE, "--checkpoint.every_minutes", 0)
    first, second = launch(arguments, strategy, fault=fault)
    assert (first[0], second[0]) == (1, 1)
    assert message in second[1]
    assert "Traceback" not in first[1] + second[1]
    assert read_checkpoint(tmp_path / "run")["global_step"] == 1


def test_each_process_renders_on_its_own_gpu(launch, fit_arguments, world, tmp_path):
    options = ["--closed_loop.episodes", world / "val_seen/val_seen.json.gz", "--closed_loop.scenes", world / "scenes"]
    options += ["--closed_loop.limit", 2, "--closed_loop.max_steps", 2, "--closed_loop.options.simulator", "habitat"]
    options += ["--trainer.max_steps", 1, "--trainer.val_check_interval", 1, "--trainer.callbacks", "[]"]
    launch(fit_arguments(tmp_path / "run", *options), "ddp")
    assert [(tmp_path / f"rank-{rank}.gpus").read_text().split() for rank in range(2)] == [["0", "0"], ["1", "1"]]


def test_a_model_that_fits_only_in_shards_is_sharded_and_keeps_its_odd_batch(launch, cli, fit_arguments, tmp_path):
    """Both methods, as `veme-geoscaffold.yaml` has them. Its negatives are those of a pass, so its losses are off."""
    options = [*BARE, "--trainer.max_steps", 1, "--data.global_batch", 7, "--model.dialogue.window", 1]
    options += ["--model.veme", "{spatial_weight: 0, episodic_weight: 0}", "--model.backbone.width", 256]
    cli(*fit_arguments(tmp_path / "one", *options, "--data.batch_size", 7))

    def planned(strategy):
        _, *arguments = fit_arguments(tmp_path, *options, "--trainer.devices", 2, "--trainer.strategy", strategy)
        return json.loads(printed("plan", *arguments, "--json"))["gib_per_gpu"]

    copied, sharded = planned("ddp"), planned("fsdp")
    assert sharded < copied
    launch(fit_arguments(tmp_path / "two", *options, "--gpu_gib", (copied + sharded) / 2), "auto")
    assert len(set(seen(tmp_path))) == 7
    assert (tmp_path / "two/checkpoints/last.shards").is_dir()
    assert_same_moments(tmp_path / "one", tmp_path / "two")


def test_sigusr1_asks_for_a_checkpoint(launch, fit_arguments, tmp_path):
    launch(fit_arguments(tmp_path / "run", *BARE), "ddp", slurm=True, fault="signal")
    assert read_checkpoint(tmp_path / "run")["global_step"] == 2


def test_the_command_starts_its_own_processes(shell, cli, fit_arguments, tmp_path, monkeypatch):
    arguments = fit_arguments(tmp_path, "--trainer.devices", 2, "--trainer.strategy", "fsdp", backbone="llava-video")
    monkeypatch.setattr(sys, "argv", ["a program"])
    with pytest.raises(InputError, match="repeating the command line"):
        cli(*arguments)
    done = shell(*arguments, env=os.environ | {"OMP_NUM_THREADS": "1"}, timeout=600)
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "export/geoscaffold.json").exists()
