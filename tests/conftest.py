import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

from geoscaffold.cli import run
from geoscaffold.files import read_jsonl, write_jsonl

ROOT = Path(__file__).parent.parent
QUIET = ("--trainer.enable_progress_bar", "false")

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")


def pytest_configure(config):
    """Digests are remembered in a folder of the run's own, and never in the user's cache."""
    cache = tempfile.TemporaryDirectory(prefix="geoscaffold-cache-")
    os.environ["GEOSCAFFOLD_CACHE"] = cache.name
    config.add_cleanup(cache.cleanup)


def pytest_runtest_setup(item):
    if item.get_closest_marker("pretrained") and os.environ.get("GEOSCAFFOLD_PRETRAINED") != "1":
        pytest.skip("downloads pretrained weights; set GEOSCAFFOLD_PRETRAINED=1")
    if item.get_closest_marker("compiles") and os.environ.get("GEOSCAFFOLD_COMPILE") != "1":
        pytest.skip("generates code for a minute or more; set GEOSCAFFOLD_COMPILE=1")


@pytest.fixture(scope="session")
def shared():
    """The public reference data, which is kept outside the project."""
    folder = Path(os.environ.get("GEOSCAFFOLD_TEST_DATA", ROOT.parent / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip(f"no reference data at {folder}; set GEOSCAFFOLD_TEST_DATA")
    return folder


@pytest.fixture(scope="session")
def cli():
    """Run a command line in this process. Bad input raises `InputError`."""
    return lambda *arguments: run([str(argument) for argument in arguments])


@pytest.fixture(scope="session")
def program():
    """The installed command, for tests that need a process of their own."""
    return str(Path(sys.executable).with_name("geoscaffold"))


@pytest.fixture(scope="session")
def shell(program):
    """Run a command line in a new process and return it finished, whatever its exit status."""
    return lambda *arguments, **options: subprocess.run(
        [program, *map(str, arguments)], capture_output=True, text=True, check=False, **options
    )


@pytest.fixture(scope="session")
def world(cli, tmp_path_factory):
    """A few generated houses: `scenes/`, and `SPLIT/SPLIT.json.gz` with its ground truth."""
    out = tmp_path_factory.mktemp("world")
    cli("houses", "--out", out, "--train-houses", 2, "--unseen-houses", 2, "--episodes-per-house", 4)
    return out


@pytest.fixture(scope="session")
def store(cli, world, tmp_path_factory):
    """The expert's trajectories on the training split of `world`, with every target."""
    out = tmp_path_factory.mktemp("store")
    episodes = world / "train" / "train.json.gz"
    cli("collect", "--episodes", episodes, "--scenes", world / "scenes", "--out", out, "--rig", "small", "--workers", 1)
    return out


@pytest.fixture(scope="session")
def tokenizer(cli, store, tmp_path_factory):
    """The run folder of a narrow, briefly trained Stage I."""
    out = tmp_path_factory.mktemp("tokenizer")
    cli(
        *("fit", "--config", "configs/tokenizer.yaml", "--out", out, "--data.sources", f"[{store}]"),
        *("--model.options", "{width: 16}", "--data.workers", 0, "--data.batch_size", 16, *QUIET),
        *("--trainer.max_steps", 30, "--trainer.val_check_interval", 30),
    )
    return out


@pytest.fixture(scope="session")
def fit_arguments(store, tokenizer):
    """The command line of a tiny Stage II on `store`. Later arguments override earlier ones."""

    def arguments(out, *more, stage="geoscaffold", backbone="qwen3-vl"):
        configs = [stage, f"backbone/{backbone}", "hardware/cpu"]
        scaffold = ["--model.scaffold.tokenizer", tokenizer, "--model.scaffold.head_width", 32]
        return [
            *("fit", *(part for name in configs for part in ("--config", f"configs/{name}.yaml"))),
            *("--out", out, "--data.sources", f"[{store}]", "--data.batch_size", 2, *QUIET),
            *("--model.backbone.width", 64, "--model.backbone.layers", 2, "--trainer.max_steps", 4),
            *(scaffold if stage == "geoscaffold" else []),
            *more,
        ]

    return arguments


@pytest.fixture(scope="session")
def trained(cli, fit_arguments, tmp_path_factory):
    """The run folder of a policy after a few steps, with `checkpoints/last.ckpt` and `export/`."""
    out = tmp_path_factory.mktemp("trained")
    cli(*fit_arguments(out))
    return out


@pytest.fixture(scope="session")
def talker(cli, fit_arguments, world, tmp_path_factory):
    """The export of a model that has learned to answer any question with "red"."""
    out, questions = tmp_path_factory.mktemp("talker"), tmp_path_factory.mktemp("asked") / "train.jsonl"
    rows = read_jsonl(world / "train" / "train_grounding.jsonl")
    for row in rows:
        row["conversations"][1]["value"] = "red"
    write_jsonl(questions, rows)
    data = "--data.sources", "[]", "--data.questions", f"[{{path: {questions}, videos: {world / 'videos'}}}]"
    cli(*fit_arguments(out, *data, "--trainer.max_steps", 20, "--trainer.limit_val_batches", 0, stage="baseline"))
    return out / "export"


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not chromium:
        pytest.skip("needs Chromium on the PATH")
    from playwright.sync_api import sync_playwright

    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    webcam = ["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=quiet + webcam)
