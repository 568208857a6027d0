"""The intervals of a study, against textbook cases and by simulation."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from geoscaffold.studies.scores import QUESTIONS
from geoscaffold.studies.uncertainty import Sample, difference, mean

HOUSES = [10] * 50
UNEVEN = [300, 300, 270, 250, 200, 180, 150, 100, 50, 21, 18]  # 1,839 episodes in 11 scenes, as many as R2R-CE's


def coverage(sizes, seed_spread, scene_spread, seeds=3, studies=400):
    """How often our interval, and one that takes episodes for independent, hold the true difference in SR.

    An episode succeeds when a sum of normal effects is positive: those of its scene and itself, which both variants
    share, and each variant's own for the seed, the scene and the attempt. So the true rates are known exactly.
    """
    random, scenes = np.random.default_rng(0), np.repeat(np.arange(len(sizes)), sizes)
    truth = stats.norm.cdf(0.2 / np.sqrt(0.5**2 + 0.7**2 + 1 + seed_spread**2 + scene_spread**2)) - 0.5
    ours = naive = 0
    for _ in range(studies):
        shared = random.normal(0, 0.5, len(sizes))[scenes] + random.normal(0, 0.7, len(scenes))
        first, second = (
            gain
            + shared
            + random.normal(0, seed_spread, (seeds, 1))
            + random.normal(0, scene_spread, len(sizes))[scenes]
            + random.normal(0, 1, (seeds, len(scenes)))
            > 0
            for gain in (0.2, 0)
        )
        found = difference(Sample.of(1.0 * first, scenes), Sample.of(1.0 * second, scenes), rate=True)
        ours += found.low <= truth <= found.high
        paired = first.mean(0) - second.mean(0)
        naive += abs(paired.mean() - truth) <= 1.96 * paired.std() / np.sqrt(len(paired))
    return ours / studies, naive / studies


@pytest.mark.parametrize("sizes", [HOUSES, UNEVEN], ids=["houses", "uneven"])
@pytest.mark.parametrize("spreads", [(0.1, 0.1), (0.3, 0), (0, 0.3)])
def test_intervals_cover_where_naive_ones_do_not(sizes, spreads):
    ours, naive = coverage(sizes, *spreads)
    assert 0.92 <= ours <= 0.99 and naive < 0.88


def test_with_one_seed_and_even_scenes_it_is_the_paired_t_test_of_scene_means():
    first, second = np.random.default_rng(0).normal(5, 1, (2, 1, 60))
    scenes = np.repeat(np.arange(12), 5)
    found = difference(Sample.of(first, scenes), Sample.of(second, scenes), rate=False)
    expected = stats.ttest_rel(first.reshape(12, 5).mean(1), second.reshape(12, 5).mean(1)).confidence_interval()
    assert (found.low, found.high) == pytest.approx(tuple(expected))


@pytest.mark.parametrize("same_weights", [False, True])
def test_where_only_seeds_vary_it_is_welchs_test_or_for_shared_weights_the_paired_one(same_weights):
    first, second = np.array([5.0, 6.5, 5.4]), np.array([4.0, 5.1, 4.7])
    samples = (Sample.of(np.repeat(values[:, None], 8, 1), np.arange(8)) for values in (first, second))
    found = difference(*samples, rate=False, same_weights=same_weights)
    test = stats.ttest_rel(first, second) if same_weights else stats.ttest_ind(first, second, equal_var=False)
    assert (found.low, found.high) == pytest.approx(tuple(test.confidence_interval()))


def test_agreement_is_not_certainty_and_one_scene_gives_no_interval():
    failures = Sample.of(np.zeros((3, 100)), np.arange(100) % 10)
    assert difference(failures, failures, rate=True).high == mean(failures, rate=True).high == 0.03
    assert mean(Sample.of(np.ones((3, 4)), np.zeros(4, int)), rate=True).low is None


@given(st.integers(0, 10**6), st.integers(1, 4), st.integers(1, 4), st.integers(2, 6))
def test_a_difference_is_that_of_the_known_means_and_turns_round(seed, seeds, other_seeds, count):
    random, scenes = np.random.default_rng(seed), np.arange(12) % count
    first, second = random.random((seeds, 12)), random.random((other_seeds, 12))
    first[:, 1:][random.random((seeds, 11)) < 0.3] = np.nan
    one, other = Sample.of(first, scenes), Sample.of(second, scenes)
    forth, back = difference(one, other, rate=False), difference(other, one, rate=False)
    assert forth.mean == pytest.approx(np.nanmean(first, 1).mean() - second.mean())
    assert forth.low < forth.mean < forth.high and (back.low, back.high) == pytest.approx((-forth.high, -forth.low))


def test_questions_count_as_in_vsi_benchs_mean_of_tasks():
    scores = {
        "object_counting": [0.2, 0.4, 0.9, None],
        "room_size_estimation": [0.1],
        "object_rel_direction_easy": [1, 1, 1, 0],
        "object_rel_direction_hard": [0, 1 / 2],
        "route_planning": [1],
    }
    rows = [{"kind": kind, "score": score, "scene": str(n)} for kind in scores for n, score in enumerate(scores[kind])]
    expected = {"overall": (0.5 + 0.1 + 0.5 + 1) / 4, "mra": 0.3, "acc": 0.75, "object_rel_direction": 0.5}
    assert {name: QUESTIONS.sample(name, [rows]).values[0] for name in expected} == pytest.approx(expected)
    assert QUESTIONS.sample("obj_appearance_order", [rows]) is None
