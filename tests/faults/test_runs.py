"""A run is replaced only by a checkpoint, knows what it was trained from, and exports what it says it does."""

import json
import re
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from formats.record import COMMANDS, FURTHER, PLACE, printed
from mishaps import OUT, at_out
from PIL import Image
from spoiling import held, repaint

from geoscaffold.callbacks import closed_loop
from geoscaffold.errors import InputError
from geoscaffold.training.policy import PolicyModule

POLICY, TOKENIZER = at_out(COMMANDS["policy"]), at_out(COMMANDS["tokenizer"])
MANUAL = Path(__file__).parents[2] / "docs/training.md"
EACH_STEP = "--checkpoint.keep_every_steps", 1
OTHER_SEED = "--seed_everything", 1


def exported_step(run=OUT):
    return json.loads((run / "export/geoscaffold.json").read_text())["training"]["steps"]


def failing(*_):
    raise InputError("it cannot take a step")


@pytest.mark.parametrize(
    "mistake",
    [("--data.sources", "[stoer]"), ("--model.scaffold.tokenizer", "nowhere"), ("--model.init_from", "store"), ()],
)
def test_a_run_survives_an_overwrite_that_reaches_no_checkpoint(mistake, monkeypatch):
    before = held("policy")
    with monkeypatch.context() as patch, pytest.raises(InputError, match=(*mistake, "take a step")[:2][-1].strip("[]")):
        patch.setattr(PolicyModule, "training_step", failing)
        printed(*COMMANDS["policy"], "--overwrite", *mistake)
    assert held("policy") == before
    assert "is up to date" in printed(*COMMANDS["policy"])


def test_an_overwrite_deletes_the_runs_own_files_and_no_others():
    mine = [Path("policy", name) for name in ("checkpoints/step-2-best.ckpt", "tensorboard/events.out.tfevents.mine")]
    for path in mine:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    printed(*COMMANDS["policy"], *EACH_STEP, "--overwrite")
    logs = set(Path("policy/tensorboard").glob("events.*")) - set(mine)
    mine.append(Path("policy/checkpoints/step-7.ckpt"))
    mine[-1].write_text("mine")
    printed(*COMMANDS["policy"], "--trainer.max_steps", 1, "--overwrite")
    assert [path.read_text() for path in mine] == ["mine"] * 3
    assert {path.stem for path in Path("policy/checkpoints").iterdir()} == {"last", "step-2-best", "step-7"}
    assert len(logs) == 1 and not logs.pop().exists()
    assert exported_step(Path("policy")) == 1 and "max_steps: 1\n" in Path("policy/config.yaml").read_text()


def test_checkpoints_may_lie_behind_a_link_but_are_not_overwritten_there():
    shutil.move("policy/checkpoints", "scratch")
    Path("policy/checkpoints").symlink_to("../scratch")
    printed(*COMMANDS["policy"], *FURTHER)
    before = held("scratch")
    with pytest.raises(InputError, match="is a link"):
        printed(*COMMANDS["policy"], "--overwrite")
    assert held("scratch") == before and exported_step(Path("policy")) == 6


def retrain(name):
    return lambda: printed(*COMMANDS[name], "--overwrite", *OTHER_SEED)


def recollect():
    repaint()
    printed(*COMMANDS["store"], "--overwrite")


def other_weights():
    path = Path("backbone/model.safetensors")
    path.write_bytes(path.read_bytes()[:-4] + bytes(4))


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("tokenizer", retrain("tokenizer")),
        ("policy", retrain("policy")),
        ("store", recollect),
        ("backbone", other_weights),
    ],
)
def test_a_run_whose_input_has_changed_is_refused_by_its_name(name, change):
    command = *POLICY, "--model.init_from", "policy"
    printed(*command)
    assert "is up to date" in printed(*command)
    change()
    with pytest.raises(InputError, match=f"different {name}"):
        printed(*command)
    with pytest.raises(InputError, match=f"different (./)?{name}"):
        printed(*command, *FURTHER, "--out", "new", "--ckpt_path", OUT, "--model.scaffold.tokenizer", "./tokenizer")


def test_stage_one_notices_mended_depth_files():
    Path("depth").mkdir()
    for number in range(4):
        Image.fromarray(np.full((24, 32), 1000 + number, np.uint16)).save(f"depth/{number}.png")
    printed(*(command := (*TOKENIZER, "--data.sources", "[depth]", "--data.depth_scale", 0.001)))
    Image.fromarray(np.full((24, 32), 2000, np.uint16)).save("depth/3.png")
    with pytest.raises(InputError, match="different depth"):
        printed(*command)


def test_a_checkpoint_resumes_on_data_that_has_moved_but_not_on_other_data():
    printed(*COMMANDS["policy"], "--overwrite")
    shutil.move("store", "moved")
    printed(*COMMANDS["store"], "--seed", 1)
    shutil.move("store", "other")
    resume = *POLICY, *FURTHER, "--ckpt_path", "policy/checkpoints/last.ckpt", "--data.sources"
    with pytest.raises(InputError, match="text, actions or labels in other"):
        printed(*resume, "[other]")
    printed(*resume, "[moved]")
    assert exported_step() == 6


def test_the_export_is_of_the_checkpoint_that_was_named():
    printed(*POLICY, *EACH_STEP)
    config, last = (OUT / "config.yaml").read_text(), held(OUT / "export")
    said = printed(*POLICY, "--ckpt_path", OUT / "checkpoints/step-2.ckpt", "--trainer.max_steps", 2)
    assert "Exported step 2" in said and exported_step() == 2
    printed("export", OUT / "checkpoints/step-2.ckpt", "--out", "by-hand")
    assert held(OUT / "export") == held("by-hand") and (OUT / "config.yaml").read_text() == config
    printed(*POLICY)
    assert held(OUT / "export") == last


def test_a_rerun_that_trains_nothing_changes_nothing():
    printed(*POLICY)
    before = held(OUT)
    assert "is up to date" in printed(
        *POLICY, "--trainer.max_steps", 2, "--data.batch_size", 2, "--data.allow_held_out", "true"
    )
    assert held(OUT) == before


@pytest.fixture
def keeping_the_best(monkeypatch):
    """The manual's recipe, with the successes of its validations given in advance."""

    def command(successes, *more):
        successes, walk = iter(successes), closed_loop.closed_loop

        def scripted(*arguments):
            success = next(successes)
            return [row | {"success": success} for row in walk(*arguments)]

        monkeypatch.setattr(closed_loop, "closed_loop", scripted)
        return (
            *(*POLICY, "--config", "best.yaml", "--closed_loop.max_steps", 2, "--trainer.val_check_interval", 2),
            *("--closed_loop.episodes", "houses/val_seen/val_seen.json.gz", "--closed_loop.scenes", "houses/scenes"),
            *("--trainer.check_val_every_n_epoch", "null", "--trainer.max_steps", 6, *more),
        )

    Path("best.yaml").write_text(re.search(r"(?s)```yaml\n(trainer:\n  callbacks.*?)```", MANUAL.read_text())[1])
    return command


def test_the_best_checkpoint_is_exported_and_an_earlier_runs_is_not(keeping_the_best):
    command = keeping_the_best([0, 1, 0, 1, 0, 0])
    assert "Exported step 4, the best by closed_loop/sr" in printed(*command)
    assert exported_step() == 4 and "is up to date" in printed(*command, "--ckpt_path", OUT)
    with pytest.raises(InputError, match=r"is of step 6, but .* is of step 4"):
        printed("evaluate", OUT / "export", *PLACE, "--out", "scores", "--geometry-from", OUT)
    printed(*command, "--overwrite")
    (best,) = (OUT / "tensorboard/checkpoints").iterdir()
    assert best.name == "best.ckpt" and exported_step() == torch.load(best)["global_step"] == 2


def test_a_run_that_has_moved_remembers_its_best(keeping_the_best):
    command = keeping_the_best([1, 0, 0])
    printed(*command, "--trainer.max_steps", 4)
    shutil.move(OUT, "moved")
    assert "is up to date" in printed(*command, "--out", "./moved")
    assert exported_step(Path("moved")) == 2


def test_an_overwrite_leaves_another_runs_best_in_a_folder_that_they_share(keeping_the_best):
    command = keeping_the_best([1, 1, 1], "--trainer.max_steps", 2, "--trainer.callbacks.dirpath", "shared")
    printed(*command, "--out", "first")
    before = held("shared")
    for more in ((), ("--overwrite",)):
        printed(*command, *OTHER_SEED, *more)
    assert before.items() < held("shared").items()


@pytest.mark.parametrize("out", ["store/../policy", "~/policy"])
def test_a_run_resumes_under_any_spelling_of_its_folder(out, monkeypatch):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    printed(*COMMANDS["policy"], *FURTHER, f"--out={out}")
    assert exported_step(Path("policy")) == 6 and not Path("~").exists()


def test_another_runs_checkpoint_does_not_take_a_runs_place():
    printed(*POLICY, *OTHER_SEED, "--data.mirror", "true", "--trainer.max_steps", 1)
    before = held("policy/checkpoints")
    with pytest.raises(InputError, match=r"different data\.mirror, seed_everything"):
        printed(*COMMANDS["policy"], "--ckpt_path", OUT)
    assert held("policy/checkpoints") == before


def test_an_overwrite_that_takes_no_step_or_is_interrupted_keeps_the_run(monkeypatch):
    before, step = held("policy"), PolicyModule.training_step
    with pytest.raises(InputError, match="is unchanged"):
        printed(*COMMANDS["policy"], "--overwrite", "--trainer.max_steps", 0)
    monkeypatch.setattr(
        PolicyModule, "training_step", lambda *given: signal.raise_signal(signal.SIGINT) or step(*given)
    )
    handlers = {number: signal.signal(number, signal.default_int_handler) for number in (signal.SIGINT, signal.SIGTERM)}
    with pytest.raises(SystemExit, match="130"):
        printed(*COMMANDS["policy"], "--overwrite")
    for number, handler in handlers.items():
        signal.signal(number, handler)
    assert held("policy") == before


def test_a_linked_export_is_not_deleted():
    shutil.move("policy/export", "deployed")
    Path("policy/export").symlink_to("../deployed")
    before = held("deployed")
    with pytest.raises(InputError, match="is a link"):
        printed(*COMMANDS["policy"], "--overwrite")
    assert held("deployed") == before


def test_a_kept_checkpoint_resumes_a_run_that_has_lost_its_last():
    printed(*POLICY, *EACH_STEP)
    (OUT / "checkpoints/last.ckpt").unlink()
    printed(*POLICY, *FURTHER, "--ckpt_path", OUT / "checkpoints/step-2.ckpt")
    assert exported_step() == 6
