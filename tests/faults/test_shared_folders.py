"""Two runs aimed at one folder, and folders that also hold their users' own files."""

import os
import signal
import time
from pathlib import Path

import psutil
import pytest
from formats.record import COMMANDS, FURTHER, PLACE, printed
from mishaps import CONTEXT, LONG, OUT, at_out, outcome
from sleepers import run_two

from geoscaffold.errors import InputError
from geoscaffold.files import locked

SCORE = at_out(("score", *PLACE[:2], "--paths", "oracle/submission.json"))
SCORE_QA = at_out(("score-qa", *COMMANDS["answers"][2:4], "--answers", "answers/answers.jsonl"))
WRITERS = LONG | {"score": SCORE, "score-qa": SCORE_QA, "shard": (*LONG["evaluate"], "--shard", "0/2")}


@pytest.mark.parametrize("name", WRITERS)
def test_a_second_run_is_refused_and_touches_nothing(name):
    folder = OUT / "tables" / "grid" if name == "study" else OUT
    with locked(folder):
        (folder / ".partial-1-result").write_text("being written")
        before = outcome()
        with pytest.raises(InputError, match="another run is writing here"):
            printed(*WRITERS[name], *["--overwrite"] * (name != "shard"))
        assert outcome() == before


def test_a_card_is_not_changed_while_another_run_has_it():
    with locked(Path("policy/export")), pytest.raises(InputError, match="another run is writing here"):
        printed("card", "policy/export", "--results", "results")


RUN = "checkpoints/best.ckpt", "tensorboard/notes.txt", "episodic.pdf", "export/LICENSE", "export/eval/summary.json"


@pytest.mark.parametrize(
    ("command", "folder", "names"),
    [
        ((*COMMANDS["policy"], "--overwrite"), "policy", RUN),
        ((*COMMANDS["policy"], *FURTHER), "policy", RUN),
        (("export", "policy", "--out", "int8", "--overwrite"), "int8", [".git/HEAD", "model_notes.txt"]),
        ((*COMMANDS["results"], "--overwrite"), "results", ["videos/notes.txt", "parts/mine.jsonl.gz"]),
        ((*COMMANDS["answers"], "--overwrite"), "answers", ["notes.txt", "parts/mine.jsonl.gz"]),
        ((*COMMANDS["houses"], "--overwrite"), "houses", ["videos/views/mine/0.png", "videos/tours/mine.mp4"]),
        ((*COMMANDS["store"], "--overwrite"), "store", ["notes.txt"]),
        ((*COMMANDS["targets"], "--overwrite"), "large/targets", ["notes.txt", "replay/notes.txt"]),
    ],
)
def test_replacing_results_keeps_what_the_command_did_not_make(command, folder, names):
    mine = [Path(folder, name) for name in names]
    for path in mine:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    printed(*command)
    assert [path.read_text() for path in mine] == ["mine"] * len(mine)


def test_a_replaced_export_keeps_none_of_its_own_files():
    printed("export", "policy", "--out", "int8", "--overwrite")
    replaced, new = ({path.name for path in Path(name).iterdir()} for name in ("int8", "policy/export"))
    assert replaced == new | {"sha256sums.txt", ".written.txt"}


@pytest.mark.parametrize(("sent", "saved"), [(signal.SIGKILL, 0), (signal.SIGTERM, 2), (signal.SIGINT, 2)])
def test_workers_save_while_their_parent_holds_the_folder_and_never_after(sent, saved):
    parent = CONTEXT.Process(target=run_two)
    parent.start()
    while len(started := list(Path().glob("*.pid"))) < 2:
        assert parent.is_alive()
        time.sleep(0.05)
    workers = [psutil.Process(int(path.stem)) for path in started]
    if sent != signal.SIGKILL:  # a terminal or a scheduler signals every process
        for worker in workers:
            worker.send_signal(sent)
        time.sleep(0.1)
    os.kill(parent.pid, sent)
    parent.join()
    _, alive = psutil.wait_procs(workers, 30)
    assert all(worker.status() == psutil.STATUS_ZOMBIE for worker in alive)
    assert len(list(Path().glob("*.saved"))) == saved
