"""`make bench`, and the help that must come without importing PyTorch."""

import json
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def python(*arguments):
    return subprocess.run([sys.executable, *map(str, arguments)], cwd=ROOT, capture_output=True, text=True, check=True)


def test_the_benchmark_times_ours_beside_stock_transformers(tmp_path):
    printed = python("-m", "benchmarks", "navigate/int8", "loader", "--narrow", "--json", tmp_path / "rows.json").stdout
    rows = {(row["case"], row["measure"]): row for row in json.loads((tmp_path / "rows.json").read_text())["rows"]}
    frame = rows["navigate/int8", "frame, median"]
    assert frame["gain"] == frame["stock"] / frame["ours"] > 0
    assert printed.count("| pipeline/loader |") == 2


def test_help_imports_no_torch():
    for command in (["benchmarks"], ["geoscaffold", "fit"]):
        done = python("-X", "importtime", "-m", *command, "--help")
        assert done.stdout.startswith("usage:")
        assert "torch" not in done.stderr
