import json

import pytest


@pytest.fixture
def jsonl(tmp_path):
    """Write rows as JSON Lines, and return the path."""

    def write(name, rows):
        (tmp_path / name).write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), "utf-8")
        return tmp_path / name

    return write


@pytest.fixture(scope="session")
def rows_of():
    return lambda path: [json.loads(line) for line in path.read_text("utf-8").splitlines()]


@pytest.fixture(scope="session")
def vsi_row():
    def row(id, kind="object_counting", truth="4", **more):
        options = ["A. left", "B. right"] if truth in ("A", "B") else None
        fields = {"dataset": "scannet", "scene_name": "scene0", "question": "How many?", "options": options}
        return {"id": id, "question_type": kind, "ground_truth": truth, **fields, **more}

    return row
