"""Weights, training data and published episode files are known by what they hold."""

import gzip
import hashlib
import json
from pathlib import Path

import pytest
from formats.record import COMMANDS, FURTHER, copy_of, printed
from PIL import Image

from geoscaffold.data.sources import open_trajectories
from geoscaffold.errors import InputError

STORED = Path(__file__).with_name("v1")


@pytest.fixture(autouse=True)
def within_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(copy_of(STORED, tmp_path / "v1"))


def report(path):
    return json.loads(printed("check", path, "--json"))


def spoil(path, share=0.9):
    data = bytearray(Path(path).read_bytes())
    place = int(share * len(data))
    data[place] ^= 1
    Path(path).write_bytes(data)


@pytest.mark.parametrize("options", [(), ("--weights", "int8", "--steps", 2)], ids=["whole", "int8"])
def test_check_finds_one_changed_bit_in_any_weight_file(options):
    printed("export", "policy", "--out", "new", *options)
    weights = sorted(Path("new").glob("*.safetensors"))
    assert len(weights) == 2
    sums = [f"{hashlib.sha256(path.read_bytes()).hexdigest()}  {path.name}" for path in weights]
    assert Path("new/sha256sums.txt").read_text().splitlines() == sums
    Path("new/sha256sums.txt").write_text("\r\n".join(sums))  # as git may check it out
    assert report("new")["notes"] == []
    for path in weights:
        whole = path.read_bytes()
        spoil(path)
        for command in ("check", "new"), ("export", "new", "--weights", "int4", "--out", "smaller"):
            with pytest.raises(InputError, match=f"{path.name}: differs from its checksum|quantised already"):
                printed(*command)
        path.unlink()
        with pytest.raises(InputError, match=f"{path.name}: is missing"):
            report("new")
        path.write_bytes(whole)


def test_an_export_without_checksums_passes_with_a_note():
    assert "no sha256sums.txt" in report("policy/export")["notes"][0]


@pytest.mark.parametrize("run", ["policy", "tokenizer"])
def test_check_finds_one_changed_bit_in_a_checkpoint(run):
    spoil(f"{run}/checkpoints/last.ckpt", 0.5)
    with pytest.raises(InputError, match=r"last\.ckpt: is damaged"):
        report(run)


def as_streamvln(store, folder):
    source, records = open_trajectories(Path(store)), []
    for index in range(len(source)):
        walk, frames = source[index], Path(folder, f"walk{index}", "rgb")
        frames.mkdir(parents=True)
        for step, rgb in enumerate(source.rgb(index, range(len(walk.actions))), start=1):
            Image.fromarray(rgb).save(frames / f"{step}.jpg")
        actions = [-1, *walk.actions[:-1].tolist()]
        records.append({"id": index, "video": f"walk{index}", "instructions": walk.instructions, "actions": actions})
    Path(folder, "annotations.json").write_text(json.dumps(records))
    return records


def test_a_source_is_known_by_its_text_and_actions_in_any_layout(store):
    records = as_streamvln(store, "walks")
    found = {report(store)["content"], report("walks")["content"]}
    assert len(found) == 1
    first = records[0]
    for change in {"instructions": ["Stop."]}, {"actions": [*first["actions"][:-1], first["actions"][-1] % 3 + 1]}:
        Path("walks/annotations.json").write_text(json.dumps([first | change, *records[1:]]))
        found.add(report("walks")["content"])
    assert len(found) == 3


def test_a_released_run_goes_on_and_records_its_data():
    printed(*COMMANDS["policy"], *FURTHER)
    printed("export", "policy", "--out", "new")
    content = report("store")["content"]
    for path in "policy", "new":
        assert report(path)["training"]["data"][0]["content"] == content
    assert content in Path("new/README.md").read_text("utf-8")


def test_a_run_is_not_resumed_on_data_that_changed_in_place(cli, fit_arguments, store):
    records, questions = as_streamvln(store, "walks"), Path("houses/train/train_grounding.jsonl")
    data = "--data.sources", "[walks]", "--data.questions", f"[{questions}]", "--data.summaries", 1
    command = fit_arguments("run", *data, "--trainer.max_steps", 1, stage="baseline")
    cli(*command)
    walks, asked, summaries = (source["content"] for source in report("run/export")["training"]["data"])
    assert walks == summaries != asked
    questions.write_text(questions.read_text().replace("?", " now?"))
    with pytest.raises(InputError, match=r"different .*train_grounding\.jsonl"):
        cli(*command)
    Path("walks/annotations.json").write_text(json.dumps([records[0] | {"instructions": ["Stop."]}, *records[1:]]))
    with pytest.raises(InputError, match=r"different .*walks"):
        cli(*command)


@pytest.mark.parametrize("name", ["val_unseen/val_unseen", "val_unseen/val_unseen_gt", "test/test"])
def test_check_names_the_real_files(shared, name):
    assert report(shared / "r2r-ce" / f"{name}.json.gz")["release"] == f"R2R-CE v1-3 {name.partition('/')[0]}"


def test_a_release_is_known_in_another_form_and_not_with_other_headings(shared):
    episodes = json.loads(gzip.decompress((shared / "r2r-ce/val_unseen/val_unseen.json.gz").read_bytes()))["episodes"]

    def saved(episodes):
        Path("mine.json").write_text(json.dumps({"episodes": episodes}))
        found = report("mine.json")
        return found.get("release"), any("v1-3" in note for note in found["notes"])

    assert saved(episodes[::-1]) == ("R2R-CE v1-3 val_unseen", False)
    assert saved([episodes[0] | {"start_rotation": [0, 0.6, 0, 0.8]}, *episodes[1:]]) == (None, True)
    assert saved(episodes[:5]) == (None, False)
