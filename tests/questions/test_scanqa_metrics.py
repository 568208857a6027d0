import json
import shutil

import pytest
from PIL import Image

JAVA = shutil.which("java")
needs_java = pytest.mark.skipif(not JAVA, reason="needs Java on the PATH")

CASES = [
    (["dark brown", "brown"], "brown"),
    (["on top of kitchen cabinet", "on cabinet"], "On top of the kitchen cabinet."),
    (["couch"], "sofa"),
    (["2 chairs, 1 table", "2 chairs, 1 table", "chairs"], "2 chairs and 1 table"),
    (["to left of child's bed"], "to left of child's\r\n\u2028bed"),
    (["white"], None),
    (["l-shaped"], "L-shaped"),
    (["under window"], "under window"),
]
# From scripts/score.py of ATR-DBI/ScanQA at 0a9f162, given a plain line break and an empty text for no answer.
OFFICIAL = {
    "exact_match": 0.25,
    "bleu_1": 0.8636363635971074,
    "bleu_2": 0.7958224257096073,
    "bleu_3": 0.660292790065592,
    "bleu_4": 0.5732053473952385,
    "rouge_l": 0.7289132026585558,
    "meteor": 0.5385492479002857,
    "cider": 3.155315330137843,
}


def as_published(id, truths):
    return {"question_id": id, "scene_id": "scene0011_00", "question": "What?", "answers": truths}


def as_conversation(id, truths):
    turns = [{"from": "human", "value": "<image> What?"}, {"from": "gpt", "value": truths[0]}]
    notes = {"dataset": "scanQA", "question_type": "unknow", "answers": truths}
    return {"id": id, "video": "scannet/scene0011_00", "conversations": turns, "metadata": notes}


@pytest.fixture
def score(cli, jsonl, vsi_row, tmp_path):
    """Beside the cases stand a question of another kind and one without a true answer, which count in no metric."""

    def run(form=as_published, cases=CASES):
        asked = [form(id, truths) for id, (truths, _) in enumerate(cases)] + [vsi_row("x"), as_published("y", [])]
        given = [{"id": id, "answer": answer} for id, (_, answer) in enumerate(cases) if answer]
        files = "--questions", jsonl("q.jsonl", asked), "--answers", jsonl("a.jsonl", given)
        cli("score-qa", *files, "--out", tmp_path / "out")
        return json.loads((tmp_path / "out/summary.json").read_text())["scanqa"]

    return run


@pytest.fixture
def java(tmp_path, monkeypatch):
    """Leave on the PATH no Java, or this script in its place."""

    def install(script=None):
        monkeypatch.setenv("PATH", str(tmp_path))
        if script:
            (tmp_path / "java").write_text(f"#!/bin/sh\n{script}\n")
            (tmp_path / "java").chmod(0o755)

    return install


@needs_java
def test_the_metrics_are_the_official_scorers(score, capsys):
    assert score() == pytest.approx({"questions": 8, **OFFICIAL, "not_computed": None}, abs=1e-12)
    assert "BLEU-4 57.3, ROUGE-L 72.9, METEOR 53.9, CIDEr 315.5" in capsys.readouterr().out


@needs_java
def test_conversations_score_alike_and_a_failure_of_meteor_costs_only_meteor(score, java, capsys):
    java(f'[ "$1" = -jar ] && exit 1\nexec "{JAVA}" "$@"')
    measured = score(as_conversation)
    assert {name: measured[name] for name in OFFICIAL} == pytest.approx(OFFICIAL | {"meteor": None}, abs=1e-12)
    assert "Not computed: METEOR. Its Java program ended early" in capsys.readouterr().out


@needs_java
def test_true_answers_without_words(score):
    assert "nothing but punctuation" in score(cases=[(["?"], "?")])["not_computed"]


@pytest.mark.parametrize(
    ("script", "cause"), [(None, "need Java"), ("echo no heap >&2; exit 3", "status 3 (no heap)"), (":", "0 lines")]
)
def test_without_a_working_java_only_exact_match_is_given(score, java, script, cause, capsys):
    java(script)
    measured = score()
    assert {name: measured[name] for name in OFFICIAL} == dict.fromkeys(OFFICIAL) | {"exact_match": 0.25}
    assert cause in measured["not_computed"] and cause in capsys.readouterr().out


def test_answer_gives_them_too(cli, talker, jsonl, java, tmp_path, capsys):
    java()
    (tmp_path / "posed_images/scene0011_00").mkdir(parents=True)
    Image.new("RGB", (16, 12)).save(tmp_path / "posed_images/scene0011_00/00000.jpg")
    files = "--questions", jsonl("q.jsonl", [as_published(1, ["dark brown"])]), "--videos", tmp_path
    cli("answer", talker, *files, "--out", tmp_path / "out", "--max-tokens", 1)
    assert "on 1 question:\n  EM@1 0.0\n  Not computed: BLEU-1" in capsys.readouterr().out
