"""Navigation episodes in the VLN-CE formats."""

import gc
import math
import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from geoscaffold.data.foreign import foreign_document
from geoscaffold.errors import InputError
from geoscaffold.files import read_json
from geoscaffold.schedule import MAX_TOKENS, check_instruction

Point = tuple[float, float, float]

SCENE_PREFIX = "data/scene_datasets/"  # Habitat drops it too
SPLITS = re.compile(
    r"(?<![a-z])(val_unseen|val_seen|val|test_challenge|test_standard|test|train|envdrop|scalevln)(?![a-z])"
)
MALFORMED = (KeyError, TypeError, ValueError, AttributeError, OverflowError)  # what a bad record raises
TRAINING_BYTES = MAX_TOKENS - 1000  # a token holds at least a byte, and the prompt needs some
ROLES = ("guide", "follower")


@dataclass(frozen=True, slots=True)
class Episode:
    """One instruction and where it starts. Test splits have no `goal` and no `reference_path`."""

    id: str
    scene: str  # relative to the scenes folder
    instruction: str
    start: Point
    yaw: float  # radians
    goal: Point | None = None
    radius: float = 3.0  # of success
    reference_path: tuple[Point, ...] = ()
    language: str | None = None
    instruction_id: str | None = None
    fault: str | None = None  # why no policy can be given its instruction


@dataclass(frozen=True, slots=True)
class GroundTruth:
    """The expert's dense path, which nDTW compares with, and its actions."""

    locations: np.ndarray  # (points, 3)
    actions: tuple[int, ...]


@contextmanager
def _without_collection() -> Iterator[None]:
    """Parsing makes millions of containers and no cycle, and looking for cycles would take much of its time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@_without_collection()
def read_episodes(path: Path, languages: Sequence[str] = ()) -> list[Episode]:
    """The episodes of a file, in its order. `languages` keeps tags such as `en-US`, or whole languages such as `en`."""
    return parse_episodes(read_document(path), path, languages)


@_without_collection()
def read_document(path: Path) -> Any:
    """A JSON file, without the token lists and word timings that would take most of the memory of an episode file."""

    def slim(record: dict[str, Any]) -> dict[str, Any]:
        record.pop("instruction_tokens", None)
        record.pop("timed_instruction", None)
        return record

    return read_json(path, object_hook=slim)


def parse_episodes(document: Any, path: Path, languages: Sequence[str] = ()) -> list[Episode]:
    if other := foreign_document(document):
        raise InputError(f"{path}: {other}")
    records = document.get("episodes") if isinstance(document, dict) else None
    if not isinstance(records, list):
        raise InputError(f'{path}: not an episode file, which is a JSON object with a list under "episodes".')
    if not records:
        raise InputError(f"{path}: holds no episodes.")
    episodes, unwanted = [], _other_languages(records, languages, path) if languages else set()
    for number, record in enumerate(records, start=1):
        try:
            if _language(record) not in unwanted:
                episodes.append(_episode(record))
        except MALFORMED as error:
            raise InputError(f"{path}: episode number {number} {explain(error)}.") from None
    repeated, count = Counter(episode.id for episode in episodes).most_common(1)[0]
    if count > 1:
        raise InputError(f"{path}: {count} episodes have the id {repeated}.")
    if all(episode.fault for episode in episodes):
        raise InputError(f"{path}: no episode can be used. Episode {episodes[0].id}: {episodes[0].fault}")
    return episodes


def explain(error: Exception) -> str:
    """Why a record could not be read, as the rest of a sentence about it."""
    return f"has no {error}" if isinstance(error, KeyError) else f"is malformed ({error})"


def identifier(value: Any) -> str:
    """Ids are numbers in some files and strings in others."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, int | str) or value == "":
        raise ValueError(f"an id is a whole number or a string, not {value!r:.40}")
    return _storable(str(value))


def path_text(record: dict[str, Any], key: str) -> str:
    value = record[key]
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise ValueError(f"{key} is a path, not {value!r:.40}")
    return _storable(value).replace("\\", "/").rstrip("/")


def instruction_text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError(f"an instruction is text, not {value!r:.40}")
    return _storable(value).strip()


def instruction_fault(text: str) -> str | None:
    """Why no policy would take this instruction. That costs its episode, and not the whole file."""
    try:
        check_instruction(text)
    except InputError as error:
        return str(error)
    return None


def training_fault(text: str) -> str | None:
    """Why training might refuse this instruction, with whichever backbone's tokenizer."""
    if fault := instruction_fault(text):
        return fault
    size = len(check_instruction(text).encode())
    return f"The instruction has {size:,} bytes; training takes {TRAINING_BYTES:,}." if size > TRAINING_BYTES else None


def _storable(text: str) -> str:
    """JSON can spell half of a surrogate pair, which nothing after this could store."""
    str.encode(text)
    return text


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """For JSON whose keys are ids, of which the parser would silently keep the last."""
    record = dict(pairs)
    if len(record) < len(pairs):
        raise ValueError(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} is used twice")
    return record


def _episode(record: dict[str, Any]) -> Episode:
    instruction = record["instruction"]
    if not isinstance(goals := record.get("goals") or [None], list):
        raise ValueError('"goals" must be a list')
    goal = goals[0]
    radius = 3.0 if goal is None or goal.get("radius") is None else float(goal["radius"])
    if not 0 < radius < math.inf:
        raise ValueError(f"its goal's radius is {radius}")
    if not isinstance(instruction, dict):
        raise ValueError('"instruction" must be an object with "instruction_text"')
    language, instruction_id = instruction.get("language"), instruction.get("instruction_id")
    text = instruction_text(instruction["instruction_text"])
    return Episode(
        id=identifier(record["episode_id"]),
        scene=sys.intern(path_text(record, "scene_id").removeprefix(f"./{SCENE_PREFIX}").removeprefix(SCENE_PREFIX)),
        instruction=text,
        start=_point(record["start_position"]),
        yaw=_yaw(record["start_rotation"]),
        goal=None if goal is None else _point(goal["position"]),
        radius=radius,
        reference_path=tuple(map(_point, record.get("reference_path") or ())),
        language=None if language is None else sys.intern(_storable(language)),
        instruction_id=None if instruction_id is None else identifier(instruction_id),
        fault=instruction_fault(text),
    )


def _point(values: Any) -> Point:
    if not isinstance(values, list) or len(values) != 3:
        raise ValueError(f"a position is three numbers, not {values!r:.60}")
    x, y, z = map(float, values)
    if not math.isfinite(x + y + z):
        raise ValueError(f"the position {values} is not finite")
    return x, y, z


def _yaw(rotation: Any) -> float:
    if not isinstance(rotation, list) or len(rotation) != 4:
        raise ValueError(f"start_rotation is four numbers, not {rotation!r:.60}")
    x, y, z, w = map(float, rotation)
    if not math.hypot(x, z) < 0.01 * math.hypot(y, w):
        raise ValueError(f"start_rotation {rotation} is not a turn about the vertical in x, y, z, w order")
    return math.remainder(2 * math.atan2(y, w), math.tau)


def _language(record: Any) -> str:
    """Only RxR has tags; the rest is English."""
    instruction = record.get("instruction") if isinstance(record, dict) else None
    return str(instruction.get("language") or "en") if isinstance(instruction, dict) else "en"


def _other_languages(records: list[Any], languages: Sequence[str], path: Path) -> set[str]:
    """The tags of the records that are not to be read at all."""

    def matches(tag: str, wanted: str) -> bool:
        return f"{tag}-".lower().startswith(f"{wanted}-".lower())

    tags = set(map(_language, records))
    for wanted in languages:
        if not any(matches(tag, wanted) for tag in tags):
            raise InputError(f"{path}: has no episodes in language {wanted!r}, only in {', '.join(sorted(tags))}.")
    return {tag for tag in tags if not any(matches(tag, wanted) for wanted in languages)}


def _stem(path: Path) -> str:
    return re.sub(r"(\.json)?(\.gz)?$", "", path.name, count=1, flags=re.IGNORECASE)


def split_of(path: Path) -> str | None:
    """The split that a file's name, or else its folder's, stands for."""
    found = SPLITS.search(_stem(path).lower().replace("-", "_")) or SPLITS.fullmatch(path.absolute().parent.name)
    return found[1] if found else None


def role_of(path: Path) -> str | None:
    """RxR has one file for each role in each split."""
    return next((role for role in ROLES if role in _stem(path).lower().split("_")), None)


def find_ground_truth(episodes_path: Path) -> Path | None:
    """`NAME_gt.json.gz` beside `NAME.json.gz`, gzipped or not, with its ending in either case."""
    stem, endings = _stem(episodes_path), ("_gt.json.gz", "_gt.json")
    forms = (form for ending in endings for form in (ending, ending.upper(), ending.upper().replace("GT", "gt")))
    return next(filter(Path.is_file, (episodes_path.with_name(stem + form) for form in forms)), None)


def read_ground_truth(path: Path) -> dict[str, GroundTruth]:
    return parse_ground_truth(read_json(path, object_pairs_hook=unique_keys), path)


def parse_ground_truth(document: Any, path: Path) -> dict[str, GroundTruth]:
    if not isinstance(document, dict) or not document or "episodes" in document:
        raise InputError(f'{path}: not a ground-truth file, which maps episode ids to "locations" and "actions".')
    truth = {}
    for name, record in document.items():
        try:
            locations = np.array(record["locations"], dtype=np.float64)
            if locations.shape[1:] != (3,) or not np.isfinite(locations).all():
                raise ValueError("its locations are not a list of x, y, z positions")
            actions = tuple(map(float, record.get("actions") or ()))
            if not set(actions) <= set(range(6)):  # RxR's task also looks up and down
                raise ValueError("its actions are not numbers from 0 to 5")
            truth[name] = GroundTruth(locations, tuple(map(int, actions)))
        except MALFORMED as error:
            raise InputError(f"{path}: the ground truth of episode {name} {explain(error)}.") from None
    return truth
