"""The record of written files, as a training run uses it: several processes, libraries' files and large ones."""

import multiprocessing
import os
import shutil
from pathlib import Path

import pytest

from geoscaffold import ledger
from geoscaffold.errors import InputError
from geoscaffold.files import read_manifest, write_text
from geoscaffold.ledger import Ledger
from geoscaffold.outputs import Kind, Output, claim
from geoscaffold.provenance import Provenance

RUN = Kind("run", 1)


def shown(folder):
    return sorted(path.name for path in folder.glob("[!.]*"))


def write_some(folder, rank):
    for number in range(10):
        Output(folder).write(folder / "shards" / f"{rank}-{number}", write_text, "new")


def test_any_process_may_bring_the_first_result_and_what_was_logged_before_it_stays(tmp_path):
    with claim(tmp_path, RUN, Provenance({"seed": 0})) as output:
        write_some(tmp_path, "old")
    with claim(tmp_path, RUN, Provenance({"seed": 1}), overwrite=True) as output:
        output.expect(tmp_path / "events")
        (tmp_path / "events").write_text("step 1")
        assert (output.replacing, read_manifest(tmp_path, "run", 1)) == (True, {"seed": 0})
        ranks = [multiprocessing.get_context("fork").Process(target=write_some, args=(tmp_path, n)) for n in range(4)]
        for step in (lambda rank: rank.start(), lambda rank: rank.join()):
            list(map(step, ranks))
    assert shown(tmp_path / "shards") == [f"{rank}-{number}" for rank in range(4) for number in range(10)]
    assert (shown(tmp_path), read_manifest(tmp_path, "run", 1)) == (["events", "manifest.json", "shards"], {"seed": 1})
    output.clear()
    assert shown(tmp_path) == ["manifest.json"]


def test_a_large_file_is_sampled_and_an_edit_still_shows_though_a_copy_does_not(tmp_path, monkeypatch):
    monkeypatch.setattr(ledger, "LARGE", 2**21)
    monkeypatch.setattr(ledger, "sha256", None)
    (run := tmp_path / "run").mkdir()
    with (run / "best.ckpt").open("wb") as file:
        file.truncate(2**22)
    os.utime(run / "best.ckpt", (1e9, 1e9))
    Ledger(run).add(run / "best.ckpt")
    copy = shutil.copytree(run, tmp_path / "copy", copy_function=shutil.copy)
    with (run / "best.ckpt").open("rb+") as file:
        file.seek(2**17)  # between two samples
        file.write(b"edited")
    for folder in (run, copy):
        Ledger(folder).clear()
    assert (shown(run), shown(copy)) == (["best.ckpt.kept"], [])


def test_a_line_that_was_cut_short_anywhere_costs_no_other(tmp_path):
    written, first, last = Ledger(tmp_path), tmp_path / "first", tmp_path / "a\nb é"
    written.write(first, write_text, "1")
    start = written.path.stat().st_size
    written.write(first, write_text, "2")
    whole = written.path.read_bytes()
    first.write_text("1")
    for end in range(start, len(whole), 7):
        written.path.write_bytes(whole[:end])
        written.write(last, write_text, str(end))
        assert (written.recorded(), written.changed([first, last])) == ([first, last], [])


def test_a_ledger_names_nothing_outside_its_folder_and_a_newer_one_is_refused(tmp_path):
    (tmp_path / "mine").write_text("mine")
    (folder := tmp_path / "downloaded").mkdir()
    Ledger(folder).path.write_text(f'["../mine", null]\n["{tmp_path}/mine", null]')
    Ledger(folder).clear()
    assert (tmp_path / "mine").exists()
    Ledger(folder).path.write_text('{"kind": "written files", "version": 2}')
    with pytest.raises(InputError, match="version 2 is newer"):
        Ledger(Path(folder)).clear()
