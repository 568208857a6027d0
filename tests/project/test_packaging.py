"""Installing from a source tree that has lost its symbolic links."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TOP_LEVEL = ("backbones", "callbacks", "configs")
FIND = """
import site, sys
site.addsitedir(sys.argv[1])
import geoscaffold.backbones, geoscaffold.callbacks, geoscaffold.configs
print(*(getattr(geoscaffold, name).__path__[0] for name in sys.argv[2:]), sep="\\n")
"""


@pytest.fixture
def tree(tmp_path):
    """As Python's zipfile, Windows and `core.symlinks=false` leave it: each link is a file that holds its target."""
    tree = tmp_path / "geoscaffold"
    for name in ("src", *TOP_LEVEL):
        skipped = shutil.ignore_patterns("__pycache__", "*.egg-info", *TOP_LEVEL)
        shutil.copytree(ROOT / name, tree / name, ignore=skipped)
    for name in TOP_LEVEL:
        (tree / "src/geoscaffold" / name).write_text(f"../../{name}")
    for path in filter(Path.is_file, ROOT.glob("[!.]*")):
        shutil.copy(path, tree)
    return tree


def build(kind, tree):
    script = f"from setuptools import build_meta; build_meta.build_{kind}('dist')"
    subprocess.run([sys.executable, "-I", "-c", script], cwd=tree, check=True)
    (built,) = (tree / "dist").iterdir()
    return built


def files(folder, within=""):
    return {Path(within, path.relative_to(folder)).as_posix() for path in folder.rglob("*") if path.is_file()}


def test_the_wheel_built_through_the_sdist_holds_every_file(tree, tmp_path):
    expected = files(tree / "src") - {f"geoscaffold/{name}" for name in TOP_LEVEL}
    expected = expected.union(*(files(tree / name, f"geoscaffold/{name}") for name in TOP_LEVEL))
    shutil.unpack_archive(build("sdist", tree), tmp_path / "sdist")
    with zipfile.ZipFile(build("wheel", *(tmp_path / "sdist").iterdir())) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected


def test_shipped_configs_are_found_from_any_folder(tree, tmp_path):
    script = "from geoscaffold.cli.yamlfiles import existing; print(existing('configs/baseline.yaml'))"
    environment = os.environ | {"PYTHONPATH": str(tree / "src")}
    found = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment, text=True)
    assert Path(found.strip()) == tree / "configs/baseline.yaml"


def test_an_editable_install_imports_the_top_level_folders(tree, tmp_path):
    shutil.unpack_archive(build("editable", tree), tmp_path / "site", "zip")
    command = [sys.executable, "-E", "-S", "-c", FIND, tmp_path / "site", *TOP_LEVEL]
    found = subprocess.check_output(command, cwd=tmp_path, text=True)  # beside a folder of the package's name
    assert found.splitlines() == [os.fspath(tree / name) for name in TOP_LEVEL]
