import gzip
import json
import tracemalloc

import av
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

from geoscaffold.data.questions.records import Question, read_questions, single_turns
from geoscaffold.data.questions.videos import find_video, read_video
from geoscaffold.errors import InputError
from geoscaffold.frames import sample_frames


def talk(*texts, **more):
    said = [{"from": ("human", "gpt")[index % 2], "value": text} for index, text in enumerate(texts)]
    return {"video": "a.mp4", "conversations": said, **more}


def film(path, count, size=(32, 32), **options):
    """Frame i has brightness i."""
    with av.open(path, "w", options=options) as video:
        stream = video.add_stream("libx264", 30, options={"crf": "1", "preset": "veryfast"})
        stream.codec_context.width, stream.codec_context.height = size
        for index in range(count):
            video.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((*size[::-1], 3), index, np.uint8), "rgb24")))
        video.mux(stream.encode())
    return path


def test_every_form_of_vsi_bench_reads_alike(jsonl, vsi_row, tmp_path):
    rows = [vsi_row(7, question="कितनी कुर्सियाँ?"), vsi_row(9, "object_rel_direction_easy", "B", pruned=False)]
    expected = read_questions(jsonl("test.jsonl", rows))
    assert [(q.id, q.video, q.truth) for q in expected] == [
        ("7", "scannet/scene0.mp4", "4"),
        ("9", "scannet/scene0.mp4", "B"),
    ]
    assert expected[1].prompt == (
        "These are frames of a video.\nHow many?\nOptions:\nA. left\nB. right\n"
        "Answer with the option's letter from the given choices directly."
    )
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "test.PARQUET")
    windows = "\ufeff" + "\r\n\r\n".join(json.dumps(row | {"id": float(row["id"])}) for row in rows)
    (tmp_path / "lines.json.gz").write_bytes(gzip.compress(windows.encode()))
    variant = [
        {
            **{"problem_id": str(row["id"]), "problem": row["question"], "options": row["options"]},
            **{"original_question_type": row["question_type"], "path": "./scannet/scene0.mp4"},
            "solution": f"<answer>{row['ground_truth']}</answer>",
        }
        for row in rows
    ]
    (tmp_path / "variant.json").write_text(json.dumps(variant, indent=4))
    for name in "test.PARQUET", "lines.json.gz", "variant.json":
        assert read_questions(tmp_path / name) == expected


def test_conversations_and_scanqa(jsonl):
    scanqa = {"question_id": "val-1", "scene_id": "scene0011_00", "question": "Where?", "answers": ["left", "on left"]}
    rows = [talk("<image>\nOne?", "1", "Two?", "2", id="v"), talk("Three?\n<video>", id="v"), talk("Four?", 4), scanqa]
    found = read_questions(jsonl("mixed.jsonl", rows))
    assert [q.turns for q in found[:3]] == [(("One?", "1"), ("Two?", "2")), (("Three?", None),), (("Four?", "4"),)]
    assert [q.id for q in single_turns(found)] == ["v", "v#2", "v~2", "3", "val-1"]
    assert (found[3].video, found[3].truth, found[3].alternatives) == ("scene0011_00", "left", ("on left",))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"id": 1}, "question 2: the id '1' is used twice"),
        ({"question_type": "object_countin"}, "Did you mean 'object_counting'"),
        ({"ground_truth": "0"}, "must be a positive number"),
        ({"question_type": "route_planning"}, "needs options"),
        ({"question_type": "route_planning", "options": ["A. x", "B. y"]}, "not the letter"),
        ({"question": None}, "has no `question`"),
        ({"question": "x" * 20_001}, "limit of 20,000"),
        ({"conversations": "hello", "video": "a.mp4"}, "must be a list"),
        (talk("Text alone?", video=None), "needs one `video` or `image`"),
        (talk() | {"conversations": [{"from": "gpt", "value": "4"}]}, "must alternate"),
    ],
)
def test_bad_questions_are_named(jsonl, vsi_row, change, message):
    with pytest.raises(InputError, match=message):
        read_questions(jsonl("bad.jsonl", [vsi_row(1), vsi_row(2) | change]))


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_videos_are_sampled_as_the_benchmark_does(tmp_path, name):
    video = film(tmp_path / name, 200)
    assert [frame.mean() for frame in sample_frames(video, 4)] == pytest.approx([0, 66, 132, 199], abs=1.1)
    assert len(sample_frames(video, 500)) == 200


def test_sampling_holds_only_what_it_returns(tmp_path):
    video = film(tmp_path / "a.mp4", 200, (320, 240))
    tracemalloc.start()
    frames = sample_frames(video, 4)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10 * frames[0].nbytes


def test_a_download_cut_short_is_not_taken_for_whole(tmp_path):
    video = film(tmp_path / "a.mp4", 200, movflags="faststart")
    video.write_bytes(video.read_bytes()[:-500])
    with pytest.raises(InputError, match=r"a\.mp4: is cut short"):
        sample_frames(video, 4)


def test_a_folder_of_frames_stands_in_for_a_video(tmp_path):
    folder = tmp_path / "my scene"
    folder.mkdir()
    for index in range(12):
        Image.new("RGB", (8, 8), (20 * index,) * 3).save(folder / f"{index}.JPG")
        Image.new("I;16", (8, 8)).save(folder / f"{index}.png")
    (folder / "0.txt").write_text("a pose")
    frames = read_video(tmp_path, Question("1", "my scene.mp4", ()), 3)
    assert [frame.mean() for frame in frames] == pytest.approx([0, 100, 220], abs=1)
    assert len(read_video(tmp_path, Question("1", "my scene/3.JPG", ()), 3)) == 1
    video = film(tmp_path / "scene0011_00.mp4", 1)
    assert find_video(tmp_path, Question("1", "scene0011_00", ())) == video


def test_check_counts_questions_and_names_bad_videos(cli, jsonl, tmp_path, capsys):
    film(tmp_path / "a.mp4", 3)
    (tmp_path / "b.mp4").write_text("not a video")
    questions = jsonl("q.json", [talk("A?", "a", "B?", "b"), talk("C?", "c", video="b.mp4"), talk("D?", video="c.mp4")])
    cli("check", questions, "--json")
    report = json.loads(capsys.readouterr().out)
    assert [report[key] for key in ("kind", "questions", "videos", "with_answers")] == ["questions", 4, 3, 3]
    for more, broken in ([], 1), (["--quick"], None):
        with pytest.raises(InputError, match="fault"):
            cli("check", questions, "--videos", tmp_path, "--json", *more)
        report = json.loads(capsys.readouterr().out)
        assert (report["missing_videos"], report["broken_videos"]) == (1, broken)
        assert "c.mp4: no such video" in report["faults"][-1]
    answers = jsonl("a.jsonl", [{"id": 1, "answer": "a", "video": "a.mp4"}, {"id": 2, "answer": None}])
    cli("check", answers, "--json")
    assert json.loads(capsys.readouterr().out).items() >= {"kind": "answers", "questions": 2, "unanswered": 1}.items()
    with pytest.raises(InputError, match="--videos is for questions"):
        cli("check", answers, "--videos", tmp_path)
