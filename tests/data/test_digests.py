"""Digests of inputs, the cache behind them, and the comparison that they go into."""

import hashlib
import shutil
import time
from dataclasses import dataclass
from pathlib import Path

import pytest
from faults.spoiling import flip

from geoscaffold import digests
from geoscaffold.data import packs
from geoscaffold.digests import Content, of_groups, of_path
from geoscaffold.provenance import Provenance
from geoscaffold.simulators.scenes import scene_contents
from geoscaffold.training.identity import binds_run, decides_result
from geoscaffold.training.inputs import EVERY_TARGET, content_of, fit_origin


@pytest.fixture
def reads(monkeypatch):
    """The files that are read in full."""
    files, read = [], digests._sha256
    monkeypatch.setattr(digests, "_sha256", lambda group: files.extend(group) or read(group))
    return files


def test_a_file_is_read_once_it_has_settled_and_again_when_repainted(tmp_path, reads, monkeypatch):
    (path := tmp_path / "scene").write_bytes(b"white")
    assert [content.digest for content in of_groups([[path]])] == [hashlib.sha256(b"white").hexdigest()]
    monkeypatch.setattr(digests, "SETTLED", 0.02)
    time.sleep(0.03)
    first = of_path(path)
    assert (of_path(path), len(reads)) == (first, 2)
    flip(path)
    assert of_path(path).digest != first.digest


def test_a_folder_is_known_by_its_names_and_bytes_wherever_it_is(tmp_path):
    (folder := tmp_path / "a" / "inner").mkdir(parents=True)
    for number in range(300):
        (folder / f"{number}.jpg").write_text(str(number))
    seen = [of_path(folder.parent).digest]
    copy = shutil.copytree(folder.parent, tmp_path / "b", copy_function=shutil.copy)
    (copy / ".DS_Store").write_text("hidden")
    (copy / "inner" / "circle").symlink_to(copy)
    assert of_path(copy).digest == seen[0]
    for change in (lambda: flip(folder / "299.jpg"), lambda: (folder / "0.jpg").rename(folder / "00.jpg")):
        change()
        seen.append(of_path(folder.parent).digest)
    assert len(set(seen)) == 3


@pytest.mark.parametrize("broken", ["cache", "cache/digests-1.sqlite"])
def test_a_cache_that_cannot_be_used_costs_only_time(broken, tmp_path, monkeypatch):
    (tmp_path / broken).parent.mkdir(exist_ok=True)
    (tmp_path / broken).write_text("not a database " * 100)
    expected = of_path(Path(__file__))
    monkeypatch.setenv("GEOSCAFFOLD_CACHE", str(tmp_path / "cache"))
    with pytest.warns(UserWarning, match="set GEOSCAFFOLD_CACHE"):
        assert of_path(Path(__file__)) == expected


@pytest.mark.parametrize(
    ("name", "text", "side"),
    [
        ("a.gltf", b'{"images": [{"uri": "data:,"}, {"uri": "maps\\/old%20oak.png"}]}', "maps/old oak.png"),
        ("a.glb", b'glTF\2\0\0\0\0\0\0\0\x20\0\0\0JSON{"images":[{"uri":"oak.png"}]}  ', "oak.png"),
        ("a.obj", b"v 0 0 0\r\nmtllib a.mtl\r\n", "maps/oak.png"),
        ("a.ply", b"ply\ncomment TextureFile old oak.png\nend_header\n", "old oak.png"),
        ("a.glb", b"", "a.navmesh"),
    ],
)
def test_a_scene_includes_the_files_that_it_names(name, text, side, tmp_path):
    (tmp_path / "maps").mkdir()
    (tmp_path / "a.mtl").write_text("newmtl oak\nmap_Kd -s 2 2 2 maps/oak.png\n")
    (tmp_path / name).write_bytes(text)
    (tmp_path / side).write_text("light")
    before = scene_contents(tmp_path, [name], navmeshes=True)
    flip(tmp_path / side)
    assert scene_contents(tmp_path, [name], navmeshes=True) != before


def test_a_store_is_known_by_what_training_reads_however_it_was_made(cli, world, store, tmp_path, monkeypatch):
    place = "--episodes", world / "train/train.json.gz", "--scenes", world / "scenes", "--workers", 1
    monkeypatch.setattr(packs, "SHARD_SECONDS", 0)
    cli("collect", *place, "--out", tmp_path, "--rig", "small", "--no-targets")
    assert content_of(tmp_path, ()).digest == content_of(store, ()).digest
    assert content_of(tmp_path).digest != content_of(store).digest
    cli("annotate", tmp_path, *place)
    assert content_of(tmp_path, ["depth"]).digest == content_of(store, ["depth"]).digest


def test_a_run_reads_its_sources_and_models_but_not_its_validation_data(store, tokenizer, tmp_path):
    (tmp_path / "0.npy").write_text("a folder of depth maps")
    settings = {"data.sources": [{"path": str(store), "weight": 2}, str(tmp_path)], "data.val_sources": ["gone"]}
    settings |= {"model.scaffold.tokenizer": str(tokenizer), "model.backbone.weights": "small"}
    found = list(fit_origin(settings, EVERY_TARGET).inputs.values())
    assert found == [content_of(store), of_path(tmp_path), of_path(tokenizer / "checkpoints/last.ckpt")]


def test_a_longer_run_may_resume_but_is_another_result():
    names = "model.optimizer.rate", "trainer.max_steps", "data.workers", "model.feature_cache.gigabytes"
    assert [(binds_run(name), decides_result(name)) for name in names] == [(1, 1), (0, 1), (0, 0), (0, 0)]


@dataclass
class Optimizer:
    rate: float = 1.0
    betas: tuple = (0.9, 0.99)


@pytest.mark.parametrize(
    ("now", "expected"),
    [
        ({}, []),
        ({"mirror": False, "optimizer": Optimizer()}, []),
        ({"sources": [{"path": Path("a"), "weight": 1}]}, []),
        ({"sources": [{"path": "a", "weight": 2}]}, ["sources"]),
        ({"mirror": True, "optimizer": Optimizer(2, (0, 0))}, ["mirror", "optimizer.betas", "optimizer.rate"]),
    ],
)
def test_newer_settings_count_unless_they_are_at_their_defaults(now, expected):
    earlier = {"optimizer": {"rate": 1.0}, "sources": [{"path": "a"}]}
    defaults = {"mirror": False, "optimizer": Optimizer(), "sources": {"weight": 1}}
    assert Provenance(earlier | now, defaults=defaults).differences({"settings": earlier}) == expected


def test_an_input_goes_by_its_digest_or_else_by_its_date():
    now = Provenance(inputs={"same": Content("a", 99), "other": Content("b", 0), "newer": Content("c", 99)})
    record = {"inputs": {"same": "a", "other": "x", "gone": "y"}}
    assert [now.differences(record, made) for made in (None, 50, 100)] == [["other"], ["other", "newer"], ["other"]]
