import json
import math
import re
from importlib.resources import files
from itertools import combinations, groupby, pairwise
from random import Random

import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st

from geoscaffold.data.episodes import find_ground_truth, read_episodes, read_ground_truth
from geoscaffold.errors import InputError
from geoscaffold.frames import read_frames
from geoscaffold.rig import RIGS, Action
from geoscaffold.simulators.embedded import EmbeddedSimulator
from geoscaffold.simulators.houses import dataset
from geoscaffold.simulators.houses.catalogue import COLOURS
from geoscaffold.simulators.houses.instructions import vocabulary
from geoscaffold.simulators.houses.layout import House, layout_path
from geoscaffold.simulators.houses.plan import draw_house

SPLITS = "train", "val_seen", "val_unseen"
SIZES = "--train-houses", 3, "--unseen-houses", 2, "--val-seen-episodes", 7, "--val-unseen-episodes", 5
TINY = "--train-houses", 2, "--unseen-houses", 1, "--episodes-per-house", 2


@pytest.fixture(scope="module")
def made(cli, tmp_path_factory):
    folders = {routes: tmp_path_factory.mktemp(routes) for routes in ("long", "short")}
    for routes, out in folders.items():
        cli("houses", "--out", out, *SIZES, "--routes", routes)
    return folders


def split(out, name):
    return read_episodes(out / name / f"{name}.json.gz")


def walks(out):
    """Each training episode with its house, its ground truth and the last piece of furniture that it names."""
    truths = read_ground_truth(find_ground_truth(out / "train/train.json.gz"))
    for episode in split(out, "train"):
        house = House.read(out / "scenes" / episode.scene)
        landmark = max(house.furniture, key=lambda piece: episode.instruction.rfind(piece.name))
        yield episode, house, truths[episode.id], landmark


def degrees_left(yaw, start, point):
    return math.degrees(math.remainder(math.atan2(start[0] - point.real, start[2] - point.imag) - yaw, math.tau))


def contents(out):
    return {path.relative_to(out): path.read_bytes() for path in out.rglob("[!.]*") if path.is_file()}


def test_splits(made):
    train, seen, unseen = (split(made["long"], name) for name in SPLITS)
    assert [len(train), len(seen), len(unseen)] == [90, 7, 5]
    assert len({episode.id for episode in train + seen + unseen}) == 102
    assert {episode.scene for episode in seen} == {episode.scene for episode in train}
    assert not {episode.scene for episode in unseen} & {episode.scene for episode in train}
    assert not {episode.start for episode in seen} & {episode.start for episode in train}


@pytest.mark.parametrize("routes", ["long", "short"])
def test_ground_truth_replays_to_the_landmark_which_is_in_view(made, routes):
    simulator = EmbeddedSimulator(made[routes] / "scenes", RIGS["small"], targets=True)
    visible = []
    for episode, _, truth, landmark in list(walks(made[routes]))[::5]:
        seen = [simulator.reset(episode), *map(simulator.step, truth.actions)]
        assert truth.actions[-1] == Action.STOP
        assert seen[-1].distance < 0.25
        assert not any(frame.collided for frame in seen)
        assert [position for position, _ in groupby(frame.position for frame in seen)] == pytest.approx(
            truth.locations, abs=1e-4
        )
        assert landmark.footprint.distance(complex(*episode.goal[::2])) < 0.8
        assert all((frame.targets["depth"] > 0).mean() > 0.99 for frame in seen)
        assert routes == "short" or any(frame.targets["connectivity"].any() for frame in seen)
        colour, pixels = np.array(COLOURS[landmark.colour]), seen[-2].rgb / seen[-2].rgb.max(2, keepdims=True).clip(1)
        visible.append((abs(pixels - colour / colour.max()).max(2) < 0.02).any())
    assert np.mean(visible) > 0.85


def test_long_routes_and_their_instructions(made):
    simulator = EmbeddedSimulator(made["long"] / "scenes", RIGS["small"])
    ordinals = 0
    for episode, house, truth, _ in walks(made["long"]):
        assert 5 <= simulator.reset(episode).distance <= 12
        assert episode.radius == 3
        rooms = [room for room, _ in groupby(house.room_at(complex(x, z)) for x, _, z in truth.locations)]
        assert len({room.kind for room in rooms} - {"hallway"}) >= 2
        sentences = re.sub(r"corridor|hall\b", "hallway", episode.instruction.lower()).split(". ")
        assert all(room.kind in sentence for room, sentence in zip(rooms[1:], sentences[:-1], strict=True))

        angle = degrees_left(episode.yaw, episode.start, complex(*episode.reference_path[1][::2]))
        opening = re.split(",| and ", sentences[0])[0]
        assert ("left" in opening, "right" in opening, "around" in opening) == (
            angle > 20,
            angle < -20,
            abs(angle) > 135,
        )

        for name, side in re.findall(r"pas[st] the (\w+ \w+) on your (\w+)", episode.instruction):
            centre = next(piece.footprint.centre for piece in house.furniture if piece.name == name)
            step = np.hypot(*(truth.locations[:, ::2] - [centre.real, centre.imag]).T).argmin()
            dx, _, dz = truth.locations[step + 1] - truth.locations[step]
            assert (degrees_left(math.atan2(-dx, -dz), truth.locations[step], centre) > 0) == (side == "left")

        if counted := re.search("first|second|third", episode.instruction):
            ordinals += 1
            hallway = house.room("hallway")
            place = rooms.index(hallway)
            entered, left = (np.array(point[::2]) for point in episode.reference_path[place : place + 2])
            along = int(hallway.floor.size.imag > hallway.floor.size.real)
            low, high = sorted([entered[along], left[along]])
            centres = [(door.opening.centre.real, door.opening.centre.imag) for door in house.doors_of(hallway)]
            passed = sum(
                low + 0.01 < c[along] < high - 0.01 and abs(c[1 - along] - left[1 - along]) < 0.01 for c in centres
            )
            assert counted[0] == ["first", "second", "third"][passed]
    assert ordinals > 3


def test_short_routes_need_their_instructions(made):
    angles = []
    for episode, house, _, landmark in walks(made["short"]):
        assert math.dist(episode.start, episode.goal) >= 2.5 * episode.radius
        others = [piece for piece in house.furniture if piece.room == landmark.room and piece != landmark]
        assert (
            sum(abs(degrees_left(episode.yaw, episode.start, piece.footprint.centre)) < 55.1 for piece in others) >= 2
        )
        angles.append(degrees_left(episode.yaw, episode.start, landmark.footprint.centre))
        assert "left" not in episode.instruction or angles[-1] > 0
        assert "right" not in episode.instruction or angles[-1] < 0
    assert np.histogram(angles, [-56, -18, 18, 56])[0].max() < 0.5 * len(angles)


def test_the_small_tokenizer_has_every_word(made):
    listed = files("geoscaffold.backbones").joinpath("words.txt").read_text().split()
    used = {w for out in made.values() for e in split(out, "train") for w in re.findall(r"\w+", e.instruction.lower())}
    assert used <= set(vocabulary()) <= set(listed)


@given(st.integers(0, 2**32))
def test_any_house_is_sound(seed):
    house = draw_house(Random(seed))
    floors = {room.kind: shapely.box(*room.floor) for room in house.rooms}
    assert not any(a.intersects(b) for a, b in combinations(floors.values(), 2))
    openings = [shapely.box(*door.opening.grown(0.01)) for door in house.doors]
    assert shapely.union_all([*floors.values(), *openings]).geom_type == "Polygon"
    assert all(door.opening.extent(door.axis) >= 0.9 for door in house.doors)
    assert len({piece.name for piece in house.furniture}) == len(house.furniture)
    footprints = [shapely.box(*piece.footprint) for piece in house.furniture]
    assert all(floors[piece.room].contains(box) for piece, box in zip(house.furniture, footprints, strict=True))
    assert not any(a.intersects(b) for a, b in combinations(footprints + openings, 2))


def test_layout_reads_back(tmp_path):
    house, scene = draw_house(Random(1)), tmp_path / "a.glb"
    house.write(scene)
    assert House.read(scene) == house
    layout_path(scene).write_text(json.dumps({"kind": "house layout", "version": 1}))
    with pytest.raises(InputError, match="not a whole house layout"):
        House.read(scene)


def test_interruption_and_workers_change_nothing(cli, tmp_path, monkeypatch):
    built, write = [], dataset.write_scene

    def write_until_interrupted(house, path):
        built.append(path.name)
        if len(built) == 2:
            raise KeyboardInterrupt
        write(house, path)

    monkeypatch.setattr(dataset, "write_scene", write_until_interrupted)
    with pytest.raises(SystemExit):
        cli("houses", "--out", tmp_path / "a", *TINY)
    assert not (tmp_path / "a/train").exists()
    for _ in range(2):
        cli("houses", "--out", tmp_path / "a", *TINY)
    assert len(built) == 4
    assert sum(a == b for a, b in pairwise(built)) == 1
    cli("houses", "--out", tmp_path / "b", *TINY, "--workers", 2)
    first, second = contents(tmp_path / "a"), contents(tmp_path / "b")
    for name in [name for name in first if name.suffix == ".mp4"]:  # the encoder's rounding varies now and then
        one, other = (np.stack(list(read_frames(tmp_path / run / name))).astype(int) for run in "ab")
        assert np.abs(one - other).mean() < 1
        del first[name], second[name]
    assert first == second


def test_earlier_houses_are_kept_unless_overwritten(cli, tmp_path):
    cli("houses", "--out", tmp_path, *TINY)
    earlier = contents(tmp_path)
    with pytest.raises(InputError, match="different seed"):
        cli("houses", "--out", tmp_path, *TINY, "--seed", 1)
    assert contents(tmp_path) == earlier
    cli("houses", "--out", tmp_path, *TINY, "--seed", 1, "--overwrite")
    assert not set(contents(tmp_path).values()) & set(earlier.values())


@pytest.mark.parametrize(
    ("option", "value", "message"), [("--train-houses", 0, "at least 1"), ("--unseen-houses", 10**9, "at most")]
)
def test_bad_sizes(cli, tmp_path, option, value, message):
    with pytest.raises(InputError, match=message):
        cli("houses", "--out", tmp_path / "out", option, value)
    assert not (tmp_path / "out").exists()
