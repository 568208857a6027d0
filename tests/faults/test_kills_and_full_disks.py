"""Each long command, stopped and run again. GEOSCAFFOLD_SLOW=1 kills it at every change that it makes to its folder."""

import os
import shutil
import signal
from functools import cache
from pathlib import Path

import pytest
import torch
from formats.record import printed
from mishaps import LONG, OUT, Process, outcome, passes_check, pieces

from geoscaffold.errors import InputError
from geoscaffold.ledger import LEDGER, Ledger

EVERYWHERE = os.environ.get("GEOSCAFFOLD_SLOW") == "1"
UNRECORDED = "manifest.json", "README.md"
MUON = (*LONG["policy"], "--model.optimizer.muon", "true")
# The file before which a kill is most telling.
TELLING = {
    "houses": ("val_unseen/val_unseen.json.gz", 1),
    "collect": ("[!.]*.arrow", 2),
    "annotate": ("replay/[!.]*.arrow", 2),
    "export": ("methods.safetensors", 1),
    "evaluate": ("videos/[!.]*.mp4", 2),
    "answer": ("summary.json", 1),
    "study": ("scores/*/.finished", 2),
    "fit": ("checkpoints/last.ckpt", 2),
}

HALF_DELETED = {"houses": ("scenes/*", 2), "annotate": ("replay/[!.]*", 2), "evaluate": ("parts/[!.]*", 2)}


@cache
def unbroken(command):
    """What it leaves, how many changes that takes, and the size of its largest file."""
    ended = Process(command).wait()
    assert ended.status == 0, ended.errors
    found = outcome(), ended.changes, max(path.stat().st_size for path in OUT.rglob("*") if path.is_file())
    shutil.rmtree(OUT)
    return found


def strays():
    """The results that their folder's ledger does not vouch for."""
    ledgers = [Ledger(path.parent) for path in OUT.rglob(LEDGER)]
    ours = {path for ledger in ledgers for path in set(ledger.recorded()) - set(ledger.changed(ledger.recorded()))}
    return {path for path in OUT.rglob("[!.]*") if path.is_file() and path.name not in UNRECORDED} - ours


def assert_resumes(command, whole):
    if command[0] != "study" and passes_check(OUT / "export" if command[0] == "fit" else OUT):
        found = outcome()
        needed = [name for name in whole if Path(name).name not in ("sheet.png", "report.html")]
        if "annotate" not in command or pieces():  # until then it shows its source, unchanged
            assert {name: found.get(name) for name in needed} == {name: whole[name] for name in needed}
        if command[0] == "export":
            command = (*command, "--overwrite")
    finished = pieces()
    ended = Process(command).wait()
    assert ended.status == 0, ended.errors
    assert outcome() == whole
    assert finished.items() <= pieces().items()
    assert not strays()
    shutil.rmtree(OUT)


@pytest.mark.parametrize("name", [*LONG, "muon"])
def test_a_killed_command_resumes_to_the_same_result(name):
    command = LONG.get(name, MUON)
    whole, changes, _ = unbroken(command)
    for at in range(1, changes + 1) if EVERYWHERE else [TELLING[command[0]]]:
        assert Process(command, at).wait().status == -signal.SIGKILL
        assert_resumes(command, whole)


@pytest.mark.parametrize("name", LONG if EVERYWHERE else ["collect", "tokenizer", "export", "evaluate"])
def test_a_write_that_fails_is_explained_and_the_command_resumes(name):
    whole, _, largest = unbroken(LONG[name])
    ended = Process(LONG[name], largest=largest // 2).wait()
    assert ended.status == 1
    assert f"{OUT}" in ended.errors and "a write failed (File too large). Make room" in ended.errors
    assert "Traceback" not in ended.errors
    assert not list(OUT.parent.rglob(".partial*"))
    assert_resumes(LONG[name], whole)


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM])
def test_a_stopped_collect_keeps_the_walk_that_it_was_saving(sent):
    assert Process(LONG["collect"], ("[!.]*.arrow", 1), sent).wait().status == 128 + sent
    assert len(pieces()) == 1


@pytest.mark.parametrize(("name", "sent"), [("tokenizer", signal.SIGINT), ("policy", signal.SIGTERM)])
def test_a_stopped_run_saves_its_step(name, sent):
    whole, *_ = unbroken(LONG[name])
    rarely = "--checkpoint.every_minutes", 30, "--checkpoint.keep_every_steps", 2, "--data.workers", 1
    assert Process((*LONG[name], *rarely), ("checkpoints/step-2.ckpt", 1), sent).wait().status == 128 + sent
    assert torch.load(OUT / "checkpoints/last.ckpt")["global_step"] == 2
    (OUT / "checkpoints/step-2.ckpt").unlink()
    assert_resumes(LONG[name], whole)


@pytest.mark.parametrize("name", ["houses", "annotate", "evaluate"])
def test_results_that_a_killed_overwrite_half_deleted_do_not_pass_for_whole(name):
    whole, *_ = unbroken(LONG[name])
    for at in range(2, 50) if EVERYWHERE else [HALF_DELETED[name]]:
        printed(*LONG[name])
        Process((*LONG[name], "--overwrite"), at).wait()
        assert_resumes(LONG[name], whole)


def test_a_full_disk_does_not_cost_the_export_that_was_there():
    printed(*LONG["export"])
    before = outcome()
    assert Process((*LONG["int8"], "--overwrite"), largest=5000).wait().status == 1
    assert outcome() == before


def test_a_half_moved_export_says_so():
    Process(LONG["export"], TELLING["export"]).wait()
    with pytest.raises(InputError, match="is an unfinished export"):
        printed("navigate", OUT, "frames", "--instruction", "Stop.")
