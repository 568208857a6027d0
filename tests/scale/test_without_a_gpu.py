"""The full-size model's CUDA code and memory, and `make gpu-check`. Each needs a process of its own."""

import json
import os
import subprocess
import sys

import pytest
from building import ROOT

KERNELS = """
import json, sys, torch
from benchmarks import memory, offline
from geoscaffold import attention
from geoscaffold.acceleration import compile_blocks
from geoscaffold.rig import Rig

policy, mode = memory.settings_of(*memory.LORA).model.outline(Rig()).policy, memory.Counting()
del policy.backbone.decoder.layers[1:]
mode.adopt(policy)
card = offline.Card(int(sys.argv[1]))
compile_blocks(policy)
with mode.fake, torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
    places, embeds = torch.arange(3584)[None], torch.empty(1, 3584, 1, 2560, dtype=torch.bfloat16, requires_grad=True)
    mask = attention.block_mask(places * 0, places, places < 0)
    policy.backbone.decode(embeds, places.expand(3, 1, -1), attention_mask=mask)
print(json.dumps([size for _, size in card.shared_memory()]))
"""


def python(*arguments, **environment):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, env=os.environ | environment)


def output(*arguments):
    done = python(*arguments)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.mark.compiles
@pytest.mark.parametrize(("capability", "kibibytes"), [(86, 99), (89, 99), (90, 227)])
def test_a_full_size_blocks_attention_kernels_fit_the_cards_shared_memory(capability, kibibytes):
    pytest.importorskip("triton")
    forward, backward = json.loads(output("-c", KERNELS, capability))
    assert 16 * 1024 < min(forward, backward) <= max(forward, backward) <= kibibytes * 1024


@pytest.mark.compiles
@pytest.mark.parametrize("case", ["qwen3-vl/full/4x48", "qwen3-vl/lora/1x24"])
def test_the_plan_is_within_a_tenth_of_the_generated_codes_peak(case):
    """The first also shows that FlexAttention can be generated for a sharded block."""
    pytest.importorskip("triton")
    planned, measured = map(float, output("-m", "benchmarks.memory", case).splitlines()[-1].split("|")[2:4])
    assert planned == pytest.approx(measured, rel=0.1)


@pytest.mark.pretrained
def test_the_plan_is_within_a_tenth_of_real_smolvlms_peak():
    planned, measured = map(float, output("-m", "benchmarks.memory", "smolvlm/brief").splitlines()[-1].split("|")[2:4])
    assert planned == pytest.approx(measured, rel=0.1)


@pytest.mark.compiles
def test_the_gpu_check_runs_every_step_at_a_small_size(tmp_path):
    """With the compiler switched off, which would take three times as long."""
    check = "-m", "benchmarks.gpu_check", "--small", "--minutes", 9, "--json", tmp_path / "check.json"
    done = python(*check, TORCHDYNAMO_DISABLE="1", OMP_NUM_THREADS="1")
    assert done.returncode == 0, done.stderr
    steps = json.loads((tmp_path / "check.json").read_text())["steps"]
    for recipe in ("full", "lora"):
        assert steps[recipe]["measured_gib"] == pytest.approx(steps[recipe]["plan"]["gib_per_gpu"], rel=0.5)
        speeds = steps[recipe]["turns_per_s_per_gpu"], steps["stock"][f"{recipe}_turns_per_s"]
        assert steps[recipe]["gain"] == pytest.approx(speeds[0] / speeds[1], rel=0.01)
        assert steps[recipe]["gradient_difference"] < 1e-4
    assert steps["lora"]["exported"]
    assert (steps["serve"]["served_frames"], steps["serve"]["logit_difference"]) == (9, 0)
    assert [path.name for path in tmp_path.iterdir()] == ["check.json"]


def test_the_gpu_check_keeps_its_time_limit_and_goes_on_after_a_failure(tmp_path):
    done = python("-m", "benchmarks.gpu_check", "--small", "--minutes", 0.1, "--json", tmp_path / "check.json")
    report = json.loads((tmp_path / "check.json").read_text())
    assert (done.returncode, report["passed"]) == (1, False)
    assert [step["status"] for step in report["steps"].values()] == ["out of time"] * 5
