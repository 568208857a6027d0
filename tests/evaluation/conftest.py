import gzip
import json
import zlib
from types import SimpleNamespace

import numpy as np
import pytest

from geoscaffold.data.trained_on import UNKNOWN
from geoscaffold.evaluation.policies import STREAMS, NamedPolicy
from geoscaffold.rig import RIGS, Action


class ScriptedNavigator:
    """Its actions depend on the instruction and on every frame so far, so any mix-up of streams changes its path."""

    rig = RIGS["small"]
    decode_geometry = False
    senses = False

    def __init__(self, streams):
        self.streams, self.state, self.instructions, self.frames, self.batches = streams, {}, [], [], []

    def reset(self, instruction, stream=0):
        self.instructions.append(instruction)
        self.state[stream] = zlib.crc32(instruction.encode())

    def override(self, action, stream=0):
        raise AssertionError("evaluation took another action than the navigator's")

    def decide(self, frames, sensors):
        self.batches.append(len(frames))
        decisions = {}
        for stream, rgb in frames.items():
            self.frames.append(rgb)
            self.state[stream] = zlib.crc32(rgb.tobytes(), self.state[stream])
            action = Action([0, 2, 2, 3, 3, *[1] * 10][self.state[stream] % 15])
            maps = {"depth": np.full((10, 10), 2.0), "connectivity": np.eye(10), "traversability": np.tri(10)}
            decisions[stream] = SimpleNamespace(action=action, geometry=maps if self.decode_geometry else {})
        return decisions


@pytest.fixture
def scripted(monkeypatch, tmp_path):
    """`.export` and `.checkpoint` load as scripted navigators, which `.loaded` lists."""
    policy = SimpleNamespace(export=tmp_path / "export", checkpoint=tmp_path / "last.ckpt", loaded=[])
    policy.export.mkdir()
    policy.checkpoint.touch()
    policy.Navigator = ScriptedNavigator

    def navigator(self, worker=None):
        policy.loaded.append(ScriptedNavigator(min(self.streams or STREAMS, self.episodes)))
        return policy.loaded[-1]

    monkeypatch.setattr(NamedPolicy, "navigator", navigator)
    monkeypatch.setattr(NamedPolicy, "is_checkpoint", property(lambda self: self.path == policy.checkpoint))
    monkeypatch.setattr(NamedPolicy, "rig", lambda self: ScriptedNavigator.rig)
    monkeypatch.setattr(NamedPolicy, "trained_on", lambda self: UNKNOWN)
    monkeypatch.setattr(NamedPolicy, "fingerprint", lambda self: self.path.name)
    return policy


@pytest.fixture
def unseen(world):
    return world / "val_unseen" / "val_unseen.json.gz"


@pytest.fixture
def evaluate(cli, world, unseen, tmp_path):
    """Run the command into a named folder, without a report unless asked, and read what it wrote."""

    def run(agent, *flags, out="out", episodes=unseen):
        report = () if "--report" in flags else ("--no-report",)
        folder = tmp_path / out
        cli("evaluate", agent, "--episodes", episodes, "--scenes", world / "scenes", "--out", folder, *report, *flags)
        if not (folder / "summary.json").exists():
            return None
        rows = [json.loads(line) for line in (folder / "episodes.jsonl").read_text().splitlines()]
        return SimpleNamespace(folder=folder, rows=rows, summary=json.loads((folder / "summary.json").read_text()))

    return run


@pytest.fixture
def edited(unseen, tmp_path):
    """A copy of the unseen episodes, after `change(records)`, with no ground truth beside it."""

    def write(change):
        records = json.loads(gzip.decompress(unseen.read_bytes()))["episodes"]
        change(records)
        path = tmp_path / "edited episodes.json"
        path.write_text(json.dumps({"episodes": records}))
        return path

    return write
