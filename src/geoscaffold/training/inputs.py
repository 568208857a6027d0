"""What commands read, known by content. Torch is imported only to open an export."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

import yaml

from geoscaffold.data.footage import footage
from geoscaffold.data.layers import ORIGIN, Layer, Layered
from geoscaffold.data.layout import Layout
from geoscaffold.data.packs import Pack
from geoscaffold.data.questions.records import read_questions
from geoscaffold.data.questions.rooms import find_room
from geoscaffold.data.questions.videos import find_video
from geoscaffold.data.sources import holds_trajectories, open_trajectories
from geoscaffold.data.store import STORE, Store
from geoscaffold.digests import Content, combined, of_files, of_path
from geoscaffold.errors import InputError
from geoscaffold.files import MANIFEST, content_hash, matching, read_json
from geoscaffold.rig import named_rig
from geoscaffold.targets import TARGETS
from geoscaffold.training.identity import Origin, binds_run

EVERY_TARGET = (*TARGETS, "pose")
# As in `bundle` and `checkpoints`, which take seconds to import.
EXPORT, LAST = "geoscaffold.json", Path("checkpoints", "last.ckpt")
DATA, MODELS = ("data.sources", "data.questions"), ("weights", ".tokenizer", ".init_from")  # settings, and their ends
WEIGHT_FILES = "*.safetensors", "pytorch_model*.bin"
MODEL_FILES = *WEIGHT_FILES, "*.json", "merges.txt", "vocab.txt", "*.model", "*.jinja"


def content_of(path: Path, targets: Sequence[str] = EVERY_TARGET) -> Content:
    """Of a file, a run's last checkpoint, an export, a model's folder, trajectories with `targets`, or any folder.

    It stays the same when they are moved, and when notes or results are put beside a model or trajectories.
    """
    if not path.is_dir():
        return of_path(path)
    if (path / LAST).is_file():
        return of_path(path / LAST)
    if (path / EXPORT).is_file():
        from geoscaffold.training.agents import model_files

        return of_files(model_files(path))
    if (path / "config.json").is_file() and matching(path, WEIGHT_FILES):
        return of_files(sorted(matching(path, MODEL_FILES)))
    header = read_json(path / MANIFEST) if (path / MANIFEST).is_file() else None
    is_store = isinstance(header, dict) and header.get("kind") == STORE.name
    if is_store or (path / ORIGIN).is_file() or holds_trajectories(path):
        return of_trajectories(open_trajectories(path), targets)
    return of_path(path)


def of_trajectories(source: Layout, targets: Sequence[str] = EVERY_TARGET) -> Content:
    """Their text, actions, labels, rig, frames and `targets`, however these are split over shards and layers."""
    base, layers = (source.base, source.layers) if isinstance(source, Layered) else (source, [])
    frames = footage(base)
    holders: list[Pack | Layer] = [base.pack, *layers] if isinstance(base, Store) else [*layers]
    columns = [frames.hashes, *(sum((h.hashes(name) for h in holders), 0 * frames.hashes) for name in targets)]
    digest = content_hash([source.content, asdict(source.rig), *(column.tobytes().hex() for column in columns)])
    used = [layer for layer in layers if any(layer.coverage(name).any() for name in (*targets, "labels"))]
    return Content(digest, max([frames.modified, *(date for layer in used for date in layer.pack.dates())]))


def of_videos(questions: Path, videos: Path | None, rooms: Path | None = None) -> Content:
    """Of the videos and scanned rooms that a file of questions names, and that are there."""
    beside = (folder / "videos" for folder in questions.absolute().parents[:2])
    videos, found = videos or next(filter(Path.is_dir, beside), questions.parent / "videos"), []
    for name, question in {question.video: question for question in read_questions(questions)}.items():
        with suppress(InputError):
            found.append(find_video(videos, question))
        found += filter(None, [rooms and find_room(rooms, name)])
    if not found:
        raise InputError(f"{videos}: holds none of the videos that {questions} names.")
    return combined(map(of_path, found))


def model_inputs(name: str) -> dict[str, Content]:
    """A model's file or folder, or each file that has been fetched so far of a hub name. It fetches nothing."""
    if os.path.exists(name):  # noqa: PTH110 (any text)
        return {name: content_of(Path(name))}
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError):  # no hub name either
        if isinstance(config := try_to_load_from_cache(name, "config.json"), str):
            files = matching(Path(config).parent, MODEL_FILES)  # whose dates say only when they were fetched
            return {f"{name}/{file.name}": of_path(file)._replace(modified=0) for file in files}
    return {}


def fit_origin(settings: Mapping[str, Any], targets: Sequence[str]) -> Origin:
    """Of a run with these dotted `settings`. What is no path is left for its reader to fetch or explain."""
    origin = Origin({name: value for name, value in settings.items() if not (name in DATA or name.endswith(MODELS))})
    for setting, sources in groupby(fit_sources(settings), itemgetter(0)):
        for number, (_, value, _) in enumerate(sources):
            if Path(value["path"] if isinstance(value, Mapping) else value).exists():
                origin.add(read_source(setting, value, targets), f"{setting}[{number}]")
    return origin


def fit_sources(settings: Mapping[str, Any]) -> Iterator[tuple[str, Any, Sequence[str]]]:
    """The arguments of `read_source` for each thing that the settings name."""
    for name, value in settings.items():
        name = name.removesuffix("+")
        if name in DATA:
            with suppress(yaml.YAMLError):
                value = yaml.safe_load(value) if isinstance(value, str) else value  # a list as typed on a command line
            sources = value if isinstance(value, list) else [value]
            yield from ((name, source, _targets(settings)) for source in sources if source)
        elif binds_run(name) and name.endswith(MODELS) and isinstance(value, str | Path) and value != "small":
            yield name, value, ()


def read_source(setting: str, value: Any, targets: Sequence[str]) -> dict[str, Content]:
    if setting not in DATA:
        return model_inputs(str(value))
    source = value if isinstance(value, Mapping) else {"path": value}
    path = Path(str(source.get("path")))
    episodes, videos, rooms = (source.get(key) and Path(source[key]) for key in ("episodes", "videos", "rooms"))
    if setting == "data.questions":
        return {str(path): of_path(path), f"videos of {path}": of_videos(path, videos, rooms)}
    label = f"{path} with its {', '.join(targets)}" if targets else str(path)
    if path.is_dir() and not (episodes or source.get("rig")):
        return {label: content_of(path, targets)}
    rig = named_rig(source["rig"]) if source.get("rig") else None
    return {label: of_trajectories(open_trajectories(path, episodes, rig), targets)}


def _targets(settings: Mapping[str, Any]) -> Sequence[str]:
    """Those that the run may read, so that annotating its data for another run does not concern it."""
    if settings.get("model.class_path") == "geoscaffold.training.tokenizer.TokenizerModule":
        return ("depth",)
    methods = (settings[name] is not None for name in settings if name.startswith(("model.scaffold", "model.veme")))
    plain = settings.get("model.class_path") == "geoscaffold.training.policy.PolicyModule" and not any(methods)
    return () if plain else EVERY_TARGET
