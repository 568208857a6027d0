"""Muon beside AdamW, against PyTorch's own."""

import shutil

import pytest
import torch

from geoscaffold.errors import InputError
from geoscaffold.training.checkpoints import read_checkpoint
from geoscaffold.training.optimizer import OptimizerSettings


def test_each_parameter_moves_as_under_pytorchs_optimiser():
    torch.manual_seed(0)
    start = [torch.randn(shape) for shape in [(16, 48), (16, 48), (48, 16), (16, 16)]]
    ours, theirs = ([torch.nn.Parameter(values.clone()) for values in start] for _ in range(2))
    settings = OptimizerSettings(rate=0.01, weight_decay=0.1, warmup=0, muon=True)
    optimizers = [
        settings.build([(parameter, None) for parameter in ours], 10, set(ours[:3]))["optimizer"],
        torch.optim.Muon(theirs[:3], lr=0.01, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(theirs[3:], lr=0.01, weight_decay=0.1),
    ]
    for _ in range(5):
        for mine, other in zip(ours, theirs, strict=True):
            mine.grad = torch.randn_like(mine)
            other.grad = mine.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    for first, mine, other in zip(start, ours, theirs, strict=True):
        assert (mine - other).norm() < 0.03 * (other - first).norm()  # theirs orthogonalises in bf16


def test_a_muon_run_resumes_bit_for_bit(cli, fit_arguments, tmp_path):
    options = ["--model.optimizer.muon", "true", "--checkpoint.keep_every_steps", 2, "--trainer.callbacks", "[]"]
    cli(*fit_arguments(tmp_path / "whole", *options))
    shutil.copytree(tmp_path / "whole", tmp_path / "cut")
    (tmp_path / "cut/checkpoints/step-2.ckpt").replace(tmp_path / "cut/checkpoints/last.ckpt")
    cli(*fit_arguments(tmp_path / "cut", *options))
    whole, cut = (read_checkpoint(tmp_path / name) for name in ("whole", "cut"))
    assert any("momentum" in state for state in whole["optimizer_states"][0]["state"].values())
    torch.testing.assert_close(cut["state_dict"], whole["state_dict"], atol=0, rtol=0)
    with pytest.raises(InputError, match="float32"):
        cli(*fit_arguments(tmp_path / "half", *options, "--model.dtype", "bfloat16"))
