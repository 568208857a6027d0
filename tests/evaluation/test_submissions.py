import gzip
import json
import math
from itertools import pairwise

import pytest

from geoscaffold.data.episodes import read_episodes
from geoscaffold.errors import InputError


@pytest.fixture
def score(cli, tmp_path):
    def run(episodes, paths, *flags):
        cli("score", "--episodes", episodes, "--paths", paths, "--out", tmp_path / "scored", "--overwrite", *flags)
        rows = [json.loads(line) for line in (tmp_path / "scored" / "episodes.jsonl").read_text().splitlines()]
        return rows, json.loads((tmp_path / "scored" / "summary.json").read_text())

    return run


def as_rxr(records):
    for number, record in enumerate(records):
        record["instruction"] |= {"instruction_id": str(12 - number), "language": ["en-US", "hi-IN"][number % 2]}


def without_goals(records):
    for record in records:
        del record["goals"], record["reference_path"]


def test_real_ground_truth_paths_score_ndtw_1(shared, score, tmp_path):
    folder = shared / "r2r-ce" / "val_unseen"
    truth = json.loads(gzip.decompress((folder / "val_unseen_gt.json.gz").read_bytes()))
    paths = {
        name: [{"position": position, "heading": 0, "stop": True} for position in record["locations"]]
        for name, record in truth.items()
    }
    (tmp_path / "paths.json").write_text(json.dumps(paths))
    rows, summary = score(folder / "val_unseen.json.gz", tmp_path / "paths.json")
    assert (summary["episodes"], summary["errors"], summary["sr"]) == (1839, 0, None)
    assert min(row["ndtw"] for row in rows) == pytest.approx(1, abs=1e-9)


def test_a_split_without_goals_gives_an_r2r_file_that_scores_as_evaluate_does(evaluate, edited, score, unseen, world):
    truth = unseen.with_name("val_unseen_gt.json.gz")
    hidden = evaluate(truth, "--max-steps", 40, episodes=edited(without_goals), out="hidden")
    assert hidden.summary["sr"] is None
    submission = json.loads((hidden.folder / "submission.json").read_text())
    for episode, row in zip(read_episodes(unseen), hidden.rows, strict=True):
        states = submission[episode.id]
        assert len(states) == row["steps"] + 1
        assert states[0]["position"] == pytest.approx(episode.start)
        assert states[0]["heading"] == pytest.approx(episode.yaw)
        assert [state["stop"] for state in states] == [False] * row["steps"] + [row["actions"][-1] == 0]
        for action, (before, after) in zip(row["actions"], pairwise(states), strict=True):
            turned = math.degrees(math.remainder(after["heading"] - before["heading"], math.tau))
            assert turned == pytest.approx([0, 0, 15, -15][action])

    expected = evaluate(truth, "--max-steps", 40, "--no-baselines").rows
    rows, _ = score(unseen, hidden.folder / "submission.json", "--scenes", world / "scenes")
    for row, theirs in zip(rows, expected, strict=True):
        assert row == pytest.approx({name: theirs[name] for name in row})


def test_rxr_files_are_sorted_by_instruction_and_scored_by_language(evaluate, edited, score, world):
    episodes = edited(as_rxr)
    result = evaluate("oracle", "--no-baselines", episodes=episodes)
    lines = [json.loads(line) for line in (result.folder / "submission.jsonl").read_text().splitlines()]
    assert [line["instruction_id"] for line in lines] == list(range(5, 13))
    assert all(before != after for line in lines for before, after in pairwise(line["path"]))
    _, summary = score(episodes, result.folder / "submission.jsonl", "--scenes", world / "scenes", "--languages", "hi")
    assert (summary["episodes"], summary["provenance"]["languages"]) == (4, ["hi"])
    assert summary["spl"] == pytest.approx(result.summary["by_language"]["hi-IN"]["spl"])


def test_missing_and_misplaced_paths_count_as_failures(evaluate, score, unseen, world):
    path = evaluate("oracle", "--no-baselines").folder / "submission.json"
    paths = json.loads(path.read_text())
    first, second, *_ = paths
    del paths[first]
    paths[second] = paths[second][-1:]
    path.write_text("\ufeff" + json.dumps(paths, indent=1), newline="\r\n")
    rows, summary = score(unseen, path, "--scenes", world / "scenes")
    assert (summary["episodes"], summary["errors"], summary["sr"]) == (8, 2, 0.75)
    assert "no path" in rows[0]["error"] and "from its start" in rows[1]["error"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[1, 2]", "not a submission"),
        ('{"1": ', "not valid JSON"),
        ('{"1": []}', "from 1 to"),
        ('{"1": [[0, 0, 0]]}', "list of objects"),
        ('{"1": [{"position": [0, 0, 0]}]}', "has no 'stop'"),
        ('{"1": [{"position": [0, NaN, 0], "stop": true}]}', "not finite"),
        ('{"nobody": [{"position": [0, 0, 0], "stop": true}]}', "episode nobody is not in the episode file"),
        ('{"instruction_id": 7, "path": [[0, 0, 0]]}\n' * 2, "two paths"),
    ],
)
def test_malformed_submissions_are_refused(score, edited, tmp_path, text, message):
    (tmp_path / "paths.json").write_text(text)
    with pytest.raises(InputError, match=message):
        score(edited(as_rxr), tmp_path / "paths.json")
