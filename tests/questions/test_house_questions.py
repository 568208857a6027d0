"""The generated answers, worked out again from the layout files and the pictures' own colours."""

import json
import math
import re
from collections import Counter
from importlib.resources import files
from itertools import pairwise

import numpy as np
import pytest
import shapely

from geoscaffold.data.questions import vsi
from geoscaffold.data.questions.records import read_questions
from geoscaffold.errors import InputError
from geoscaffold.frames import read_frames, read_rgb
from geoscaffold.simulators.houses.catalogue import COLOURS, SHAPES
from geoscaffold.simulators.houses.layout import House

SIZES = "--train-houses", 3, "--unseen-houses", 1, "--episodes-per-house", 1
NAME = f"(?:{'|'.join(COLOURS)}) (?:{'|'.join(SHAPES)})"


@pytest.fixture(scope="module")
def asked(cli, tmp_path_factory):
    out = tmp_path_factory.mktemp("asked")
    cli("houses", "--out", out, *SIZES, "--tours", 2, "--questions-per-tour", 40, "--grounding-questions", 120)
    return out


def painted(rgb, colour, tolerance=3):
    """The pixels of that colour, in any shade."""
    paint, pixels = np.array(COLOURS[colour], float), rgb.astype(float)
    shade = (pixels @ paint / (paint @ paint)).clip(0.68, 1)
    return np.abs(pixels - shade[..., None] * paint).max(-1) <= tolerance


def box(piece):
    return shapely.box(*piece.footprint)


def to_the_left(start, through, end, origin):
    """Degrees from the direction start-through to origin-end. Seen from above, with Y up, left of -Z is -X."""
    a, b, c, d = (box(piece).centroid for piece in (start, through, origin, end))
    return math.degrees(math.remainder(math.atan2(c.x - d.x, c.y - d.y) - math.atan2(a.x - b.x, a.y - b.y), math.tau))


def turn(angle):
    return "back" if abs(angle) >= 135 else "left" if angle > 0 else "right"


def test_grounding_answers_show_in_their_pictures(asked, rows_of):
    for row in rows_of(asked / "train" / "train_grounding.jsonl"):
        question, answer = (message["value"] for message in row["conversations"])
        kind, (x, z, _) = row["metadata"]["question_type"], row["metadata"]["pose"]
        house, rgb = House.read(asked / "scenes" / row["metadata"]["scene"]), read_rgb(asked / "videos" / row["image"])
        if kind == "room":
            assert shapely.box(*house.room(answer).floor).contains(shapely.Point(x, z))
            continue
        words = re.findall(r"\w+", f"{question} {answer}")
        (piece,) = [piece for piece in house.furniture if piece.kind in words and piece.colour in words]
        columns = np.nonzero(painted(rgb, piece.colour))[1]
        if answer == "no":
            alone = sum(other.colour == piece.colour for other in house.furniture) == 1
            assert not (alone and len(columns))
            continue
        assert len(columns) >= 15
        if kind == "side":
            low, high = {"left": (0, 24), "ahead": (24, 40), "right": (40, 64)}[answer]
            assert ((low <= columns) & (columns < high)).any()
        if kind == "distance":
            assert (box(piece).distance(shapely.Point(x, z)) < 1.6) == (answer == "near")


def test_grounding_answers_are_balanced(asked):
    questions = read_questions(asked / "train" / "train_grounding.jsonl")
    assert len(questions) == 360
    for kind, most in {
        "side": 0.36,
        "presence": 0.5,
        "distance": 0.5,
        "colour": 0.2,
        "object": 0.15,
        "room": 0.25,
    }.items():
        answers = Counter(question.truth for question in questions if question.kind == kind)
        assert answers.total() == 60
        assert max(answers.values()) <= most * 60


def test_tour_answers_follow_from_the_layout(asked, rows_of):
    rows = rows_of(asked / "train" / "train_tours.jsonl")
    assert {row["question_type"] for row in rows} == set(vsi.KINDS)
    for row in rows:
        house, kind, question = House.read(asked / "scenes" / row["scene"]), row["question_type"], row["question"]
        pieces = {piece.name: piece for piece in house.furniture if piece.room in row["rooms"]}
        named = [pieces[name] for name in re.findall(NAME, question)]
        options = dict(option.split(". ") for option in row["options"] or [])
        answer = options[row["ground_truth"]] if options else float(row["ground_truth"])
        if kind == "object_counting":
            wanted = set(re.search(r"many (.*)\(s\)", question)[1].split()) - {"object"}
            assert answer == sum(wanted <= {piece.colour, piece.kind} for piece in pieces.values())
        elif kind == "object_abs_distance":
            assert answer == pytest.approx(box(named[0]).distance(box(named[1])), abs=0.051)
        elif kind == "object_size_estimation":
            (piece,) = [p for p in pieces.values() if f"{p.colour} object in the {p.room}" in question]
            assert answer == pytest.approx(100 * max(SHAPES[piece.kind][:3]))
        elif kind == "room_size_estimation":
            assert answer == pytest.approx(sum(shapely.box(*house.room(r).floor).area for r in row["rooms"]), abs=0.051)
        elif kind == "object_rel_distance":
            assert answer == min(options.values(), key=lambda name: box(pieces[name]).distance(box(named[0])))
        elif kind == "route_planning":
            turns = [turn(to_the_left(*named[step : step + 3], origin=named[step + 1])) for step in (0, 1)]
            assert answer == f"turn {turns[0]}, turn {turns[1]}"
        elif kind in vsi.DIRECTIONS:
            angle = to_the_left(*named, origin=named[0])
            side = "left" if angle > 0 else "right"
            quadrant = f"{'front' if abs(angle) < 90 else 'back'}-{side}"
            assert answer == (side, turn(angle), quadrant)[vsi.DIRECTIONS.index(kind)]


def test_the_order_of_appearance_is_that_of_the_video(asked, rows_of):
    """Within one room, where a colour tells a piece, and unless another room's shows through a door first."""
    agreed = []
    for row in rows_of(asked / "train" / "train_tours.jsonl"):
        if row["question_type"] == "obj_appearance_order" and len(row["rooms"]) == 1:
            frames = np.array([*read_frames(asked / "videos" / "tours" / f"{row['scene_name']}.mp4")])
            names = dict(option.split(". ") for option in row["options"])[row["ground_truth"]].split(", ")
            first = [(painted(frames, name.split()[0], 20).sum((1, 2)) > 20).argmax() for name in names]
            agreed += [a < b for a, b in pairwise(first)]
    assert len(agreed) >= 3
    assert np.mean(agreed) >= 0.8


def test_the_small_tokenizer_has_the_questions_words(asked):
    lists = [files("geoscaffold.backbones").joinpath(f"{name}.txt") for name in ("words", "prompt_words")]
    turns = [q.turns[0] for path in asked.glob("*/*.jsonl") for q in read_questions(path)]
    used = {word for turn in turns for word in re.findall("[a-z]{2,}", " ".join(turn).lower())}
    assert used <= {word for path in lists for word in path.read_text().split()}


def test_options_change_neither_scenes_nor_episodes(cli, asked, tmp_path, capsys):
    cli("houses", "--out", tmp_path / "none", *SIZES, "--tours", 0, "--grounding-questions", 0)
    kept = [path.relative_to(tmp_path / "none") for path in (tmp_path / "none").glob("*/*")]
    assert len(kept) == 14
    assert all((tmp_path / "none" / path).read_bytes() == (asked / path).read_bytes() for path in kept)

    larger = "--tours", 0, "--question-rig", "small,width=128,height=96"
    cli("houses", "--out", tmp_path / "large", *SIZES, *larger)
    same = "val_unseen/val_unseen_grounding.jsonl"
    large, small = (read_questions(out / same) for out in (tmp_path / "large", asked))
    assert [question.turns for question in large] == [question.turns for question in small]
    assert read_rgb(tmp_path / "large" / "videos" / large[0].video).shape == (96, 128, 3)
    capsys.readouterr()
    cli("check", tmp_path / "large", "--json")
    assert json.loads(capsys.readouterr().out)["questions"] == 5 * 30
    for bad in ("--tours", -1), ("--question-rig", "small,width=4"), ("--questions-per-tour", 0):
        with pytest.raises(InputError, match=bad[0]):
            cli("houses", "--out", tmp_path / "bad", *SIZES, *bad)
