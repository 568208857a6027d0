"""Training bf16 weights loses no small update; and the recipes, options and callback around it."""

import shutil

import pytest
import torch
from building import INSTRUCTION, batch_of, random_walk, settings_for, small_backbone

from geoscaffold.errors import InputError
from geoscaffold.methods.scaffold.tokenizer import DepthVAE, DepthVQVAE
from geoscaffold.training import adamw
from geoscaffold.training.checkpoints import read_checkpoint
from geoscaffold.training.learner import Learner, Structure

BARE = ("--trainer.callbacks", "[]", "--trainer.limit_val_batches", 0)
HALF = ("--model.dtype", "bfloat16", "--trainer.precision", "bf16-mixed")
GPU = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU"))


def travel(build, dtype, device="cpu", steps=1000):
    """How far weights move under noisy gradients that shrink, at a rate that is far below their spacing in bf16."""
    random = torch.Generator().manual_seed(0)
    start = (0.05 * torch.randn(512, generator=random)).bfloat16().float()
    drift, weight = torch.randn(512, generator=random), torch.nn.Parameter(start.to(device, dtype, copy=True))
    optimizer = build([{"params": [weight], "lr": 5e-6, "weight_decay": 0.1}], betas=(0.9, 0.999))
    for step in range(steps):
        gradient = (drift + torch.randn(512, generator=random)) * (10 if step < 50 else 1)
        weight.grad = gradient.bfloat16().to(device, dtype)
        optimizer.step()
    return (weight.detach().float() + optimizer.state[weight].get("remainder", 0)).cpu() - start


@pytest.mark.parametrize("device", ["cpu", GPU])
def test_bf16_weights_follow_float32_adamw(device):
    expected = travel(torch.optim.AdamW, torch.float32)

    def error(build, dtype):
        return float((travel(build, dtype, device) - expected).norm() / expected.norm())

    assert error(torch.optim.AdamW, torch.bfloat16) > 0.8
    assert error(adamw.CompensatedAdamW, torch.bfloat16) < 0.02
    assert error(adamw.CompensatedAdamW, torch.float32) < 0.005


def test_one_compiled_kernel_updates_weights_of_any_shape(compiler, monkeypatch):
    def step(shape):
        weight = torch.nn.Parameter(torch.linspace(-1, 1, torch.Size(shape).numel()).view(shape).bfloat16())
        weight.grad = weight.detach().flip(0).clone()
        optimizer = adamw.CompensatedAdamW([{"params": [weight], "lr": 1e-4, "weight_decay": 0.0}], (0.9, 0.999))
        optimizer.step()
        return weight, optimizer.state[weight]

    shapes = [(6,), (4, 5), (2, 3, 7)]
    expected = list(map(step, shapes))
    monkeypatch.setattr(adamw, "_update", adamw.compiled(adamw._update))
    torch.testing.assert_close(list(map(step, shapes)), expected, atol=0, rtol=0)
    assert compiler.frame_count == 1


def test_bf16_training_resumes_bit_for_bit(cli, fit_arguments, tmp_path):
    options = [*HALF, *BARE, "--checkpoint.keep_every_steps", 2, "--model.optimizer.rate", 1e-5]
    cli(*fit_arguments(tmp_path / "whole", *options))
    shutil.copytree(tmp_path / "whole", tmp_path / "cut")
    (tmp_path / "cut/checkpoints/step-2.ckpt").replace(tmp_path / "cut/checkpoints/last.ckpt")
    cli(*fit_arguments(tmp_path / "cut", *options))
    whole, cut = (read_checkpoint(tmp_path / name) for name in ("whole", "cut"))
    torch.testing.assert_close(cut["state_dict"], whole["state_dict"], atol=0, rtol=0)
    state = whole["optimizer_states"][0]["state"]
    torch.testing.assert_close(cut["optimizer_states"][0]["state"], state, atol=0, rtol=0)
    assert state[0]["remainder"].any()


def test_bf16_gradients_accumulate_and_clip_soundly(cli, fit_arguments, tmp_path):
    def gradient(out, size, passes):
        shape = ["--data.batch_size", size, "--trainer.accumulate_grad_batches", passes, "--model.dialogue.window", 2]
        options = [*HALF, *BARE, *shape, "--trainer.max_steps", 1, "--model.optimizer.clip_norm", 0.01]
        cli(*fit_arguments(tmp_path / out, *options, stage="baseline"))
        state = read_checkpoint(tmp_path / out)["optimizer_states"][0]["state"]
        return torch.cat([kept["exp_avg"].flatten().float() for kept in state.values()]) / (1 - 0.9)

    once, summed = gradient("once", 128, 1), gradient("summed", 1, 128)
    assert (summed - once).norm() < 0.05 * once.norm()
    assert float(summed.norm()) == pytest.approx(0.01, rel=0.01)


@pytest.mark.parametrize("recipe", ["24gb", "80gb"])
def test_the_recipes_for_one_card_train_and_export(recipe, fit_arguments, cli, tmp_path):
    cli(*fit_arguments(tmp_path, "--config", f"configs/hardware/{recipe}.yaml", "--trainer.max_steps", 2))
    assert (tmp_path / "export/geoscaffold.json").exists()


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_the_recipe_for_eight_cards_refuses_a_machine_without_one(fit_arguments, cli, tmp_path):
    with pytest.raises(InputError, match=r"(?i)gpu"):
        cli(*fit_arguments(tmp_path, "--config", "configs/hardware/8x80gb.yaml"))


def test_tied_logits_are_not_counted_as_right():
    backbone = small_backbone("smolvlm")
    learner = Learner(backbone, Structure(settings_for("smolvlm", backbone, None), None, None, "float32"))
    head = backbone.model.get_output_embeddings().weight.data
    head[:] = head[0] * (1 + 1e-4 * torch.rand(len(head), 1))  # closer than bf16 can tell
    batch = batch_of(learner.policy.settings.dialogue, *((INSTRUCTION, random_walk(3, seed), 0) for seed in range(8)))
    with torch.autocast("cpu", torch.bfloat16):
        right = learner(batch).terms["accuracy"].values
        chosen = learner.policy.action_logits(learner.policy(batch)).argmax(1)
    labels = torch.tensor([label for window in batch.windows for label in window.labels])
    assert right.tolist() == (chosen == labels).tolist()
    assert right.mean() < 0.6


def test_depth_labels_do_not_depend_on_the_precision():
    torch.manual_seed(0)
    depth, discrete, continuous = torch.rand(8, 80, 80), DepthVQVAE(16), DepthVAE(16)
    guess = torch.zeros(8, 100, continuous.channels)
    codes, losses = discrete.codes(depth), continuous.token_loss(guess, depth)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(discrete.codes(depth), codes)
        assert torch.equal(continuous.token_loss(guess, depth), losses)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--model.dialogue.windw", 4], r"Did you mean --model\.dialogue\.window\?"),
        (["--data.batch-size", 4], r"Did you mean --data\.batch_size\?"),
        (["--trainer.max_stepz", 4], r"Did you mean --trainer\.max_steps\?"),
        (["--trainer.strategy", "fsdb"], "Did you mean 'fsdp'"),
        (["--trainer.gradient_clip_val", 1], r"model\.optimizer\.clip_norm"),
    ],
)
def test_a_wrong_option_gets_a_suggestion(options, message, cli, fit_arguments, tmp_path):
    with pytest.raises(InputError, match=message):
        cli(*fit_arguments(tmp_path, *options))
