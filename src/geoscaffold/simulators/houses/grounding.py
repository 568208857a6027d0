"""Short questions about one frame, which teach a model trained from scratch to see what an instruction names."""

import math
from collections.abc import Iterator
from pathlib import Path
from random import Random
from typing import Any

from PIL import Image

from geoscaffold.files import atomic
from geoscaffold.simulators.houses.balance import Item, evenly, shuffled
from geoscaffold.simulators.houses.layout import HALLWAY, House
from geoscaffold.simulators.houses.sight import Eye, Pose, View, yaw_of

QUESTIONS = {
    "side": "Which side is the {} on?",
    "colour": "What colour is the {}?",
    "object": "What is the {} object?",
    "room": "Which room is this?",
    "presence": "Do you see the {}?",
    "distance": "Is the {} near or far?",
}
FIXED_ANSWERS = {"side": ("left", "ahead", "right"), "presence": ("yes", "no"), "distance": ("near", "far")}
VARIETY = 3  # the fewest answers that the other kinds are drawn among
# What lies between two of these limits is not asked about.
AHEAD, ASIDE = 0.15, 0.3  # of the half width of the picture
NEAR, FAR = 1.3, 2.0  # metres
OWN_ROOM = 0.75  # the share of the picture that must show the room that is asked for
CLEARANCE = 0.35


def ask_about_views(eye: Eye, random: Random, count: int, videos: Path, name: str) -> list[dict[str, Any]]:
    """`count` LLaVA conversations, whose pictures are written to `videos/name`."""
    poses: list[Pose] = []
    pools: dict[str, list[Item]] = {kind: [] for kind in shuffled(QUESTIONS, random)}
    asked: list[tuple[str, Item]] = []
    while len(asked) < count:
        for _ in range(max(12, count // 3)):
            view = eye.view(_draw_pose(eye, random))
            for kind, answer, subject in _facts(eye.house, view, random):
                pools[kind].append(Item([subject], answer, view=len(poses)))
            poses.append(view.pose)
        # The kinds take turns, as do each kind's answers. If one runs out, more views are drawn.
        dealt = [evenly(pool, random, len(FIXED_ANSWERS.get(kind, ())) or VARIETY) for kind, pool in pools.items()]
        asked = [pair for items in zip(*dealt, strict=False) for pair in zip(pools, items, strict=True)][:count]
    with atomic(videos / name) as folder:
        folder.mkdir()
        for index in {item.view for _, item in asked}:
            Image.fromarray(eye.picture(poses[index])).save(folder / f"{index}.png")
    return [
        {
            "image": f"{name}/{item.view}.png",
            "conversations": [
                {"from": "human", "value": "<image>\n" + QUESTIONS[kind].format(*item.slots)},
                {"from": "gpt", "value": item.answer},
            ],
            "metadata": {"question_type": kind, "scene": eye.scene.name, "pose": _listed(poses[item.view])},
        }
        for kind, item in asked
    ]


def _listed(pose: Pose) -> list[float]:
    return [pose[0].real, pose[0].imag, pose[1]]


def _draw_pose(eye: Eye, random: Random) -> Pose:
    """Mostly with some furniture in sight, and often close to it, as at the end of a route."""
    while True:
        room = random.choice(eye.house.rooms)
        point = complex(random.uniform(room.floor.x0, room.floor.x1), random.uniform(room.floor.z0, room.floor.z1))
        yaw = random.uniform(-math.pi, math.pi)
        if room.kind != HALLWAY and (furniture := eye.house.furniture_of(room)):
            piece = random.choice(furniture)
            yaw = yaw_of(piece.footprint.centre - point) + random.uniform(-0.45, 0.45) * math.radians(eye.rig.hfov)
            if random.random() < 0.25:
                point = piece.beside(point, random.uniform(0.6, 1.1))
        if eye.is_free(room, point, CLEARANCE):
            return complex(round(point.real, 3), round(point.imag, 3)), round(yaw, 3)


def _facts(house: House, view: View, random: Random) -> Iterator[tuple[str, str, str]]:
    """Each kind of question that this view settles, with its answer and what it asks about."""
    room = house.room_at(view.pose[0])
    if view.share_of(room) >= OWN_ROOM:
        yield "room", room.kind, ""
    for piece, across in view.clear.items():
        others = [other for other in view.glimpsed if other != piece]
        if not AHEAD < abs(across) < ASIDE:
            yield "side", "ahead" if abs(across) <= AHEAD else "left" if across < 0 else "right", piece.name
        if all(other.kind != piece.kind for other in others):
            yield "colour", piece.colour, piece.kind
        if all(other.colour != piece.colour for other in others):
            yield "object", piece.kind, piece.colour
        if not NEAR < (distance := piece.footprint.distance(view.pose[0])) < FAR:
            yield "distance", "near" if distance <= NEAR else "far", piece.name
        yield "presence", "yes", piece.name
    # What is absent is elsewhere in the house, so its name is as likely as that of what is present.
    absent = [piece for piece in house.furniture if piece not in view.glimpsed]
    for piece in random.sample(absent, min(len(absent), len(view.clear))):
        yield "presence", "no", piece.name
