import gzip
import hashlib
import json
import subprocess
import time

import numpy as np
import pytest

from geoscaffold.data.episodes import read_episodes
from geoscaffold.errors import InputError
from geoscaffold.evaluation.results import load
from geoscaffold.evaluation.trials import wrong_instructions
from geoscaffold.files import locked
from geoscaffold.frames import read_frames
from geoscaffold.simulators.base import SimulatorCrash
from geoscaffold.simulators.embedded import EmbeddedSimulator


def test_the_oracle_is_printed_beside_blind_agents_that_stop(evaluate, unseen, capsys):
    result = evaluate("oracle")
    summary = result.summary
    assert [row["episode_id"] for row in result.rows] == [episode.id for episode in read_episodes(unseen)]
    assert (summary["episodes"], summary["sr"], summary["os"]) == (8, 1, 1)
    assert summary["ne"] < 0.3 and summary["ndtw"] > 0.9
    assert summary["provenance"]["episodes_sha256"] == hashlib.sha256(unseen.read_bytes()).hexdigest()
    assert {"geoscaffold", "trimesh"} <= summary["provenance"]["versions"].keys()
    for blind in summary["baselines"].values():
        assert blind["sr"] < 0.6 and blind["path_length"] > 0.5
        assert not {"never stopped", "stuck"} & blind["outcomes"].keys()
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert [line[0] for line in lines[2:5]] == ["oracle", "random", "forward"]
    assert lines[2][1] == "100.0"


def test_blind_agents_stop_within_any_step_limit(evaluate):
    assert all(row["stopped"] and row["steps"] == 5 for row in evaluate("random", "--max-steps", 5).rows)


def test_ground_truth_actions_replay_to_their_own_paths(evaluate, unseen):
    summary = evaluate(unseen.with_name("val_unseen_gt.json.gz"), "--no-baselines").summary
    assert summary["sr"] == 1
    assert summary["ndtw"] == pytest.approx(1, abs=2e-3)


def test_workers_shards_and_limits_change_no_episodes_result(evaluate):
    plain = evaluate("random")
    assert evaluate("random", "--workers", 2, out="workers").rows == plain.rows
    assert evaluate("random", "--shard", "2/3", out="shards") is None
    assert evaluate("random", "--shard", "0/3", out="shards") is None
    sharded = evaluate("random", "--shard", "1/3", out="shards")
    assert (sharded.rows, sharded.summary) == (plain.rows, plain.summary)
    limited = evaluate("random", "--limit", 4, out="limited")
    assert limited.rows == plain.rows[::2]
    assert (limited.summary["provenance"]["limit"], limited.summary["provenance"]["episodes_available"]) == (4, 8)
    assert evaluate("random", "--seed", 1, out="reseeded").rows != plain.rows


def test_a_killed_run_resumes_to_the_same_results(evaluate, edited, program, world, tmp_path):
    def multiply(records):
        records[:] = [{**records[number % 8], "episode_id": number} for number in range(160)]

    episodes, out = edited(multiply), tmp_path / "killed"
    command = ["evaluate", "random", "--episodes", episodes, "--scenes", world / "scenes", "--out", out]
    with subprocess.Popen([program, *command, "--no-baselines"], stderr=subprocess.DEVNULL) as process:
        while len(load(out)) < 2 and process.poll() is None:
            time.sleep(0.01)
        process.kill()
    saved = len(load(out))
    assert 0 < saved < 160
    resumed = evaluate("random", "--no-baselines", episodes=episodes, out="killed")
    assert resumed.rows == evaluate("random", "--no-baselines", episodes=episodes).rows
    assert sum(gzip.decompress(part.read_bytes()).count(b"\n") for part in (out / "parts").iterdir()) == 160


def test_results_of_another_agent_or_protocol_are_kept(evaluate, tmp_path):
    first = evaluate("forward", "--limit", 2)
    for arguments, changed in [(["random"], "agent"), (["forward", "--max-steps", 9], "max_steps")]:
        for sharding in ([], ["--shard", "0/2"]):
            with pytest.raises(InputError, match=f"different {changed}"):
                evaluate(*arguments, "--limit", 2, *sharding)
    with locked(first.folder, ".shard-0-of-2"):
        for flags in (["--overwrite"], ["--shard", "0/2"]):
            with pytest.raises(InputError, match="another run"):
                evaluate("forward", "--limit", 2, *flags)
        assert evaluate("forward", "--limit", 2, "--shard", "1/2").rows == first.rows
    assert evaluate("oracle", "--limit", 2, "--overwrite").summary["sr"] == 1


def test_errors_are_counted_shown_and_tried_again(evaluate, unseen, monkeypatch, capsys):
    doomed, reset = read_episodes(unseen)[3].id, EmbeddedSimulator.reset

    def crashing(self, episode):
        if episode.id == doomed:
            raise SimulatorCrash("it died")
        return reset(self, episode)

    with monkeypatch.context() as patch:
        patch.setattr(EmbeddedSimulator, "reset", crashing)
        summary = evaluate("oracle", "--no-baselines").summary
        assert (summary["episodes"], summary["errors"], summary["sr"], summary["counted"]["ne"]) == (8, 1, 7 / 8, 7)
        assert f"Episode {doomed}: it died" in capsys.readouterr().out
    assert evaluate("oracle", "--no-baselines").summary["sr"] == 1


def test_an_unreachable_goal_is_counted_and_spoils_no_total(evaluate, edited, capsys):
    episodes = edited(lambda records: records[0]["goals"][0]["position"].__setitem__(0, 500))
    result = evaluate("forward", episodes=episodes)
    assert (result.rows[0]["outcome"], result.rows[0]["ne"], result.rows[0]["spl"]) == ("unreachable", None, 0)
    assert result.summary["unreachable"] == 1
    assert result.summary["ne"] == pytest.approx(np.mean([row["ne"] for row in result.rows[1:]]))
    assert "1 episode had no route" in capsys.readouterr().out


def test_controls_change_only_what_the_policy_is_given(evaluate, scripted, unseen):
    flags = "--max-steps", 12, "--no-baselines"
    true = [episode.instruction for episode in read_episodes(unseen)]
    shuffled = evaluate(scripted.export, *flags, "--shuffle-instructions", "--streams", 1, out="shuffled")
    given = scripted.loaded[-1].instructions
    assert set(given) <= set(true)
    assert all(ours != theirs for ours, theirs in zip(given, true, strict=True))
    blank = evaluate(scripted.export, *flags, "--blank-frames", out="blank")
    assert np.unique(scripted.loaded[-1].frames).tolist() == [128]
    plain = evaluate(scripted.export, *flags)
    both = evaluate(scripted.export, *flags, "--controls")
    assert len(scripted.loaded[-1].instructions) == 16
    assert both.rows == plain.rows
    for name, alone in {"shuffled": shuffled, "blank": blank}.items():
        assert both.summary["controls"][name]["ndtw"] == alone.summary["ndtw"] != plain.summary["ndtw"]


def test_a_shuffled_instruction_never_describes_the_same_route(shared):
    path = shared / "r2r-ce" / "val_unseen" / "val_unseen.json.gz"
    records, episodes = json.loads(gzip.decompress(path.read_bytes()))["episodes"], read_episodes(path)
    wrong = wrong_instructions(episodes, episodes, seed=0)
    said = {(record["trajectory_id"], record["instruction"]["instruction_text"].strip()) for record in records}
    assert not any((record["trajectory_id"], wrong[str(record["episode_id"])]) in said for record in records)


def test_a_rig_other_than_the_policys_must_be_asked_for(evaluate, scripted):
    flags = "--limit", 1, "--no-baselines", "--rig", "small,turn_angle=30"
    with pytest.raises(InputError, match="turn_angle 30 against 15"):
        evaluate(scripted.export, *flags)
    provenance = evaluate(scripted.export, *flags, "--allow-rig-mismatch").summary["provenance"]
    assert (provenance["rig"]["turn_angle"], provenance["rig_differences"]) == (30, ["turn_angle 30 against 15"])


def test_videos_have_a_frame_per_action_and_stay_in_the_folder(evaluate, edited, tmp_path):
    episodes = edited(lambda records: records[0].update(episode_id="../../escaped"))
    flags = "--limit", 2, "--no-baselines", "--rig", "small,width=63"
    evaluate("oracle", *flags, episodes=episodes)
    result = evaluate("oracle", *flags, "--videos", episodes=episodes)
    videos = list(tmp_path.rglob("*.mp4"))
    assert {video.parent for video in videos} == {result.folder / "videos"}
    assert sorted(len(list(read_frames(video))) for video in videos) == sorted(row["steps"] for row in result.rows)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["orcale"], "Did you mean 'oracle'"),
        (["oracle", "--blocked-latents"], "--blocked-latents needs an export"),
        (["oracle", "--shard", "2/2"], "from 0 to n - 1"),
        (["oracle", "--shard", "0/2", "--overwrite"], "other shards"),
        (["oracle", "--limit", 0], "at least 1"),
        (["oracle", "--languages", "hi"], "no episodes in language"),
        (["oracle", "--habitat-gpu", 1], "needs --simulator habitat"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(evaluate, tmp_path, arguments, message):
    with pytest.raises(InputError, match=message):
        evaluate(*arguments)
    assert not (tmp_path / "out").exists()


def test_missing_scenes_and_another_splits_ground_truth_are_refused(evaluate, edited, world):
    with pytest.raises(InputError, match=r"gone\.glb: no such scene"):
        evaluate("oracle", episodes=edited(lambda records: records[5].update(scene_id="gone.glb")))
    with pytest.raises(InputError, match="not the ground truth of"):
        evaluate("oracle", "--gt", world / "train" / "train_gt.json.gz")
