"""`geoscaffold plan`, and `fit` following it."""

import json
import re
import shlex
import shutil
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from building import ROOT
from formats.record import printed
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.strategies import SingleDeviceStrategy

from geoscaffold import memory
from geoscaffold.backbones import loading
from geoscaffold.backbones.smolvlm import SmolVLM
from geoscaffold.callbacks.rehearsal import Rehearsal
from geoscaffold.cli.planning import Settings, without_advice
from geoscaffold.data.loading import SampleData
from geoscaffold.data.sources import open_trajectories
from geoscaffold.errors import InputError
from geoscaffold.navigator import Navigator
from geoscaffold.rig import Rig
from geoscaffold.studies.design import read_design
from geoscaffold.studies.plan import Planner, unfinished
from geoscaffold.training.checkpoints import read_checkpoint
from geoscaffold.training.policy import PolicyModule

BARE = "--trainer.callbacks", "[]", "--trainer.limit_val_batches", 0
NAMED = {"24gb": "1x24", "80gb": "1x80", "8x80gb": "8x80"}


def configs(*names):
    return [part for name in names for part in ("--config", f"configs/{name}.yaml")]


def plan(gpus, *arguments):
    return json.loads(printed("plan", *arguments, *(["--gpus", gpus] if gpus else []), "--json"))


@pytest.fixture(autouse=True)
def no_download(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    stored = loading._stored_config
    monkeypatch.setattr(loading, "_stored_config", lambda at: stored(at) if Path(at).is_dir() else pytest.fail(at))


@pytest.mark.parametrize("gpus", ["8x80", "4x48", "4x40", "3x80"])
def test_the_readmes_command_shards_the_4b_model_and_keeps_its_batch(gpus):
    found = plan(gpus, *configs("geoscaffold", "backbone/qwen3-vl"))
    assert (found["fits"], found["global_batch"], found["strategy"]) == (True, 128, "fsdp")
    assert found["trainable_weights"] > 4.4e9
    assert found["batch_size"] * found["devices"] * found["accumulate_grad_batches"] >= 128
    assert 16 * 4.4e9 / 2**30 / found["devices"] < found["gib_per_gpu"] < int(gpus[2:])


def test_explicit_settings_win_and_what_would_fit_is_named():
    copied = plan("8x80", *configs("geoscaffold"), "--trainer.strategy", "ddp")
    assert not copied["fits"]
    assert copied["gib_per_gpu"] > 20 * 4.44e9 / 2**30  # DDP holds its buckets twice in the second step
    assert copied["remedies"] == ["leave trainer.strategy for fit to choose"]

    small = plan("1x24", *configs("geoscaffold"))
    assert (small["fits"], small["global_batch"], small["trainable_weights"]) == (
        False,
        128,
        copied["trainable_weights"],
    )
    options = small["remedies"][0].partition(": ")[2].split()
    assert plan("1x24", *configs("geoscaffold"), *options)["fits"]

    four = plan("4x24", *configs("geoscaffold", "hardware/24gb"), "--trainer.devices", 4)
    assert (four["global_batch"], four["batch_size"], four["accumulate_grad_batches"]) == (128, 2, 16)
    both = "--data.batch_size", 1, "--trainer.accumulate_grad_batches", 3
    assert "24 samples a step" in (text := printed("plan", *configs("baseline"), *both, "--gpus", "8x80"))
    assert "override the recipe's 128" in text


def documented_commands():
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
        for line in re.findall(
            r"(?m)^[^|`\n]*\blightning fit (--config configs/.*)", page.read_text().replace("\\\n", " ")
        ):
            if "my-vlm" not in line:  # the reader's own backbone
                yield shlex.split(line, comments=True)


def test_every_command_in_the_manual_fits_the_hardware_that_it_names():
    commands = {tuple(words) for words in documented_commands()}
    assert len(commands) > 12
    for words in commands:
        text = " ".join(words)
        named = next((gpus for name, gpus in NAMED.items() if f"hardware/{name}.yaml" in text), "8x80")
        on_cpu = re.search(r"hardware/cpu|demo/", text)
        found = plan(
            None if on_cpu else "32x80" if "num_nodes 4" in text else named, *words, *["--gpu_gib", 8] * bool(on_cpu)
        )
        assert found["fits"], text
        assert on_cpu or found["global_batch"] == (64 if re.search(r"tokenizer.yaml|veme.yaml", text) else 128), text


def test_every_run_of_the_paper_studies_fits_its_gpus():
    runs = {}
    for path in sorted(ROOT.glob("configs/study/paper-*.yaml")):
        for job in unfinished(Planner(read_design(path)).cells()):
            if job.arguments[0] == "fit":
                alike = [word for word in job.arguments[1:] if not word.startswith(("--out", "--seed"))]
                runs[tuple(alike)] = job
    assert len(runs) > 30
    for job in runs.values():
        assert plan(f"{job.gpus}x80", *job.arguments[1:])["fits"], job.line


def test_vemes_frozen_model_is_held_in_bf16():
    found = plan("1x48", *configs("veme"))
    assert (found["fits"], found["global_batch"]) == (True, 64)
    assert found["gib_per_gpu"] < 4 * found["weights"] / 2**30 + 16 * found["trainable_weights"] / 2**30


@pytest.mark.parametrize(
    ("name", "source", "folder"),
    [
        ("qwen3-vl", "Qwen/Qwen3-VL-4B-Instruct", "Qwen3-VL-4B-Instruct"),
        ("qwen3-vl", "Qwen/Qwen3-VL-8B-Instruct", "Qwen3-VL-8B-finetune-keys-only"),
        ("qwen2.5-vl", "Qwen/Qwen2.5-VL-3B-Instruct", "Qwen2.5-VL-3B-Instruct"),
        ("qwen2.5-vl", "Qwen/Qwen2.5-VL-7B-Instruct", "Qwen2.5-VL-7B-Instruct"),
    ],
)
def test_the_shipped_sizes_are_those_of_the_published_configs(name, source, folder, shared):
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(shared / "model-configs" / folder)
        theirs = loading.family_of(name).model_class._from_config(config)
    ours = loading.BackboneSettings(name, source).outline(torch.float32).model
    assert {n: w.shape for n, w in ours.named_parameters()} == {n: w.shape for n, w in theirs.named_parameters()}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--gpus", "4"], "such as 4x48"),
        (["--gpus", "0x48"], "such as 4x48"),
        (["--gpus", "4x80", *configs("hardware/8x80gb")], "ask for 8 GPUs"),
        (["--gpus", "1x80", *configs("hardware/cpu")], "train on the CPU"),
        (["--gpus", "8x80", "--model.dtype", "bfloat16", "--trainer.strategy", "fsdp"], "float32"),
        (["--gpus", "1x80", "--trainer.accumulate_grad_batches", 200], "more than a batch of 128"),
    ],
)
def test_a_plan_that_cannot_be_made_says_why(arguments, message):
    with pytest.raises(InputError, match=message):
        printed("plan", *configs("baseline"), *arguments)


def test_a_wrong_option_gets_a_suggestion():
    with pytest.raises(InputError, match="Did you mean --gpus"):
        plan(None, *configs("geoscaffold"), "--gpuss", "4x48")


def test_fit_refuses_what_cannot_fit_before_any_download(cli, store, tmp_path):
    with pytest.raises(InputError, match=r"(?s)does not fit the CPU, with 24\.0 GiB.*LoRA"):
        cli(
            "fit", *configs("baseline"), "--data.sources", f"[{store}]", "--gpu_gib", 24, "--trainer.accelerator", "cpu"
        )
    assert not list(tmp_path.iterdir())


@given(st.integers(1, 40), st.integers(1, 5), st.integers(1, 6), st.integers(1, 90))
def test_each_step_takes_its_batch_however_it_divides(step, ranks, size, samples):
    passes, drawn = -(-step // (ranks * size)), []
    for rank in range(ranks):
        data = SampleData(["walks"], [], size, 0, 1, step)
        data.train_set = SimpleNamespace(sizes=[samples])
        data.trainer = SimpleNamespace(global_rank=rank, world_size=ranks, accumulate_grad_batches=passes)
        data.trainer.strategy = SimpleNamespace(root_device=torch.device("cpu"))
        drawn.append(list(sampler := data.train_dataloader().sampler))
        assert len(drawn[-1]) == len(sampler) == len(drawn[0])
        assert all(1 <= len(draws) <= size for draws in drawn[-1])
    counted = [(n // passes, d.sample) for own in drawn for n, draws in enumerate(own) for d in draws if d.counted]
    assert sorted(sample for _, sample in counted) == list(range(samples))
    assert Counter(number for number, _ in counted) == Counter(place // step for place in range(samples))


def test_the_rehearsal_runs_the_largest_window_and_changes_nothing(cli, fit_arguments, store, tmp_path, monkeypatch):
    options = (
        "--model.veme",
        "{}",
        "--model.lora",
        "{dropout: 0.5}",
        "--trainer.callbacks",
        "[]",
        "--trainer.max_steps",
        2,
    )
    met, loss = [], PolicyModule.loss
    monkeypatch.setattr(PolicyModule, "loss", lambda self, *a: met.append((self.training, a[0])) or loss(self, *a))
    cli(*fit_arguments(tmp_path / "with", *options))
    monkeypatch.setattr(Rehearsal, "on_train_start", lambda *_: None)
    cli(*fit_arguments(tmp_path / "without", *options))
    weights = (read_checkpoint(tmp_path / name)["state_dict"] for name in ("with", "without"))
    torch.testing.assert_close(*weights, atol=0, rtol=0)

    walks = open_trajectories(store)
    longest = max((walks[index].instructions[0] for index in range(len(walks))), key=len)
    assert [training for training, _ in met] == [True, False]
    assert [(window.instruction, len(window.steps)) for window in met[0][1].windows] == [(longest, 4 + 8)] * 2


def test_a_disk_that_cannot_hold_the_checkpoints_stops_the_run_at_once(cli, fit_arguments, trained, monkeypatch):
    room = 4 * (trained / "checkpoints/last.ckpt").stat().st_size
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=room))
    with pytest.raises(InputError, match=r"GB free.*4 kept"):
        cli(*fit_arguments("kept", *BARE, "--checkpoint.keep_every_steps", 1))
    cli(*fit_arguments("last", *BARE))


def test_nothing_is_left_to_copy_to_the_host_when_training_ends(cli, fit_arguments, tmp_path, monkeypatch):
    left = []
    note = lambda self: left.extend([*self.lightning_module.parameters(), *self.optimizers[0].state])  # noqa: E731
    monkeypatch.setattr(SingleDeviceStrategy, "teardown", note)
    cli(*fit_arguments(tmp_path, "--trainer.max_steps", 1))
    assert not left
    assert (tmp_path / "export/geoscaffold.json").is_file()


def test_a_frozen_tower_sees_each_frame_once_unless_frames_are_augmented(cli, fit_arguments, tmp_path, monkeypatch):
    seen, encode = Counter(), SmolVLM.encode

    def run(out, *more):
        monkeypatch.setattr(SmolVLM, "encode", lambda s, x: seen.update({out: len(x) * x.is_cpu}) or encode(s, x))
        options = "--model.lora.rank", 2, "--model.optimizer.vision_rate", 0, "--data.first_windows", 1
        options += "--trainer.max_epochs", 3, "--trainer.max_steps", 6, "--data.batch_size", 4
        cli(*fit_arguments(tmp_path / out, *BARE, *options, *more, backbone="smolvlm"))
        return read_checkpoint(tmp_path / out)["state_dict"]

    cached = run("cached", "--data.augment", "false")
    plain = run("plain", "--data.augment", "false", "--model.feature_cache.gigabytes", 0)
    run("augmented")
    torch.testing.assert_close(cached, plain, atol=1e-4, rtol=0)
    epoch, rehearsed = 8 * 8, 4 * 8
    assert seen["cached"] <= epoch + rehearsed
    assert seen["plain"] == seen["augmented"] == 3 * epoch + rehearsed


def test_streams_follow_the_memory_that_is_left(monkeypatch):
    with without_advice():
        policy = Settings([*configs("geoscaffold"), "--model.dtype", "bfloat16"]).model.outline(Rig()).policy

    def streams(gib, **options):
        monkeypatch.setattr(memory, "free_memory", lambda _: ((gib - 8.3) * 2**30, gib * 2**30))
        return memory.streams_that_fit(policy, 16, **options)

    assert streams(8.5) == 1 < streams(16) < streams(24) < streams(80) == 16
    assert streams(24, prompt_tokens=12_000) < streams(24)
    assert streams(48, processes=4) < streams(24)


@pytest.mark.parametrize(("free", "options", "streams"), [(2**30, (), 1), (2**35, (), 5), (2**30, ("--streams", 3), 3)])
def test_evaluate_takes_the_streams_that_fit_unless_told(cli, trained, world, monkeypatch, free, options, streams):
    taken, build = [], Navigator.__init__
    monkeypatch.setattr(memory, "free_memory", lambda _: (free, 2**36))
    monkeypatch.setattr(
        Navigator, "__init__", lambda self, *given: (build(self, *given), taken.append(self.streams))[0]
    )
    cli(
        *("evaluate", trained / "export", "--episodes", world / "train/train.json.gz", "--scenes", world / "scenes"),
        *("--out", "out", "--limit", 5, "--max-steps", 2, "--no-baselines", "--no-report", "--no-compile", *options),
    )
    assert taken == [streams]


@pytest.mark.parametrize(("free", "streams"), [(2**30, 1), (2**35, 8)])
def test_the_server_takes_the_episodes_that_fit(cli, trained, monkeypatch, capsys, free, streams):
    def stop(navigator, _):
        raise InputError(f"{navigator.streams} streams")

    monkeypatch.setattr(memory, "free_memory", lambda _: (free, 2**36))
    monkeypatch.setattr("geoscaffold.serving.engine.Engine", stop)
    with pytest.raises(InputError, match=f"^{streams} streams"):
        cli("serve", trained / "export", "--port", 0)
    assert ("--max-prompt-tokens" in capsys.readouterr().err) == (streams < 8)
