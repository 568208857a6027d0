"""From an export to one with int8 or int4 weights, with its size and its agreement with the original."""

import shutil
from collections.abc import Iterable, Iterator
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from geoscaffold import bundle, quantisation
from geoscaffold.backbones.loading import family_of, pretrained
from geoscaffold.errors import InputError, choose
from geoscaffold.export.card import write_card
from geoscaffold.export.checkpoint import stream, write_export
from geoscaffold.export.folder import writing
from geoscaffold.files import matching, remove, write_json
from geoscaffold.navigator import Navigator
from geoscaffold.rig import Rig

BITS = {"int8": 8, "int4": 4}
ORIGINAL = ".original"  # a checkpoint's own export, for which /tmp may be too small


class Walk(NamedTuple):
    instruction: str
    frames: list[np.ndarray]
    actions: list[int]


def quantise_export(
    source: Path, out: Path, weights: str, data: Path | None, steps: int, overwrite: bool, device: str | None
) -> dict[str, Any]:
    """Write `out` from an export or a checkpoint, and return what was measured."""
    if source.resolve() == out.resolve():
        raise InputError(f"{out}: holds the source itself, which replacing the export would delete.")
    with writing(out, overwrite) as folder:
        if not (source / bundle.HEADER).is_file():
            write_export(source, source := folder / ORIGINAL, device)
        measured = _quantise(source, folder, weights, data, steps, device)
        remove(folder / ORIGINAL)
    return measured


def _quantise(
    source: Path, folder: Path, weights: str, data: Path | None, steps: int, device: str | None
) -> dict[str, Any]:
    bits, header, settings = choose("weights", weights, BITS), bundle.read_header(source), bundle.read_settings(source)
    if "quantisation" in header:
        raise InputError(f"{source}: is quantised already. Start from the original export or its checkpoint.")
    if damaged := bundle.damaged_weights(source):  # new checksums would vouch for it
        raise InputError(damaged[0])
    walks = list(_first(steps, _recorded_walks(data) if data else _house_walks(settings.rig)))
    expected = _choices(source, walks, device)

    for path in matching(source, bundle.FILES):
        if path.is_file() and not path.name.startswith("model"):
            shutil.copyfile(path, folder / path.name)
    backbone = pretrained(family_of(settings.backbone), str(source), settings.frame_size, "auto")
    quantisation.quantise(backbone, bits)
    quantisation.save(backbone, folder / bundle.QUANTISED_WEIGHTS)
    del backbone
    bundle.write_checksums(folder)
    measured = {"weights": weights, "bytes": _size(folder), "original_bytes": _size(source)}
    header["quantisation"] = measured
    write_json(folder / bundle.HEADER, header)
    measured |= {
        "agreement": float(np.mean(_choices(folder, walks, device) == expected)),
        "steps": len(expected),
        "walks": data.absolute().name if data else "the expert's walks in generated houses",
    }
    write_json(folder / bundle.HEADER, header)
    write_card(folder, header)
    return measured


def _choices(export: Path, walks: list[Walk], device: str | None) -> np.ndarray:
    """The action chosen at each step, after the walk's own actions, so that one disagreement causes no others."""
    navigator = Navigator.load(export, device, compile=False)
    if navigator.senses:
        raise InputError(f"{export}: needs depth and pose, so its agreement cannot be measured on frames.")
    shown = tqdm(walks, "Comparing actions", unit="walk", delay=2, leave=False)
    return np.concatenate([stream(navigator, *walk).argmax(1).numpy() for walk in shown])


def _first(steps: int, walks: Iterable[Walk]) -> Iterator[Walk]:
    for walk in walks:
        yield Walk(walk.instruction, walk.frames[:steps], walk.actions[:steps])
        if (steps := steps - len(walk.actions)) <= 0:
            return


def _house_walks(rig: Rig) -> Iterator[Walk]:
    from geoscaffold.simulators.houses.trial import TrialHouse

    camera = Rig(rig.width, rig.height, rig.hfov, rig.camera_height)  # the routes are made for the default steps
    for number in count():
        house = TrialHouse(number, ("short", "long")[number % 2], camera)
        yield Walk(house.route.episode.instruction, list(house.expert_frames()), house.route.actions)


def _recorded_walks(data: Path) -> Iterator[Walk]:
    from geoscaffold.data.sources import open_trajectories

    source = open_trajectories(data)
    for index in np.random.default_rng(0).permutation(len(source)).tolist():
        actions = source[index].actions.tolist()
        yield Walk(source[index].instructions[0], source.rgb(index, range(len(actions))), actions)


def _size(folder: Path) -> int:
    files = bundle.own_files(folder, ".safetensors")
    return sum(path.stat().st_size for path in files if path.name != bundle.TRAINED_ON)
