"""`serve --record`, and what reads its folder."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from building import INSTRUCTION
from PIL import Image
from robots import FRAMES, agree, encoded, go2, post, start

from geoscaffold import recording
from geoscaffold.client import Client
from geoscaffold.data.sources import open_trajectories
from geoscaffold.errors import InputError
from geoscaffold.rig import RIGS


def test_recordings_are_replayed_and_trained_on(running, stopping, cli, fit_arguments, capsys, tmp_path):
    record, walked = tmp_path / "my walks", []
    for count in (len(FRAMES), 1):  # a second server adds to the folder
        with running(stopping, "--record", record) as http, Client(http.url, timeout=60) as client:
            client.reset(INSTRUCTION)
            walked.append([client.act(frame, lossless=True) for frame in FRAMES[:count]])
    actions = [step.action for step in walked[0]]
    steps = actions.index(0) + 1
    assert not any(actions[steps:])
    for name, expected in [("000001", walked[0][:steps]), ("000002", walked[1])]:
        capsys.readouterr()
        cli("navigate", stopping, record / "episodes" / name, "--json")
        replayed = json.loads(capsys.readouterr().out)
        assert replayed["actions"] == replayed["recorded"] == [step.action for step in expected]
        np.testing.assert_allclose(replayed["probabilities"], [step.probabilities for step in expected], atol=1e-5)

    source = open_trajectories(record)
    assert len(source) == 1  # the unfinished one has no STOP to learn from
    assert (source[0].instructions, source[0].labels.tolist()) == ((INSTRUCTION,), actions[:steps])
    assert np.array_equal(source.rgb(0, range(steps)), FRAMES[:steps])
    cli(*fit_arguments(tmp_path / "run", "--data.sources", f"[{record}]", "--trainer.max_steps", 1, stage="baseline"))
    assert json.loads((tmp_path / "run/export/geoscaffold.json").read_text())["training"]["data"][0]["steps"] == steps
    with pytest.raises(InputError, match="another rig"), recording.recording(record, RIGS["paper"], "other"):
        pass


def test_training_takes_the_rig_from_the_recording(tmp_path):
    rig = replace(RIGS["small"], hfov=90, turn_angle=30)
    with recording.recording(tmp_path, rig, "export") as recorder:
        recorder.begin("go").add(FRAMES[0], 0, (1, 0, 0, 0))
    assert open_trajectories(tmp_path).rig == rig


def test_a_full_disk_stops_the_recording_and_not_the_robot(served, endless, alone, tmp_path, monkeypatch, caplog):
    def full(*_, **__):
        raise OSError(28, "No space left on device")

    http = served(endless, "--record", tmp_path)
    episode = start(http)
    steps = [post(http, episode, 0, encoded(FRAMES[0])).json()]
    monkeypatch.setattr(recording, "write_json", full)
    steps += [post(http, episode, step, encoded(FRAMES[step])).json() for step in (1, 2)]
    agree(steps, alone(endless, FRAMES[:3]))
    assert "No space left" in caplog.text
    assert recording.read_recorded(tmp_path / "episodes/000001").actions == [steps[0]["action"]]


def pixels(paths):
    return [np.array(Image.open(path)) for path in paths]


def test_a_frame_that_gives_several_actions_is_recorded_once(served, striding, cli, capsys, tmp_path):
    http = served(striding, "--instruction", INSTRUCTION, "--record", tmp_path)
    replies, carried = zip(*(go2(http, FRAMES[step], reset=step == 0) for step in range(3)), strict=True)
    folder = tmp_path / "episodes/000001"
    assert sorted(path.name for path in folder.glob("rgb/*")) == ["000000.png", "000004.png", "000008.png"]
    recorded = recording.read_recorded(folder)
    assert recorded.actions == [action for reply in replies for action in reply.json()["action"]]
    assert np.array_equal(pixels(recorded.seen), np.repeat(carried, 4, axis=0))
    capsys.readouterr()
    cli("navigate", striding, folder, "--json")
    assert json.loads(capsys.readouterr().out)["actions"] == recorded.actions
    with pytest.raises(InputError, match="a frame for every action"):
        open_trajectories(tmp_path)


def test_only_walks_with_a_frame_for_every_action_are_trained_on(tmp_path):
    with recording.recording(tmp_path, RIGS["small"], "export") as recorder:
        for second in (None, FRAMES[1]):
            take = recorder.begin("go")
            for frame, action in (FRAMES[0], 1), (second, 2), (FRAMES[2], 0):
                take.add(frame, action, (0.25,) * 4)
    assert [trajectory.id for trajectory in open_trajectories(tmp_path)] == ["episodes/000002"]


@pytest.mark.parametrize("moved", ["record", "record/episodes"])
@pytest.mark.parametrize("writes", [None, 0, 1])
def test_a_folder_that_is_moved_during_a_walk_loses_nothing(tmp_path, monkeypatch, moved, writes):
    """It goes between two steps, or within one: before its first file is written, or after."""
    folder, away, write = tmp_path / "record", tmp_path / "away", recording.write_json

    def moving(*arguments, **options):
        monkeypatch.undo()
        steps = [lambda: write(*arguments, **options)]
        steps.insert(writes, lambda: (tmp_path / moved).rename(away))
        for step in steps:
            step()

    with recording.recording(folder, RIGS["small"], "export") as recorder:
        take = recorder.begin("go")
        for step, action in enumerate([1, 2, 3, 0]):
            if step == 2 and writes is None:
                (tmp_path / moved).rename(away)
            elif step == 2:
                monkeypatch.setattr(recording, "write_json", moving)
            take.add(FRAMES[step], action, (0.25,) * 4)
        recorder.begin("stay").add(FRAMES[5], 0, (1, 0, 0, 0))
        with pytest.raises(InputError, match="another run"), recording.recording(folder, RIGS["small"], "second"):
            pass
    source = open_trajectories(folder)
    assert ([walk.instructions for walk in source], source.rig) == ([("stay",)], RIGS["small"])
    with pytest.raises(InputError, match="begins at step 2"):
        recording.read_recorded(folder / "episodes/000001")
    first = next(away.rglob("000001"))
    assert recording.read_recorded(first).actions == [1, 2]
    whole = recording.read_recorded(shutil.copytree(folder / "episodes/000001", first, dirs_exist_ok=True))
    assert whole.actions == [1, 2, 3, 0]
    assert np.array_equal(pixels(whole.seen), FRAMES[:4])


def test_a_server_whose_folder_is_swapped_adds_to_the_new_one_and_spoils_nothing(served, endless, tmp_path, caplog):
    folder, other = tmp_path / "record", tmp_path / "other"
    with recording.recording(other, RIGS["small"], "export") as recorder:
        for _ in range(2):
            recorder.begin("stay").add(FRAMES[5], 0, (1, 0, 0, 0))
    http = served(endless, "--record", folder)
    episode = start(http)
    assert post(http, episode, 0, encoded(FRAMES[0])).is_success
    folder.rename(tmp_path / "away")
    other.rename(folder)
    assert post(http, episode, 1, encoded(FRAMES[1])).is_success
    assert post(http, start(http), 0, encoded(FRAMES[0])).is_success
    found = map(recording.read_recorded, sorted(folder.glob("episodes/*")))
    assert [(walk.instruction, len(walk.actions)) for walk in found] == [("stay", 1), ("stay", 1), (INSTRUCTION, 1)]
    assert "another episode has been put in its place" in caplog.text


def test_a_recording_of_the_first_release_is_replayed_and_added_to(served, cli, capsys, tmp_path):
    stored = Path(__file__).parents[1] / "formats/v1"
    folder, export = shutil.copytree(stored / "recording", tmp_path / "recording"), stored / "policy/export"
    http = served(export, "--record", folder)
    assert post(http, start(http), 0, encoded(FRAMES[0])).is_success
    assert open_trajectories(folder)[0].labels.tolist() == [1, 2, 0]
    assert sorted(path.name for path in folder.glob("episodes/*")) == ["000001", "000002"]
    capsys.readouterr()
    cli("navigate", export, folder / "episodes/000001", "--json")
    replayed = json.loads(capsys.readouterr().out)
    assert (replayed["recorded"], len(replayed["actions"])) == ([1, 2, 0], 3)
