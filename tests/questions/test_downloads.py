"""Question data in the shapes and folders that it is downloaded in, and the overlays that name it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import trimesh
import yaml
from PIL import Image

from geoscaffold.data.questions.records import read_questions
from geoscaffold.data.questions.samples import QuestionFile, QuestionSource
from geoscaffold.data.questions.videos import read_video
from geoscaffold.errors import InputError
from geoscaffold.evaluation.results import parts
from geoscaffold.files import read_jsonl, write_jsonl
from geoscaffold.frames import write_video

SCENE = "scene0011_00"
SUBSETS = {
    "0_30_s_academic": "academic_source/Charades/RW587.mp4",
    "30_60_s_academic": "academic_source/Charades/Q04US.mp4",
    "0_30_s_youtube": "liwei_youtube_videos/videos/ytb_a-1.mp4",
}


def record(video, marker="<image>\n", **more):
    turns = [{"from": "human", "value": f"{marker}What is it?"}, {"from": "gpt", "value": "Dark brown."}]
    return {"id": Path(video).stem, "conversations": turns, "video": video, **more}


def save(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(records, indent=4))
    return path


def film(path, grey):
    path.parent.mkdir(parents=True, exist_ok=True)
    with write_video(path, 32, 32, 1) as add:
        add(np.full((32, 32, 3), grey, np.uint8))


def posed_images(folder):
    """Each frame has its depth and pose beside it. Frame i has brightness 100 i."""
    folder.mkdir(parents=True)
    (folder / "intrinsic.txt").write_text("1 0 0 0")
    for index in range(3):
        Image.new("RGB", (16, 12), (100 * index,) * 3).save(folder / f"{10 * index:05}.jpg")
        Image.new("I;16", (8, 6), 1000).save(folder / f"{10 * index:05}.png")
        (folder / f"{10 * index:05}.txt").write_text("1 0 0 0")


def greys(videos, questions):
    return [frame.mean() for question in read_questions(questions) for frame in read_video(videos, question, 3)]


def test_a_video_is_in_its_data_source_or_else_beside_it(cli, tmp_path, capsys):
    for name, grey in ("short/a.mp4", 40), ("long/a.mp4", 120), ("a.mp4", 200):
        film(tmp_path / name, grey)
    sources = "short", "long", "unpacked together", None, ""
    questions = save(tmp_path / "q.json", [record("a.mp4", data_source=source) for source in sources])
    assert greys(tmp_path, questions) == pytest.approx([40, 120, 200, 200, 200], abs=2)
    (tmp_path / "a.mp4").unlink()
    with pytest.raises(InputError, match="2 faults"):
        cli("check", questions, "--videos", tmp_path)
    assert f"frames, here or at {tmp_path / 'a.mp4'}." in capsys.readouterr().out


@pytest.mark.parametrize("video", [SCENE, f"scannet/{SCENE}", f"scannet/posed_images/{SCENE}", f"scannet/{SCENE}.mp4"])
@pytest.mark.parametrize("folder", ["posed_images", "scannet/posed_images", "."])
def test_a_scannet_scene_is_found_by_its_name(tmp_path, video, folder):
    posed_images(tmp_path / folder / SCENE)
    assert greys(tmp_path, save(tmp_path / "q.json", [record(video)])) == pytest.approx([0, 100, 200], abs=1)


def test_other_videos_are_not_found_by_name_alone(tmp_path):
    film(tmp_path / "1.mp4", 0)
    with pytest.raises(InputError, match="no such video"):
        greys(tmp_path, save(tmp_path / "q.json", [record("kitchen/1.mp4")]))


def test_a_run_knows_its_questions_with_or_without_their_data_source(tmp_path):
    film(tmp_path / "videos/a.mp4", 0)
    files = save(tmp_path / "a.json", [record("a.mp4")]), save(tmp_path / "b.json", [record("a.mp4", data_source="s")])
    plain, sourced = (QuestionFile(QuestionSource(path)).content for path in files)
    assert plain == sourced


def test_answers_stored_without_their_data_source_resume(cli, talker, rows_of, tmp_path):
    for name in "a.mp4", "short/b.mp4":
        film(tmp_path / "videos" / name, 0)
    questions = save(tmp_path / "q.json", [record(name, data_source="short") for name in ("a.mp4", "b.mp4")])
    command = "answer", talker, "--questions", questions, "--videos", tmp_path / "videos"
    cli(*command, "--out", tmp_path / "out", "--max-tokens", 1)
    files = parts(tmp_path / "out")
    found, lost = sorted((row for part in files for row in read_jsonl(part)), key=lambda row: row["video"])
    for part in files:
        part.unlink()
    found |= {"video": "a.mp4", "answers": {"a": "kept"}}
    write_jsonl(files[0], [found, lost | {"video": "b.mp4", "answers": {}, "error": "missing", "bytes": None}])
    cli(*command, "--out", tmp_path / "out", "--max-tokens", 1)
    rows = rows_of(tmp_path / "out/answers.jsonl")
    assert [(row["answer"], row["error"]) for row in rows] == [("kept", None), (lost["answers"]["b"], None)]


@pytest.fixture
def downloads(store, tmp_path, monkeypatch):
    """A working folder with all that the manual says to download or collect."""
    monkeypatch.chdir(tmp_path)
    Path("data/trajectories").mkdir(parents=True)
    for name in "R2R", "RxR", "EnvDrop", "ScaleVLN", "dagger-r2r", "dagger-rxr", "dagger-envdrop":
        Path("data/trajectories", name).symlink_to(store)
    for subset, video in SUBSETS.items():
        folder = Path(f"data/co-training_data/LLaVA-Video-178K/{subset}_v0_1")
        film(folder / video, 0)
        save(folder / f"{subset}_oe_v0_1_qa_processed.json", [record(video, data_source=folder.name)])
    scannet = Path("data/co-training_data/ScanNet")
    posed_images(scannet / "posed_images" / SCENE)
    save(scannet / "scanqa_annotations.json", [record(f"scannet/{SCENE}", "<video>\n", id="0")])
    notes = {"dataset": "sqa3d", "question_type": "which"}
    save(scannet / "sqa3d_annotations.json", [record(f"scannet/{SCENE}", "<image> ", id=220602000037, metadata=notes)])

    question = {"question_id": "train-scene0011-0", "scene_id": SCENE, "question": "What?", "answers": ["a chair"]}
    save(Path("data/questions/ScanQA_v1.0_train.json"), [question | {"object_ids": [8], "object_names": ["chair"]}])
    shutil.copytree(scannet / "posed_images", "data/scannet/frames")
    Path("data/scannet/scans", SCENE).mkdir(parents=True)
    room = trimesh.PointCloud(np.random.default_rng(0).random((50, 3)), [9, 9, 9, 255])
    room.export(f"data/scannet/scans/{SCENE}/{SCENE}_vh_clean_2.ply")


@pytest.mark.usefixtures("downloads")
@pytest.mark.parametrize(
    ("recipe", "overlay", "walks", "questions"),
    [
        ("baseline", "cotraining", ["dagger-r2r", "dagger-rxr", "dagger-envdrop"], 5),
        ("baseline", "data/extra", ["EnvDrop", "ScaleVLN", "dagger-r2r", "dagger-rxr", "dagger-envdrop"], 0),
        ("veme", "data/veme", ["EnvDrop"], 4),
    ],
)
def test_an_overlay_trains_on_the_downloads(cli, recipe, overlay, walks, questions):
    cli(
        *("fit", "--config", f"configs/{recipe}.yaml", "--config", "configs/backbone/smolvlm.yaml"),
        *("--config", "configs/hardware/cpu.yaml", "--model.backbone.width", 64, "--model.backbone.layers", 1),
        *("--model.optimizer.warmup", 0.075, "--model.optimizer.final_share", 0.925),
        *("--config", f"configs/{overlay}.yaml", "--data.batch_size", 1, "--trainer.max_steps", 1),
        *("--trainer.limit_val_batches", 0, "--trainer.callbacks", "[]", "--trainer.enable_progress_bar", "false"),
    )
    (run,) = Path("runs").iterdir()
    config = yaml.safe_load((run / "config.yaml").read_text())
    data, optimizer = config["data"]["init_args"], config["model"]["init_args"]["optimizer"]
    assert run.name not in ("baseline", "geoscaffold", "veme") and (run / "checkpoints/last.ckpt").is_file()
    assert [Path(source).name for source in data["sources"]] == ["R2R", "RxR", *walks]
    assert len(data["questions"] or []) == questions
    assert (optimizer["warmup"], optimizer["final_share"]) == ((0.075, 0.925) if recipe == "veme" else (0.03, 0))
