"""Building houses one by one, and gathering their episodes into R2R-CE files and their questions into lists."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from random import Random
from typing import Any

from tqdm import tqdm

from geoscaffold.errors import InputError
from geoscaffold.files import (
    check_format,
    read_json,
    read_jsonl,
    read_manifest,
    scratch_beside,
    sync,
    write_json,
    write_jsonl,
)
from geoscaffold.outputs import Output, exactly
from geoscaffold.rig import Action
from geoscaffold.simulators.houses.instructions import vocabulary, words
from geoscaffold.simulators.houses.layout import layout_path
from geoscaffold.simulators.houses.model import write_scene
from geoscaffold.simulators.houses.plan import draw_house
from geoscaffold.simulators.houses.questions import SETS, Quota, ask
from geoscaffold.simulators.houses.routes import Route, RouteMaker
from geoscaffold.workers import Worker, spread

SPLITS = "train", "val_seen", "val_unseen"
KIND, VERSION = "house episodes", 1
HOUSE_TRIES = 20
HOUSE = re.compile(r"(train|unseen)_-?\d+_\d+")  # with which the names of a house's own files begin


@dataclass(frozen=True)
class Order:
    """One house to build. Its name seeds it, so it is the same whoever builds it and whatever else is built."""

    name: str
    counts: dict[str, int]  # episodes by split; each split avoids the routes of those before it
    quotas: dict[str, Quota]  # questions by split

    def part(self, out: Path) -> Path:
        return out / "unfinished" / f"{self.name}.json"

    def read(self, out: Path) -> dict[str, Any]:
        part = read_json(self.part(out))
        check_format(self.part(out), part, KIND, VERSION)
        return part


def build(output: Output, orders: Sequence[Order], routes: str, workers: int) -> list[Path]:
    """Make what is missing and replace nothing. Returns the lists of episodes or questions that have been edited."""
    out, recorded = output.folder, set() if output.replacing else set(output.recorded())
    present = frozenset(filter(Path.exists, recorded))
    missing = recorded.union(*(_files(out, split) for split in SPLITS)) - present
    lacking = {_house_of(path.relative_to(out)) for path in missing if path.parent.name != "unfinished"}
    gathers = None in lacking
    kept = present if any(path.parent.name in SPLITS for path in present) else frozenset()  # once it has finished
    left = [order for order in orders if order.name in lacking or (gathers and order.part(out) not in present)]
    with closing(spread(partial(_build_houses, output, kept, routes), left, workers)) as built:
        for _ in tqdm(built, "Houses", len(orders), initial=len(orders) - len(left), unit="house", disable=None):
            pass
    if gathers:
        with scratch_beside(out / "lists") as scratch:
            _gather_questions(out, orders, scratch)
            _gather(out, orders, scratch)
            _move_in(output, scratch, kept, last=[f"{split}.json.gz" for split in SPLITS])  # which mark it as finished
    output.remove(*(order.part(out) for order in orders))
    return output.changed(sorted(path for path in present if path.parent.name in SPLITS))


def written(out: Path) -> list[Path]:
    """What a run that kept no ledger wrote. If it finished, that includes the files that have gone since."""
    settings = read_manifest(out, "houses", 1)
    seed, unseen = settings["seed"], settings["unseen_houses"]
    houses = [f"train_{seed}_{i:04}" for i in range(settings["train_houses"])]
    asked = {
        "train": houses,
        "val_seen": houses[:unseen],
        "val_unseen": [f"unseen_{seed}_{i:04}" for i in range(unseen)],
    }
    scenes = [out / "scenes" / f"{name}.glb" for name in (*houses, *asked["val_unseen"])]
    paths, lists = [*scenes, *map(layout_path, scenes)], []
    for split, names in asked.items():
        tours = range(settings["tours"] if split == "train" else min(settings["tours"], 1))
        paths += [out / "videos" / "tours" / f"{name}_{split}_{number}.mp4" for name in names for number in tours]
        counts = zip(SETS, (settings["tours"], settings["grounding_questions"]), strict=True)
        lists += [out / split / f"{split}_{name}.jsonl" for name, count in counts if count]
    parts = exactly(rf"unfinished/{HOUSE.pattern}\.json")(out)
    rows = [row for path in parts for sets in read_json(path)["questions"].values() for row in sets["grounding"]]
    rows += [row for path in lists if path.stem.endswith("grounding") and path.is_file() for row in read_jsonl(path)]
    views = rf"views/{HOUSE.pattern}_\w+/\d+\.png"
    paths += [out / "videos" / row["image"] for row in rows if re.fullmatch(views, str(row.get("image")))]
    return [*paths, *parts, *lists, *(path for split in SPLITS for path in reversed(_files(out, split)))]


def _files(out: Path, split: str) -> tuple[Path, Path]:
    return out / split / f"{split}.json.gz", out / split / f"{split}_gt.json.gz"


def _house_of(name: Path) -> str | None:
    return found[0] if (found := HOUSE.search(str(name))) else None


def _build_houses(
    output: Output, kept: frozenset[Path], routes: str, orders: Sequence[Order], _: Worker
) -> Iterator[str]:
    matches = output.matcher()
    for order in orders:
        with scratch_beside(output.folder / order.name) as scratch:
            scene = scratch / "scenes" / f"{order.name}.glb"
            made = _build_house(scene, order, routes)
            layout = output.folder / layout_path(scene).relative_to(scratch)
            if kept and not matches(layout, layout_path(scene)):
                raise InputError(
                    f"{output.folder}: {order.name} now comes out differently, so what is missing cannot be made "
                    "again. Restore it, choose another folder, or pass --overwrite."
                )
            questions = {split: ask(scene, split, quota, scratch / "videos") for split, quota in order.quotas.items()}
            records = {split: [_record(route) for route in found] for split, found in made.items()}
            part = {"kind": KIND, "version": VERSION, "questions": questions, **records}
            write_json(order.part(scratch), part, indent=None)
            _move_in(output, scratch, kept, last=[order.part(scratch).name])
        yield order.name


def _move_in(output: Output, scratch: Path, kept: frozenset[Path], last: list[str]) -> None:
    """The files under `scratch` that are not `kept`, with those named in `last` after the others."""
    sync(scratch)
    files = sorted(filter(Path.is_file, scratch.rglob("*")), key=lambda path: (path.name in last, path))
    moves = {path: output.folder / path.relative_to(scratch) for path in files}
    output.move({path: place for path, place in moves.items() if place not in kept})


def _build_house(scene: Path, order: Order, routes: str) -> dict[str, list[Route]]:
    """Now and then a house has no corner that looks at three landmarks, and another is drawn."""
    for attempt in range(HOUSE_TRIES):
        house = draw_house(Random(f"{order.name} {attempt}"))
        write_scene(house, scene)
        made: dict[str, list[Route]] = {}
        for split, count in order.counts.items():
            maker = RouteMaker(house, scene, Random(f"{order.name} {split}"))
            earlier = [route for found in made.values() for route in found]
            made[split] = []
            while len(made[split]) < count and (route := maker.make(routes, earlier)):
                made[split].append(route)
        if all(len(made[split]) == count for split, count in order.counts.items()):
            house.write(scene)
            return made
    raise InputError(f"{scene.name}: has too few distinct routes. Ask for more houses or fewer val_seen episodes.")


def _record(route: Route) -> dict[str, Any]:
    episode = route.episode
    return {
        "scene_id": episode.scene,
        "start_position": episode.start,
        "start_rotation": [0.0, math.sin(episode.yaw / 2), 0.0, math.cos(episode.yaw / 2)],
        "info": {"geodesic_distance": round(route.distance, 4), "landmark": route.landmark},
        "goals": [{"position": episode.goal, "radius": episode.radius}],
        "instruction": {"instruction_text": episode.instruction},
        "reference_path": episode.reference_path,
        "truth": {
            "locations": [[round(value, 5) for value in location] for location in route.locations],
            "actions": route.actions,
            "forward_steps": route.actions.count(Action.FORWARD),
        },
    }


def _gather_questions(out: Path, orders: Sequence[Order], scratch: Path) -> None:
    """Ids count on through the files."""
    number = 1
    for split in SPLITS:
        parts = [order.read(out)["questions"][split] for order in orders if split in order.quotas]
        for name in SETS:
            if rows := [row for part in parts for row in part[name]]:
                numbered = ({"id": id, **row} for id, row in enumerate(rows, number))
                write_jsonl(scratch / split / f"{split}_{name}.jsonl", numbered)
                number += len(rows)


def _gather(out: Path, orders: Sequence[Order], scratch: Path) -> None:
    """Ids count on through the splits. The vocabulary and tokens are there because habitat-lab's loader wants them."""
    word_list = ["<pad>", "<unk>", *vocabulary()]
    tokens = {word: index for index, word in enumerate(word_list)}
    number = 0
    for split in SPLITS:
        episodes, truths = [], {}
        for order in orders:
            if order.counts.get(split):
                for record in order.read(out)[split]:
                    number += 1
                    truths[str(number)] = record.pop("truth")
                    instruction = record["instruction"]
                    instruction["instruction_tokens"] = [tokens[w] for w in words(instruction["instruction_text"])]
                    episodes.append({"episode_id": number, "trajectory_id": number, **record})
        episodes_path, truth_path = _files(scratch, split)
        write_json(truth_path, truths, indent=None)
        write_json(episodes_path, {"episodes": episodes, "instruction_vocab": {"word_list": word_list}}, indent=None)
