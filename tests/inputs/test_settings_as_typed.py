"""Options, configs and study files, with the mistakes that people make in them."""

import gzip

import pytest
import yaml

from geoscaffold.cli import COMMANDS, parser
from geoscaffold.errors import InputError
from geoscaffold.studies.design import read_design

CONFIG = "out: runs/प्रयोग\r\n\r\nmodel:\r\n  init_args:\r\n    optimizer:\r\n      rate: 2e-4\r\n"
STUDY = "benchmarks: {a: {episodes: e.json, scenes: s}}\nvariants:\n  off: {agent: oracle}\n"


@pytest.mark.parametrize("data", [CONFIG.encode("utf-8-sig"), gzip.compress(CONFIG.encode())], ids=["mark", "gzip"])
def test_a_config_reads_the_same_in_any_form_and_from_any_folder(cli, tmp_path, monkeypatch, capsys, data):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my run.YAML").write_bytes(data)
    with pytest.raises(SystemExit):
        cli("fit", "--config=./configs/baseline.yaml", "--config", "my run.YAML", "--print_config")
    config = yaml.safe_load(capsys.readouterr().out)
    assert (config["out"], config["model"]["init_args"]["optimizer"]["rate"]) == ("runs/प्रयोग", 0.0002)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("out: café", r"mine\.yaml: is not UTF-8"),
        ("", r"mine\.yaml: expected a YAML mapping"),
        ("trainer:", r"mine\.yaml: gives no setting a value"),
        ("trainer:\n\tdevices: 1", r"mine\.yaml: .*line 2"),
        (
            "trainer: {max_steps: 1}\ntrainer: {devices: 1}",
            r"mine\.yaml: .*'trainer' is given a second time, on line 2",
        ),
        ("trainer: {max_step: 1}", r"mine\.yaml\)\. Did you mean --trainer\.max_steps\?"),
        ("model: {init_args: {optimizer: {lr: 1}}}", r"mine\.yaml\)\. Did you mean --model\.optimizer\.rate\?"),
        ("model:\n  optimizer:\n    rate:", r"model\.optimizer\.rate.*needs a value.*mine\.yaml"),
        ("checkpoint:\n  every_minutes:", r"every_minutes.*needs a value.*mine\.yaml"),
        ("data: {sources: walks}", r"mine\.yaml\)\. A list goes in brackets"),
        ("model: {class_path: geoscaffold.training.policy.Policy_Module}", r"mine\.yaml\)\. Did you mean PolicyModule"),
    ],
)
def test_a_mistake_in_a_config_names_the_file(cli, tmp_path, text, message):
    (tmp_path / "mine.yaml").write_text(text, "cp1252")
    with pytest.raises(InputError, match=message):
        cli("fit", "--config", "configs/baseline.yaml", "--config", tmp_path / "mine.yaml", "--out", tmp_path / "out")


@pytest.mark.parametrize(
    ("option", "value", "message"),
    [
        ("--config", "configs/backbone/qwen3vl.yaml", r"Did you mean configs/backbone/qwen3-vl\.yaml"),
        ("--model.optimizer.rate", "fast", r"Got value: fast\.$"),
        ("--model.optimizer.rate", ".inf", r"model\.optimizer\.rate must be"),
        ("--trainer.accelerator", "cpuu", "Available names"),
        ("--trainer.devices", 0, "devices"),
        ("--trainer.accumulate_grad_batches", 0, "at least 1"),
        ("--trainer.val_check_interval", 5000, "number of the training batches"),
        ("--model.lora.rank", 0, "at least 1"),
        ("--model.backbone.layers", -1, "at least 1"),
        ("--model.optimizer.clip_norm", -1, "at least 0"),
        ("--model.optimizer.betas", "[0.9, 3]", "betas"),
    ],
)
def test_a_bad_value_for_fit_is_no_traceback(cli, fit_arguments, tmp_path, option, value, message):
    with pytest.raises(InputError, match=message):
        cli(*fit_arguments(tmp_path, option, value, stage="baseline"))


def test_an_overlay_before_its_stage_is_explained(cli):
    with pytest.raises(InputError, match="first --config must be a stage"):
        cli("fit", "--config", "configs/hardware/cpu.yaml", "--config", "configs/baseline.yaml")


@pytest.mark.parametrize("command", sorted(COMMANDS.keys() - {"fit", "plan"}))
def test_every_command_suggests_the_option_that_was_meant(cli, capsys, command):
    meant = next(found.name for found in parser(command).assemble_argument_collection() if found.name.startswith("--"))
    with pytest.raises(SystemExit):
        cli(command, f"{meant}t")
    assert f"Did you mean {meant}" in " ".join(capsys.readouterr().err.replace("│", "").split())


@pytest.mark.parametrize("rig", ["small,forward_step=inf", "small,width=100000,height=100000"])
def test_an_impossible_rig_is_refused(cli, store, rig):
    with pytest.raises(InputError, match=r"The rig's .*(finite|limit)"):
        cli("check", store, "--rig", rig)


def test_words_in_a_study_are_not_taken_for_other_things(tmp_path):
    (path := tmp_path / "study.yaml").write_text(STUDY + 'title: "\\ud83e\\udd16"')
    design = read_design(path)
    assert (design.variants[0].label, design.title) == ("off", "🤖")
    for change in "variants.off.label=No", "benchmarks.a.label=Off":
        with pytest.raises(InputError, match=r"study\.yaml: .*label cannot be False.*quotes"):
            read_design(path, [change])
    path.write_text(STUDY + "  off: {agent: random}")
    with pytest.raises(InputError, match="'off' is given a second time, on line 4"):
        read_design(path)
