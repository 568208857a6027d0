"""Held-out data stays out of training, and scores say how much of their data the model trained on."""

import gzip
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from formats.record import COMMANDS, copy_of, printed
from PIL import Image

from geoscaffold.data.sources import open_trajectories
from geoscaffold.errors import InputError
from geoscaffold.files import read_json, read_jsonl, write_jsonl

ALLOW = "--data.allow_held_out", "true"
BRIEF = "--trainer.max_steps", 1, "--trainer.limit_val_batches", 0
STORED = Path(__file__).parents[1] / "formats" / "v1"


def refused(message):
    return pytest.raises(InputError, match=f"{message}.*data.allow_held_out")


def episodes_of(world, split):
    return json.loads(gzip.decompress((world / split / f"{split}.json.gz").read_bytes()))["episodes"]


def write_episodes(path, episodes):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"episodes": episodes}))
    return path


def write_walks(folder, *entries):
    """In StreamVLN's layout. Each entry is a video's name, an episode's id and its instructions."""
    for name, _, _ in entries:
        (folder / name / "rgb").mkdir(parents=True)
        for step in (1, 2):
            Image.new("RGB", (64, 48)).save(folder / name / "rgb" / f"{step}.png")
    records = [{"video": name, "id": id, "instructions": texts, "actions": [-1, 1]} for name, id, texts in entries]
    (folder / "annotations.json").write_text(json.dumps(records))
    return folder


def write_maps(folder, *metres):
    folder.mkdir(parents=True)
    for number, depth in enumerate(metres):
        np.save(folder / f"{number}.npy", np.full((8, 8), float(depth)))
    return folder


@pytest.fixture
def fit(cli, fit_arguments, tmp_path_factory):
    def fit(*options):
        out = tmp_path_factory.mktemp("run")
        cli(*fit_arguments(out, *BRIEF, *options, stage="baseline"))
        return out

    return fit


@pytest.fixture
def stage_one(cli, tmp_path_factory):
    return lambda source, *options: cli(
        *("fit", "--config", "configs/tokenizer.yaml", "--out", tmp_path_factory.mktemp("run")),
        *("--data.sources", f"[{source}]", "--model.options", "{width: 16}", "--data.workers", 0),
        *("--data.batch_size", 2, *BRIEF, *options),
    )


@pytest.fixture
def collect(cli, world):
    def collect(episodes, out):
        place = "--episodes", episodes, "--scenes", world / "scenes"
        cli("collect", *place, "--out", out, "--rig", "small", "--workers", 1)
        return out

    return collect


@pytest.fixture
def ask(world):
    """Write some of a split's questions, and return the file as a list of sources."""

    def ask(path, split="train", rows=slice(4)):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_jsonl(path, read_jsonl(world / split / f"{split}_grounding.jsonl")[rows])
        return f"[{{path: {path}, videos: {world / 'videos'}}}]"

    return ask


@pytest.fixture
def evaluate(world, tmp_path_factory):
    """The counts in the summary, what was printed, and the folder."""

    def evaluate(agent, episodes, *options):
        out, place = tmp_path_factory.mktemp("eval"), ("--episodes", episodes, "--scenes", world / "scenes")
        quick = "--max-steps", 1, "--no-baselines", *(options or ["--no-report"])
        said = printed("evaluate", agent, *place, "--out", out, *quick)
        counts = read_json(out / "summary.json")["trained_on"]
        return (counts["episodes"], counts["scenes"]), said, out

    return evaluate


@pytest.mark.parametrize(
    "name", ["ScanQA_v1.0_val.json", "sqa3d_test.json", "val_unseen/questions.json", "ScanQAVal.json"]
)
def test_questions_are_refused_by_a_word_of_their_name(name, fit, ask, tmp_path):
    with refused("evaluation split (val|test)"):
        fit("--data.questions", ask(tmp_path / name))


def test_other_words_and_folders_further_up_refuse_nothing(fit, ask, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "test"))
    names = "valencia_train.json", "testimony.json", "test/mine.json", "val/data/mine.json", "a_test/train.json"
    sources = [ask(tmp_path / name)[1:-1] for name in names]
    assert (fit("--data.questions", f"[{', '.join(sources)}]") / "export").is_dir()


def test_folders_are_refused_by_a_word_of_their_name(fit, stage_one, collect, world, tmp_path):
    walks = write_walks(tmp_path / "R2R_val_unseen", ("house_r2r_1", 1, ["Go."]))
    episodes = write_episodes(tmp_path / "RxR_val_seen/episodes.json", episodes_of(world, "val_seen")[:1])
    for source in (walks, walks / "annotations.json", collect(episodes, tmp_path / "walks")):
        with refused("evaluation split val_(un)?seen"):
            fit("--data.sources", f"[{source}]")
    maps = write_maps(tmp_path / "nyu/nyu2_test/kitchen", 2)
    for source in maps.parents[:2]:
        with refused("evaluation split test"):
            stage_one(source, "--data.depth_scale", 1)
    with refused("evaluation split test"):
        stage_one(write_maps(tmp_path / "test_nyu2", 2), "--data.depth_scale", 1)
    (tmp_path / "v2/nyu2_test").mkdir(parents=True)
    Image.fromarray(np.full((8, 8), 2000, np.uint16)).save(tmp_path / "v2/nyu2_test/0.png")
    for source in (tmp_path / "v2", world / "val_seen/val_seen_grounding.jsonl"):
        assert "not for training" in " ".join(json.loads(printed("check", source, "--json"))["notes"])
    stage_one(maps.parent, "--data.depth_scale", 1, *ALLOW)
    stage_one(write_maps(tmp_path / "test_run3", 2), "--data.depth_scale", 1)


def test_unseen_houses_are_refused_under_any_name(fit, stage_one, collect, ask, world, tmp_path):
    walks = collect(write_episodes(tmp_path / "mine.json", episodes_of(world, "val_unseen")[:1]), tmp_path / "walks")
    with refused("generated house of the evaluation split val_unseen"):
        fit("--data.sources", f"[{walks}]")
    with refused("val_unseen"):
        stage_one(walks)
    with refused("val_unseen"):
        fit("--data.questions", ask(tmp_path / "mine.jsonl", "val_unseen"))
    assert "not for training" in printed("check", walks)


@pytest.mark.parametrize("split", ["val_unseen", "test"])
def test_r2rs_held_out_scenes_are_known(split, fit, shared, tmp_path):
    scenes = sorted({episode["scene_id"].split("/")[1] for episode in episodes_of(shared / "r2r-ce", split)})
    for number, scene in enumerate(scenes):
        walks = write_walks(tmp_path / str(number), (f"images/{scene}_r2r_000001", 1, ["Go."]))
        assert f"R2R's evaluation split {split}," in printed("check", walks)
    with refused(f"{scene}, a scene of R2R's evaluation split {split}"):
        fit("--data.sources", f"[{walks}]")


def test_episodes_of_validation_are_refused_under_any_name_and_id(fit, stage_one, collect, store, world, tmp_path):
    copies = [episode | {"episode_id": f"x{n}"} for n, episode in enumerate(episodes_of(world, "val_seen")[-2:])]
    walks = collect(write_episodes(tmp_path / "mine.json", copies), tmp_path / "walks")
    held = shutil.copytree(walks, tmp_path / "held")
    loop = "--closed_loop.episodes", world / "val_seen/val_seen.json.gz", "--closed_loop.scenes", world / "scenes"
    both = "--data.sources", f"[{store}, {walks}]"
    with refused("walks: shares 2 episodes with .*held, which data.val_sources"):
        fit(*both, "--data.val_sources", f"[{held}]")
    with refused("walks: shares 2 episodes with .*val_seen.json.gz, which closed_loop.episodes"):
        fit(*both, *loop, "--closed_loop.limit", 1)
    with refused("shares 2 episodes"):
        stage_one(walks, "--data.val_sources", f"[{held}]")

    validate = "--trainer.limit_val_batches", 1, "--trainer.val_check_interval", 1, "--closed_loop.max_steps", 1
    run = fit(*both, *loop, *validate, "--data.val_sources", f"[{held}]", *ALLOW)
    assert "The model trained on 2 of the " in (run / "export/README.md").read_text()


def test_validation_may_share_scenes_routes_and_words(fit, collect, store, world, tmp_path):
    first, second = episodes_of(world, "train")[:2]
    reworded = first | {"instruction": {"instruction_text": "Put in other words."}}
    episodes = [reworded, second | {"episode_id": "moved", "instruction": first["instruction"]}]
    seen = write_episodes(tmp_path / "val_seen.json", episodes)
    loop = "--closed_loop.scenes", world / "scenes", "--closed_loop.episodes"
    fit("--data.val_sources", f"[{collect(seen, tmp_path / 'held')}]", *loop, seen)
    with refused("shares 1 scene"):
        fit(*loop, write_episodes(tmp_path / "val_unseen.json", episodes))


def test_an_episode_is_the_same_in_another_layout(fit, store, world, tmp_path):
    walk = open_trajectories(store)[0]
    name, (text,) = f"images/{Path(walk.scene).stem}_r2r_1", walk.instructions
    loop = "--closed_loop.episodes", write_episodes(tmp_path / "held.json", episodes_of(world, "train"))
    for number, entry in enumerate([(name, walk.id, [text]), (name, "other", ["Go.", f" {text.upper()}"])]):
        walks = write_walks(tmp_path / str(number), entry)
        with refused("shares [12] episode"):
            fit("--data.sources", f"[{walks}]", *loop, "--closed_loop.scenes", world / "scenes")
        with refused("shares [12] episode"):
            fit("--data.val_sources", f"[{walks}]")


def test_questions_of_validation_are_refused_but_videos_may_be_shared(fit, ask, world, tmp_path):
    training = "--data.questions", ask(tmp_path / "mine.jsonl")
    row = read_jsonl(tmp_path / "mine.jsonl")[0]
    (tmp_path / "videos").mkdir()
    shutil.copy(world / "videos" / row["image"], tmp_path / "videos/renamed.png")
    write_jsonl(tmp_path / "held.jsonl", [row | {"id": 99, "image": "renamed.png"}])
    with refused("shares 1 question with .*held.jsonl, which data.val_questions"):
        fit(*training, "--data.val_questions", f"[{tmp_path / 'held.jsonl'}]")
    row["conversations"][0]["value"] = "Is it tidy?"
    write_jsonl(tmp_path / "held.jsonl", [row | {"image": "renamed.png"}])
    fit(*training, "--data.val_questions", f"[{tmp_path / 'held.jsonl'}]")


def test_a_scanqa_question_is_the_same_as_a_conversation(fit, tmp_path):
    for name, colour in [("scene0011_00", "red"), ("scannet/scene0011_00", "blue")]:
        (tmp_path / "videos" / name).mkdir(parents=True)
        Image.new("RGB", (64, 48), colour).save(tmp_path / "videos" / name / "0.png")
    turns = [{"from": "human", "value": "<image>\nWhat is it?"}, {"from": "gpt", "value": "red"}]
    write_jsonl(tmp_path / "mine.jsonl", [{"video": "scannet/scene0011_00", "conversations": turns}])
    row = {"question_id": 1, "scene_id": "scene0011_00", "question": "What is it?", "answers": ["red"]}
    write_jsonl(tmp_path / "held.jsonl", [row])
    with refused("shares 1 question"):
        fit("--data.questions", f"[{tmp_path / 'mine.jsonl'}]", "--data.val_questions", f"[{tmp_path / 'held.jsonl'}]")


def test_depth_maps_of_validation_are_refused(stage_one, tmp_path):
    maps, options = write_maps(tmp_path / "maps", 2, 3, 0), ("--data.depth_scale", 1, "--data.val_sources")
    with refused("shares 1 depth map"):
        stage_one(maps, *options, f"[{write_maps(tmp_path / 'copied', 3, 4)}]")
    stage_one(maps, *options, f"[{write_maps(tmp_path / 'others', 0, 4)}]")


def test_evaluate_and_the_card_state_what_was_trained_on(evaluate, trained, world, tmp_path):
    export = shutil.copytree(trained / "export", tmp_path / "export")
    train, seen, unseen = (episodes_of(world, split) for split in ("train", "val_seen", "val_unseen"))
    mixed = write_episodes(tmp_path / "mixed.json", [*train[:2], seen[0], unseen[0]])
    counts, said, out = evaluate(export, mixed, "--seed", 0)
    assert counts == evaluate(trained, mixed)[0] == (2, 1)
    printed("card", export, "--results", out)
    for text in (said, (out / "report.html").read_text(), (export / "README.md").read_text()):
        assert "The model trained on 2 of the 4 episodes and 1 of the 2 scenes." in text
    assert evaluate(export, write_episodes(tmp_path / "unseen.json", unseen[:1]))[0] == (0, 0)
    assert train[0]["instruction"]["instruction_text"].encode() not in (export / "trained_on.safetensors").read_bytes()


def test_answer_states_what_was_trained_on(talker, world, tmp_path):
    train, unseen = (read_jsonl(world / split / f"{split}_grounding.jsonl") for split in ("train", "val_unseen"))
    train[1]["conversations"][0]["value"] = "Is it tidy?"
    write_jsonl(tmp_path / "mixed.jsonl", [*train[:2], unseen[0]])
    place = "--questions", tmp_path / "mixed.jsonl", "--videos", world / "videos", "--out", tmp_path / "out"
    assert "The model trained on 1 of the 3 questions and 1 of the 2 scenes." in printed("answer", talker, *place)
    counts = {"complete": True, "questions": 1, "scenes": 1, "of": {"questions": 3, "scenes": 2}}
    assert read_json(tmp_path / "out/summary.json")["trained_on"] == counts


def test_the_record_passes_to_later_models(fit, evaluate, collect, world, tmp_path):
    train, unseen = (episodes_of(world, split)[:1] for split in ("train", "val_unseen"))
    walks = collect(write_episodes(tmp_path / "unseen.json", unseen), tmp_path / "walks")
    first, both = fit("--data.sources", f"[{walks}]", *ALLOW), write_episodes(tmp_path / "both.json", train + unseen)
    assert evaluate(first, both)[0] == (1, 1)
    assert evaluate(fit("--model.init_from", first) / "export", both)[0] == (2, 2)
    sizes = "--model.backbone.width", "null", "--model.backbone.layers", "null"
    later = fit("--model.backbone.weights", first / "export", *sizes)
    printed("export", later / "export", "--weights", "int8", "--steps", 2, "--out", tmp_path / "int8")
    assert evaluate(tmp_path / "int8", both)[0] == (2, 2)


def test_walks_that_name_no_scene_leave_it_unknown(fit, evaluate, world, tmp_path):
    walks = write_walks(tmp_path / "robot", ("episodes/000001", 1, ["Go."]))
    with refused("shares 1 episode"):
        fit("--data.sources", f"[{walks}]", "--data.val_sources", f"[{shutil.copytree(walks, tmp_path / 'held')}]")
    episodes = write_episodes(tmp_path / "one.json", episodes_of(world, "train")[:1])
    assert evaluate(fit("--data.sources", f"[{walks}]") / "export", episodes)[0] == (None, None)


def test_a_model_without_a_record_is_not_said_to_be_clean(tmp_path, monkeypatch):
    monkeypatch.chdir(copy_of(STORED, tmp_path / "v1"))
    printed("card", "policy/export", "--results", "results")
    assert "It is not known" in Path("policy/export/README.md").read_text()
    for name, kind in [("results", "episodes"), ("answers", "questions")]:
        assert "It is not known" in printed(*COMMANDS[name])
        counts = read_json(Path(name, "summary.json"))["trained_on"]
        assert (counts[kind], counts["scenes"]) == (None, None)

    printed(*COMMANDS["policy"], "--out", "new", "--model.init_from", "policy")
    place = "--scenes", "houses/scenes", "--max-steps", 1, "--no-baselines", "--no-report", "--overwrite"
    for split, words in [("train", "trained on at least 2 of the"), ("val_unseen", "It is not known")]:
        episodes = "--episodes", f"houses/{split}/{split}.json.gz"
        assert words in printed("evaluate", "new", *episodes, *place, "--out", "scores")
