"""What `check` says about each kind of data."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from geoscaffold.data.episodes import (
    find_ground_truth,
    parse_episodes,
    parse_ground_truth,
    read_ground_truth,
    role_of,
    split_of,
    training_fault,
)
from geoscaffold.data.foreign import LAYOUTS, foreign_folder
from geoscaffold.data.headings import other_headings
from geoscaffold.data.held_out import Part, folder_part
from geoscaffold.data.layout import Layout
from geoscaffold.data.releases import identify, identify_ground_truth
from geoscaffold.data.sources import open_trajectories, trajectories_below
from geoscaffold.errors import InputError
from geoscaffold.evaluation.measures import START_TOLERANCE
from geoscaffold.files import natural_key, sha256
from geoscaffold.frames import DEPTH_MODES, is_image, open_image, read_frames
from geoscaffold.rig import Action, Rig
from geoscaffold.targets import TARGETS
from geoscaffold.workers import Worker, cores, spread

Report = dict[str, Any]  # `kind`, any facts, and optionally `notes` and `faults` as lists of sentences

TURNS = 8
MOST_WORKERS = 16
FRAMES_PER_WORKER = 10_000  # fewer do not repay starting a process
LABELS = ".json", ".jsonl", ".parquet", ".csv", ".pkl", ".txt"  # how other layouts keep actions
DAGGER = (
    "Frames are numbered from 0, as in StreamVLN's and JanusVLN's DAgger data. There the labels are the actions taken, "
    "mistakes included; `annotate --relabel` replaces them with the expert's."
)


@dataclass(frozen=True)
class Request:
    path: Path
    episodes: Path | None = None
    rig: Rig | None = None
    quick: bool = False
    videos: Path | None = None
    gt: Path | None = None


def episodes(request: Request, document: Any) -> Report:
    path = request.path
    found, truth_file = parse_episodes(document, path), request.gt or find_ground_truth(path)
    with_goals = sum(episode.goal is not None for episode in found)
    heights = ([point[1] for point in episode.reference_path] for episode in found)
    climbing = sum(max(route) - min(route) > 1 for route in heights if route)
    release, notes = identify(found)
    faults = []
    if not with_goals:
        notes.append("There are no goals, so `evaluate` writes a submission file and no scores.")
    elif with_goals < len(found):
        notes.append(f"{len(found) - with_goals:,} episodes have no goal.")
    if climbing:
        notes.append(f"{climbing:,} routes change height by over 1 m. Routes between floors need --simulator habitat.")
    for episode in found:
        if fault := training_fault(episode.instruction):
            fate = "fails in `evaluate`, and `collect` leaves it out" if episode.fault else "is left out by `collect`"
            notes.append(f"Episode {episode.id} {fate}: {fault}")
    if truth_file:
        truth = read_ground_truth(truth_file)
        for episode in found:
            if episode.id not in truth:
                faults.append(f"{truth_file}: has no episode {episode.id}.")
            elif (gap := math.dist(truth[episode.id].locations[0], episode.start)) > START_TOLERANCE:
                faults.append(f"{truth_file}: episode {episode.id} starts {gap:.1f} m away. Is it another split's?")
        if not faults and (turned := other_headings(truth, found)):
            faults.append(f"{truth_file}: not the ground truth of these episodes. {turned}")
    return {
        "kind": "episodes",
        **({"release": release} if release else {}),
        "episodes": len(found),
        "split": split_of(path),
        "role": role_of(path),
        "scenes": len({episode.scene for episode in found}),
        "languages": dict(Counter(episode.language or "untagged" for episode in found)),
        "with_goals": with_goals,
        "changing_height": climbing,
        "instruction_characters": _spread([len(episode.instruction) for episode in found]),
        "ground_truth": truth_file and str(truth_file),
        "sha256": sha256(path),
        "notes": notes,
        "faults": faults,
    }


def ground_truth(request: Request, document: Any) -> Report:
    by_id = parse_ground_truth(document, request.path)
    truth, release = by_id.values(), identify_ground_truth(by_id)
    return {
        "kind": "ground_truth",
        **({"release": release} if release else {}),
        "episodes": len(truth),
        "split": split_of(request.path),
        "locations": _spread([len(record.locations) for record in truth]),
        "actions": _by_action(np.bincount([action for record in truth for action in record.actions], minlength=4)),
        "sha256": sha256(request.path),
    }


def trajectories(request: Request) -> Report:
    source = open_trajectories(request.path, request.episodes, request.rig)
    faults, notes = list(source.faults()), source.notes()
    labels, corrected = np.zeros(len(Action), int), 0
    frames = 0 if request.quick else int(source.lengths.sum())
    workers = min(cores(), MOST_WORKERS, 1 + frames // FRAMES_PER_WORKER)
    results = spread(partial(_inspect, source, request.quick), range(len(source)), workers)
    broken: set[str] = set()
    for counts, differing, found in tqdm(results, "Checking", len(source), unit="trajectory", delay=1, leave=False):
        labels, corrected = labels + counts, corrected + differing
        broken.update(found)
    if source.actions_are_labels():
        notes.insert(0, DAGGER)
    if lacking := [name for name in TARGETS if name not in source.targets]:
        notes.append(f"It has no {' or '.join(lacking)}. Training that needs them refuses it until `annotate` has run.")
    with suppress(InputError):  # listed among the faults
        notes[:0] = Part.walked(source).notes()
    return {
        "kind": source.kind,
        "trajectories": len(source),
        "episodes": int(source.instruction_counts.sum()),  # an episode is one instruction
        "frames": int(source.lengths.sum()),
        "steps": _spread(source.lengths.tolist()),
        "splits": sorted(source.splits),
        "rig": asdict(source.rig),
        "labels": _by_action(labels),
        "labels_unlike_the_action": corrected,
        "targets": {name: dict(source.generators(name)) for name in (*TARGETS, "pose")},
        "content": None if broken else source.content,
        "sample": _sample(source),
        "frames_decoded": not request.quick,
        "notes": notes,
        "faults": faults + sorted(broken, key=natural_key),
    }


def _inspect(source: Layout, quick: bool, indices: Sequence[int], _: Worker) -> Iterator[tuple[Any, int, list[str]]]:
    for index in indices:
        try:
            trajectory = source[index]
        except InputError as error:
            yield 0, 0, [str(error)]
            continue
        counts = np.bincount(trajectory.labels, minlength=len(Action))
        differing = int((trajectory.labels != trajectory.actions).sum())
        yield counts, differing, [] if quick else list(source.broken_frames(index))


def _sample(source: Layout) -> Report | None:
    """The last turns of a trajectory of middling length, so that its STOP shows."""
    for index in np.argsort(source.lengths, kind="stable")[len(source) // 2 :].tolist():
        with suppress(InputError):  # listed among the faults
            trajectory, steps = source[index], range(source.lengths[index])[-TURNS:]
            maps = {name: source.target(name, index, steps) for name in TARGETS}
            turns = [
                {
                    "frame": step,
                    "action": Action(trajectory.actions[step]).name,
                    "label": Action(trajectory.labels[step]).name,
                    "targets": [name for name in TARGETS if maps[name][place] is not None],
                }
                for place, step in enumerate(steps)
            ]
            return {"id": trajectory.id, "instruction": trajectory.instructions[0], "turns": turns}
    return None


def images(request: Request) -> Report:
    path = request.path
    every = sorted((file for file in (path, *path.rglob("*")) if not file.is_dir()), key=natural_key)
    files = [file for file in every if is_image(file.name)]
    if path.is_dir() and (other := foreign_folder(path) or trajectories_below(path)):
        raise InputError(f"{path}: {other}")
    if not files:
        raise InputError(
            f"{path}: holds no trajectories, images, results or export. For episodes, scenes or videos, name a file."
        )
    sizes: dict[str, Counter[str]] = {"colour": Counter(), "depth": Counter()}
    faults = []
    for file in tqdm(files, "Checking", unit="image", delay=1, leave=False):
        try:
            with open_image(file) as image:
                image.load()
                sizes["depth" if image.mode.startswith(DEPTH_MODES) else "colour"][f"{image.width}x{image.height}"] += 1
        except InputError as error:
            faults.append(str(error))
    counts = {kind: dict(counter) for kind, counter in sizes.items()}
    notes = ["Images alone have no instructions or actions, so no policy can be trained on them."]
    if sizes["depth"]:
        held_out = folder_part(path, (file.relative_to(path) for file in files)).notes()
        notes += held_out or ["Stage I trains on the depth maps, given their unit in data.depth_scale."]
    if beside := [file for file in every if file.suffix.lower() in LABELS and not file.name.startswith(".")]:
        notes.append(f"`check` does not know the layout of {beside[0].name}, and has not read it. {LAYOUTS}")
    return {"kind": "images", "images": len(files), **counts, "notes": notes, "faults": faults}


def scene(request: Request) -> Report:
    from geoscaffold.simulators.embedded.mesh import TO_WORLD, on_its_side, read_triangles

    triangles = read_triangles(request.path)
    sideways = on_its_side(triangles @ TO_WORLD["z"])
    return {
        "kind": "scene",
        "triangles": len(triangles),
        "metres": dict(zip("xyz", np.ptp(triangles, axis=(0, 1)).round(2).tolist(), strict=True)),
        "notes": ["It seems to have Y up, so it needs --up y, and Habitat cannot use it."] if sideways else [],
    }


def video(request: Request) -> Report:
    frames = tqdm(read_frames(request.path), "Checking", unit="frame", delay=1, leave=False)
    sizes = Counter(f"{frame.shape[1]}x{frame.shape[0]}" for frame in frames)
    return {"kind": "video", "frames": sizes.total(), "sizes": dict(sizes)}


def _spread(values: Sequence[int]) -> Report:
    return {"min": min(values), "median": int(np.median(values)), "max": max(values)} if values else {}


def _by_action(counts: np.ndarray) -> dict[str, int]:
    return dict(zip([*Action.__members__, "LOOK_UP", "LOOK_DOWN"], counts.tolist(), strict=False))
