import json
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from geoscaffold.data.episodes import Episode, read_episodes, read_ground_truth
from geoscaffold.evaluation.intervals import interval
from geoscaffold.evaluation.measures import dtw, measure
from geoscaffold.evaluation.summary import means

EPISODE = Episode("1", "scene", "go", (0, 0, 0), 0, goal=(0, 0, -10))
THEIR_NAMES = {
    "success": "success",
    "spl": "spl",
    "ne": "distance_to_goal",
    "os": "oracle_success",
    "ndtw": "ndtw",
    "path_length": "path_length",
}


def test_measures_match_those_recorded_in_habitat(shared):
    folder = shared / "habitat"
    episodes = {episode.id: episode for episode in read_episodes(folder / "episodes.json.gz")}
    truth = read_ground_truth(folder / "episodes_gt.json.gz")
    records = json.loads((folder / "trajectories.json").read_text())["episodes"]
    assert len(records) == 24
    for record in records:
        name, states = str(record["episode_id"]), [record["start"], *record["steps"]]
        positions, distances = [tuple(s["position"]) for s in states], [s["distance_to_goal"] for s in states]
        ours = measure(episodes[name], positions, distances, record["stop_called"], truth[name].locations)
        theirs = record["measures"]
        for key, their_key in THEIR_NAMES.items():
            assert ours[key] == pytest.approx(theirs[their_key], abs=1e-4), (name, key)
        assert ours["sdtw"] == pytest.approx(theirs["success"] * theirs["ndtw"], abs=1e-4)
        expected = {"follower": {"success"}, "overshoot": {"passed the goal"}, "never_stop": {"never stopped", "stuck"}}
        assert ours["outcome"] in expected.get(record["kind"], {"success", "stopped early"})


def test_both_aggregations_give_the_published_means(shared):
    from geoscaffold.evaluation.metrics import NavigationMetrics

    folder = shared / "results" / "cwp-vlnbert"
    published = json.loads((folder / "stats_ckpt_0_val_unseen.json").read_text())
    records = json.loads((folder / "stats_ep_ckpt_0_val_unseen_r0_w1.json").read_text()).values()
    rows = [{key: record[theirs] for key, theirs in THEIR_NAMES.items()} for record in records]
    metrics = NavigationMetrics()
    metrics.update(rows[0])
    metrics.update([])
    metrics.update(rows[1:])
    assert "sdtw" not in metrics.compute()
    for totals in (means(rows), metrics.compute()):
        for key, theirs in THEIR_NAMES.items():
            assert float(totals["sr" if key == "success" else key]) == pytest.approx(published[theirs], abs=1e-9)


paths = st.lists(st.tuples(*[st.floats(-30, 30)] * 3), min_size=1, max_size=9)


@given(paths, paths)
def test_dtw_equals_the_textbook_recurrence(first, second):
    best = {(-1, -1): 0.0}
    for i, a in enumerate(first):
        for j, b in enumerate(second):
            before = (best.get(cell, math.inf) for cell in ((i - 1, j), (i, j - 1), (i - 1, j - 1)))
            best[i, j] = math.dist(a, b) + min(before)
    assert dtw(np.array(first), np.array(second)) == pytest.approx(best[i, j], abs=1e-9)


@pytest.mark.parametrize(
    ("walked", "stopped", "outcome"),
    [
        ([0, 7.1], True, "success"),
        ([0, 7], True, "stopped early"),
        ([0, 10, 14], True, "passed the goal"),
        ([0, 10], False, "never stopped"),
        ([0, 2, 4, 2] * 20, False, "never stopped"),
        ([0, 1, *[2] * 40], False, "stuck"),
    ],
)
def test_outcomes(walked, stopped, outcome):
    values = measure(EPISODE, [(0, 0, -z) for z in walked], [abs(10 - z) for z in walked], stopped)
    assert (values["outcome"], values["success"]) == (outcome, outcome == "success")


def test_unreachable_and_failed_episodes_count_in_the_rates_but_not_in_ne():
    line = [(0, 0, 0), (0, 0, -9)]
    rows = [
        measure(EPISODE, line, [10, 1], True),
        measure(EPISODE, line, [math.inf, math.inf], True),
        measure(EPISODE, [], [], False, failed=True),
        measure(EPISODE, line[:1], [0, 0], True),
    ]
    totals = means(rows)
    assert [row["outcome"] for row in rows] == ["success", "unreachable", "error", "success"]
    assert (totals["sr"], totals["spl"], totals["ne"], totals["ndtw"]) == (0.5, 0.5, 0.5, None)


def test_an_interval_in_one_scene_is_wilsons():
    from scipy.stats import binomtest

    values = np.repeat([1.0, 0.0], [300, 700])
    wilson = binomtest(300, 1000).proportion_ci(method="wilson")
    assert interval(values, ["a"] * 1000, rate=True) == pytest.approx(tuple(wilson), abs=1e-4)


def test_a_perfect_score_still_has_an_interval():
    low, high = interval(np.ones(100), np.arange(100) // 10, rate=True)
    assert 0.9 < low < 0.97
    assert high == 1
    assert interval(np.ones(1), ["a"], rate=True) is None


@pytest.mark.parametrize("scenes", [3, 11])
def test_intervals_cover_the_truth_when_scenes_differ(scenes, monkeypatch):
    monkeypatch.setattr("geoscaffold.evaluation.intervals.RESAMPLES", 100)
    random, covered = np.random.default_rng(1), []
    for _ in range(200):
        scene = np.repeat(np.arange(scenes), random.integers(20, 300, scenes))
        successes = random.random(len(scene)) < random.beta(4, 6, scenes)[scene]
        low, high = interval(successes.astype(float), scene, rate=True)
        covered.append(low <= 0.4 <= high)
    assert 0.9 <= np.mean(covered) < 0.995
