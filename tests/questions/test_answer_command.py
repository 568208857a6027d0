import json
import shutil

import numpy as np
import pytest

from geoscaffold.answering import Answerer
from geoscaffold.errors import InputError
from geoscaffold.files import read_json, write_json
from geoscaffold.frames import read_frames


@pytest.fixture
def questions(world, rows_of, jsonl):
    """Three questions on each of four tours, interleaved."""
    rows = [row for split in ("train", "val_unseen") for row in rows_of(world / split / f"{split}_tours.jsonl")]
    tours = {row["scene_name"]: [other for other in rows if other["scene_name"] == row["scene_name"]] for row in rows}
    return jsonl("questions.jsonl", [asked[index] for index in range(3) for asked in tours.values()])


@pytest.fixture
def videos(world, tmp_path):
    shutil.copytree(world / "videos" / "tours", tmp_path / "my videos" / "tours")
    return tmp_path / "my videos"


@pytest.fixture
def answer(cli, talker, questions, videos, tmp_path):
    def run(*more, out="out", videos=videos):
        files = "--questions", questions, "--videos", videos, "--out", tmp_path / out
        cli("answer", talker, *files, "--max-tokens", 3, *more)
        return json.loads((tmp_path / out / "summary.json").read_text())

    return run


@pytest.fixture
def calls(monkeypatch):
    """The frames, prompts and replies of each call of the model."""
    made, original = [], Answerer.answer

    def spy(self, frames, prompts, max_tokens):
        made.append((np.array(frames), prompts, original(self, frames, prompts, max_tokens)))
        return made[-1][2]

    monkeypatch.setattr(Answerer, "answer", spy)
    return made


def test_each_video_is_shown_once_and_score_qa_agrees(answer, calls, cli, questions, videos, rows_of, tmp_path):
    summary = answer("--frames", 3)
    assert [len(prompts) for _, prompts, _ in calls] == [3] * 4
    rows = rows_of(tmp_path / "out" / "answers.jsonl")
    every = list(read_frames(videos / rows[0]["video"]))
    assert np.array_equal(calls[0][0], [every[0], every[(len(every) - 1) // 2], every[-1]])
    assert [row["answer"] for row in rows] == [replies[index] for index in range(3) for _, _, replies in calls]
    assert (summary["questions"], summary["videos"], summary["frames"], summary["unanswered"]) == (12, 4, 3, 0)

    cli("score-qa", "--questions", questions, "--answers", tmp_path / "out/answers.jsonl", "--out", tmp_path / "again")
    again = json.loads((tmp_path / "again" / "summary.json").read_text())
    assert again | {key: summary[key] for key in ("provenance", "trained_on")} == summary
    cli("check", tmp_path / "out")
    with pytest.raises(InputError, match="different blank_frames"):
        answer("--frames", 3, "--blank-frames")
    answer("--frames", 3, "--blank-frames", "--overwrite")
    assert [np.unique(frames).tolist() for frames, _, _ in calls[4:]] == [[128]] * 4


def test_bad_videos_are_named_and_tried_again(answer, calls, videos, world, capsys):
    missing, broken = (videos / "tours" / f"unseen_0_000{index}_val_unseen_0.mp4" for index in (0, 1))
    missing.unlink()
    broken.write_bytes(broken.read_bytes()[:1000])
    summary = answer()
    assert list(summary["failed_videos"]) == [f"tours/{path.name}" for path in (missing, broken)]
    assert (summary["scored"], summary["unanswered"], len(calls)) == (12, 6, 2)
    assert f"{missing}: no such video" in capsys.readouterr().out

    summary = answer(videos=world / "videos")
    assert (summary["failed_videos"], summary["unanswered"], len(calls)) == ({}, 0, 4)
    shutil.copy(videos / "tours" / "train_0_0000_train_0.mp4", broken)
    assert (answer()["unanswered"], len(calls)) == (0, 5)  # only the video that was replaced


def test_an_interrupted_run_resumes_to_the_same_answers(answer, calls, cli, monkeypatch, tmp_path):
    working = Answerer.answer

    def interrupted(*arguments):
        if len(calls) == 2:
            raise KeyboardInterrupt
        return working(*arguments)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(Answerer, "answer", interrupted)
        answer()
    with pytest.raises(InputError, match="unfinished"):
        cli("check", tmp_path / "out")
    answer()
    assert len(calls) == 4
    answer("--workers", 2, out="whole")
    assert (tmp_path / "out" / "answers.jsonl").read_text() == (tmp_path / "whole" / "answers.jsonl").read_text()


def test_one_question(cli, talker, world, calls, capsys):
    picture = next((world / "videos" / "views").rglob("*.png"))
    cli("answer", talker, "--video", picture, "--question", "Which room is this?")
    ((frames, prompts, replies),) = calls
    assert (len(frames), prompts, capsys.readouterr().out) == (1, ["Which room is this?"], f"{replies[0]}\n")


def test_refusals_leave_no_folder(answer, cli, talker, videos, tmp_path):
    with pytest.raises(InputError, match="holds none of the videos"):
        answer(videos=videos / "tours")
    with pytest.raises(InputError, match="Give either"):
        answer("--question", "Why?")
    with pytest.raises(InputError, match="256 for --frames"):
        answer("--frames", 257)
    with pytest.raises(InputError, match="--out needs --questions"):
        cli("answer", talker, "--video", videos, "--question", "Why?", "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.fixture
def ask(cli, world):
    picture = min((world / "videos" / "views").rglob("*.png"))
    return lambda export: cli("answer", export, "--video", picture, "--question", "What colour is the sofa?")


@pytest.mark.parametrize("start", ["small", "Qwen/Qwen3-VL-4B-Instruct"])
def test_an_export_that_only_knows_actions_is_refused(ask, trained, tmp_path, start):
    header = read_json(shutil.copytree(trained / "export", tmp_path / "export") / "geoscaffold.json")
    header["training"]["backbone"]["weights"] = start
    write_json(tmp_path / "export/geoscaffold.json", header)
    with pytest.raises(InputError, match=r"export: was trained to navigate and on no questions.*data\.questions"):
        ask(tmp_path / "export")


def test_answers_that_were_learned_before_navigation_are_given(ask, calls, cli, fit_arguments, talker, tmp_path):
    further = "--model.init_from", talker.parent, "--trainer.max_steps", 1, "--trainer.limit_val_batches", 0
    cli(*fit_arguments(tmp_path, *further, "--model.optimizer.rate", 1e-6, stage="baseline"))
    ask(tmp_path / "export")
    assert calls[0][2] == ["red"]


def test_a_backbone_that_was_trained_for_no_steps_is_asked_as_it_is(ask, calls, trained, tmp_path):
    header = read_json(shutil.copytree(trained / "export", tmp_path / "export") / "geoscaffold.json")
    header["training"]["steps"] = 0
    write_json(tmp_path / "export/geoscaffold.json", header)
    ask(tmp_path / "export")
    assert calls[0][2] != [""]
