import json
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from geoscaffold.data.questions import vsi
from geoscaffold.errors import InputError

MRA = "MRA:.5:.95:.05"


@pytest.fixture
def score(cli, jsonl, tmp_path):
    def run(questions, answers, *more):
        questions = jsonl("q.jsonl", questions) if isinstance(questions, list) else questions
        answers = jsonl("a.jsonl", [{"id": id, "answer": answer} for id, answer in answers.items()])
        cli("score-qa", "--questions", questions, "--answers", answers, "--out", tmp_path / "out", *more)
        return json.loads((tmp_path / "out" / "summary.json").read_text())

    return run


def test_the_official_parser_and_its_ties(score, vsi_row, rows_of, tmp_path):
    numbers = {"12": 0.6, "13": 0.5, "10.": 1, "10 m": 1, 10: 1, "10m": 0, " 10": 0, "nan": 0, "": 0}
    letters = {"b": 1, "B. right": 1, "B\n": 1, "A": 0, "(B)": 0, "right": 0}
    questions = [vsi_row(id, truth="10") for id in range(9)] + [
        vsi_row(id, "route_planning", "B") for id in range(9, 16)
    ]
    summary = score(questions, dict(enumerate([*numbers, *letters])))
    scores = [row["score"] for row in rows_of(tmp_path / "out" / "answers.jsonl")]
    assert scores == [*numbers.values(), *letters.values(), 0]
    assert (summary["unparsed"], summary["unanswered"], summary["frames"]) == (6, 1, None)


@given(st.integers(1, 500), st.integers(0, 1000))
def test_only_a_tie_can_differ_from_exact_arithmetic(truth, guess):
    error, tolerances = Fraction(abs(guess - truth), truth), [Fraction(step, 20) for step in range(1, 11)]
    least, most = sum(error < limit for limit in tolerances), sum(error <= limit for limit in tolerances)
    assert least / 10 <= vsi.relative_accuracy(guess, truth) <= most / 10


def test_tasks_count_equally_and_so_do_the_levels_of_direction(score, vsi_row, capsys):
    kinds = [vsi.DIRECTIONS[0], *[vsi.DIRECTIONS[1]] * 3, vsi.DIRECTIONS[2], "route_planning"]
    questions = [vsi_row(id, kind, truth) for id, (kind, truth) in enumerate(zip(kinds, "AABBAA", strict=True))]
    summary = score(questions, dict(enumerate("AAAABB")))
    assert summary["tasks"] == pytest.approx({"object_rel_direction": 4 / 9, "route_planning": 0})
    assert (summary["overall"], summary["per_question_mean"]) == pytest.approx((2 / 9, 2 / 6))
    assert summary["most_frequent"]["overall"] == pytest.approx((8 / 9 + 1) / 2)
    assert "22.2" in capsys.readouterr().out


def test_other_kinds_need_one_of_their_answers_whole(score):
    turns = [{"from": "human", "value": "Where?"}, {"from": "gpt", "value": "living room"}]
    question = {"video": "s", "conversations": turns, "metadata": {"answers": ["living room", "lounge"]}}
    answers = dict(enumerate(["Living  room.", "lounge", "living", "the lounge"]))
    assert score([question | {"id": id} for id in answers], answers)["overall"] == 0.5


def test_excluded_ids_and_earlier_results(score, vsi_row, tmp_path):
    questions = [vsi_row(1), vsi_row(2)]
    assert score(questions, {1: "4", 2: "40"})["overall"] == 0.5
    (tmp_path / "ids.txt").write_text("2\r\n")
    with pytest.raises(InputError, match="--overwrite"):
        score(questions, {1: "4", 2: "40"}, "--exclude", tmp_path / "ids.txt")
    summary = score(questions, {1: "4", 2: "40", 3: "4"}, "--exclude", tmp_path / "ids.txt", "--overwrite")
    assert (summary["overall"], summary["questions"], summary["provenance"]["answers_to_no_question"]) == (1, 1, 1)
    with pytest.raises(InputError, match="none of its ids"):
        score(questions, {8: "4"})
    with pytest.raises(InputError, match="answer 2: the id '1' is used twice"):
        score(questions, {1: "4", "1": "5"})


def test_the_real_questions_and_published_scores(shared, score, rows_of, tmp_path):
    runs = json.loads((shared / "vsi-bench" / "lmms_eval_excerpts.json").read_text())
    logged = 0
    for run in runs:
        published = run["results"]["vsibench"]["vsibench_score,none"]
        tasks = [value for key, value in published.items() if key.endswith((MRA, "accuracy"))]
        assert sum(tasks) / len(tasks) == pytest.approx(published["overall"])
        if docs := [log["vsibench_score"] for log in run["logs"] or []]:
            summary = score(docs, {doc["id"]: doc["prediction"] for doc in docs}, "--overwrite")
            scores = [row["score"] for row in rows_of(tmp_path / "out" / "answers.jsonl")]
            assert scores == [doc.get(MRA, doc.get("accuracy")) for doc in docs]
            assert 100 * summary["overall"] == pytest.approx(published["overall"])
            logged += len(docs)
    assert logged == 7

    real = shared / "vsi-bench" / "eval_vsibench.json"
    truths = {row["problem_id"]: row["solution"][8:-9] for row in json.loads(real.read_text())}
    summary = score(real, truths, "--overwrite")
    assert (summary["questions"], summary["videos"], len(summary["tasks"]), summary["overall"]) == (5130, 288, 8, 1)
