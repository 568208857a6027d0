"""The export folder, and the commands that read it."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText, AutoTokenizer

from geoscaffold import Navigator
from geoscaffold.errors import InputError
from geoscaffold.frames import read_frames
from geoscaffold.training import merging
from geoscaffold.training.checkpoints import read_checkpoint


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_stock_transformers_opens_a_lora_export_with_its_queries(precision, cli, fit_arguments, tmp_path):
    lora = ("--model.lora.targets", "[q_proj, lm_head]", "--model.optimizer.rate", 0.02)
    cli(*fit_arguments(tmp_path, *lora, "--trainer.precision", precision))
    folder, state = tmp_path / "export", read_checkpoint(tmp_path)["state_dict"]
    model, report = AutoModelForImageTextToText.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    assert model.dtype == {"32-true": torch.float32, "bf16-mixed": torch.bfloat16}[precision]
    ids = AutoTokenizer.from_pretrained(folder).encode("".join(f"<geo_{n}>" for n in range(1, 9)))
    queries = state["learner.policy.methods.scaffold.embedding"]
    assert torch.equal(model.get_input_embeddings().weight[ids], queries.to(model.dtype))
    assert not torch.equal(model.lm_head.weight, state["learner.policy.backbone.model.lm_head.base_layer.weight"])


def test_an_export_holds_only_what_inference_needs(trained):
    folder = trained / "export"
    assert {path.suffix for path in folder.iterdir()} <= {".json", ".safetensors", ".md", ".txt"}
    assert list(load_file(folder / "methods.safetensors")) == ["scaffold.embedding"]
    header = json.loads((folder / "geoscaffold.json").read_text())
    assert (header["rig"]["width"], header["rig"]["forward_step"], header["dialogue"]["history"]) == (64, 0.25, 4)
    assert "head_width" not in header["methods"]["scaffold"]


def test_the_command_writes_what_the_callback_does_and_keeps_the_checkpoint(cli, trained, tmp_path):
    checkpoint = trained / "checkpoints/last.ckpt"
    before = checkpoint.read_bytes()
    cli("export", checkpoint, "--out", tmp_path / "out")
    for path in (trained / "export").iterdir():
        assert (tmp_path / "out" / path.name).read_bytes() == path.read_bytes()
    assert checkpoint.read_bytes() == before
    with pytest.raises(InputError, match="already holds an export"):
        cli("export", checkpoint, "--out", tmp_path / "out")
    with pytest.raises(InputError, match="holds other files"):
        cli("export", checkpoint, "--out", tmp_path, "--overwrite")
    cli("export", checkpoint, "--out", tmp_path / "out", "--overwrite")
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_an_export_that_fails_its_check_is_not_written(cli, trained, tmp_path, monkeypatch):
    monkeypatch.setattr(merging, "merge_lora", lambda model: model.get_decoder().norm.weight.data.mul_(1.1))
    with pytest.raises(InputError, match="differ from the training model's"):
        cli("export", trained, "--out", tmp_path / "out")
    assert not list(tmp_path.iterdir())


class Payload:
    def __reduce__(self):
        return print, ("unpickled",)


def test_other_files_are_refused_as_checkpoints(cli, trained, tokenizer, tmp_path, capsys):
    torch.save({"state_dict": Payload()}, tmp_path / "pickled.ckpt")
    (tmp_path / "cut.ckpt").write_bytes((trained / "checkpoints/last.ckpt").read_bytes()[:5000])
    newer = read_checkpoint(trained)
    newer["geoscaffold"]["version"] = 2
    torch.save(newer, tmp_path / "newer.ckpt")
    for path, message in [
        (tmp_path / "pickled.ckpt", "pickled objects"),
        (tmp_path / "cut.ckpt", "cut short"),
        (tmp_path / "newer.ckpt", "version 2 is newer"),
        (tokenizer, "found tokenizer-checkpoint"),
    ]:
        with pytest.raises(InputError, match=message):
            cli("export", path, "--out", tmp_path / "out")
    assert "unpickled" not in capsys.readouterr().out


@pytest.mark.parametrize("name", ["model.safetensors", "methods.safetensors", "geoscaffold.json", "tokenizer.json"])
def test_a_damaged_export_is_named(name, trained, tmp_path):
    shutil.copytree(trained / "export", tmp_path / "copy")
    (tmp_path / "copy" / name).write_bytes((trained / "export" / name).read_bytes()[:200])
    with pytest.raises(InputError, match="copy"):
        Navigator.load(tmp_path / "copy")


def test_navigate_gives_one_action_for_each_real_frame(cli, trained, shared, capsys):
    frames = shared / "walkthrough" / "images"
    cli("navigate", trained / "export", frames, "--instruction", "move to the chair", "--json")
    result = json.loads(capsys.readouterr().out)
    navigator = Navigator.load(trained / "export")
    navigator.reset("move to the chair")
    decisions = [navigator.decide({0: rgb})[0] for rgb in read_frames(frames)]
    assert len(decisions) == 36
    assert result["actions"] == [decision.action for decision in decisions]
    assert result["probabilities"] == [list(decision.probabilities) for decision in decisions]


def test_a_checkpoint_walks_as_its_export_does(cli, trained, world, tmp_path):
    place = ("--episodes", world / "val_seen/val_seen.json.gz", "--scenes", world / "scenes")
    for name, agent in [("a", trained / "export"), ("b", trained / "checkpoints/last.ckpt")]:
        cli("evaluate", agent, *place, "--out", tmp_path / name, "--limit", 2, "--max-steps", 10)
    assert (tmp_path / "a/episodes.jsonl").read_text() == (tmp_path / "b/episodes.jsonl").read_text()
    assert (tmp_path / "b/report.html").stat().st_size > (tmp_path / "a/report.html").stat().st_size  # its geometry


@pytest.mark.pretrained
@pytest.mark.parametrize("weights", ["null", "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"])
def test_real_smolvlm_trains_exports_and_navigates(weights, cli, store, tokenizer, shared, tmp_path, capsys):
    configs = ["geoscaffold", "backbone/smolvlm", "demo/smolvlm"]
    cli(
        *("fit", *(part for name in configs for part in ("--config", f"configs/{name}.yaml")), "--out", tmp_path),
        *("--data.sources", f"[{store}]", "--model.scaffold.tokenizer", tokenizer, "--trainer.max_steps", 1),
        *("--model.backbone.frame_size", "[64, 64]", "--model.dialogue.window", 2, "--data.batch_size", 1),
        *("--model.backbone.weights", weights),
    )
    capsys.readouterr()
    frame = shared / "walkthrough" / "images" / "0.jpg"
    cli("navigate", tmp_path / "export", frame, "--instruction", "move to the chair", "--json")
    assert len(json.loads(capsys.readouterr().out)["actions"]) == 1
