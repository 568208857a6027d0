"""Question files: VSI-Bench (official, or Spatial-MLLM's variant), LLaVA conversations and ScanQA."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

from geoscaffold.data.questions import vsi
from geoscaffold.data.questions.rows import read_rows, text
from geoscaffold.errors import InputError, unknown
from geoscaffold.schedule import MAX_QUESTION

OPEN = "open"  # the kind of a question whose file names none
SCANQA = "scanqa"
MARKER = re.compile(r"\s*<(?:image|video)>\s*")  # where LLaVA puts the frames; ours always come first
ASKERS, ANSWERERS = ("human", "user"), ("gpt", "assistant")


@dataclass(frozen=True)
class Question:
    id: str
    video: str  # a video file, a folder of frames or one image, relative to the folder of videos
    turns: tuple[tuple[str, str | None], ...]  # each prompt as the model is to see it, and its answer if known
    kind: str = OPEN
    options: tuple[str, ...] = ()  # "A. left", ...
    alternatives: tuple[str, ...] = ()  # other right answers to the first turn
    scene: str | None = None  # the place that it shows, where several videos show one
    listed: str | None = None  # `video` as its record lists it, if a `data_source` was put in front

    @property
    def listed_video(self) -> str:
        return self.listed or self.video

    @property
    def prompt(self) -> str:
        return self.turns[0][0]

    @property
    def truth(self) -> str | None:
        return self.turns[0][1]


def read_questions(path: Path) -> list[Question]:
    """The questions of a JSON, JSON Lines or parquet file. Each record's fields tell its format."""
    path = Path(path)
    questions: dict[str, Question] = {}
    repeats: Counter[str] = Counter()
    for number, row in enumerate(read_rows(path, "questions"), start=1):
        try:
            question = _checked(_reader(row)(row))
            if "conversations" in row:  # LLaVA's ids are optional, and often name only the video
                name = question.id or str(number)
                repeats[name] += 1
                question = replace(question, id=name if repeats[name] == 1 else f"{name}~{repeats[name]}")
            if question.id in questions:
                raise InputError(f"the id {question.id!r} is used twice.")
        except InputError as error:
            raise InputError(f"{path}, question {number}: {error}") from None
        questions[question.id] = question
    if not questions:
        raise InputError(f"{path}: holds no questions.")
    return list(questions.values())


def single_turns(questions: Iterable[Question]) -> list[Question]:
    """One question for each turn. The second turn of `7` is `7#2`."""
    singles = []
    for question in questions:
        singles.append(replace(question, turns=question.turns[:1]))
        for number, turn in enumerate(question.turns[1:], start=2):
            singles.append(replace(question, id=f"{question.id}#{number}", turns=(turn,), alternatives=()))
    return singles


def is_question(row: Any) -> bool:
    return isinstance(row, Mapping) and any(field in row for field in READERS)


def _reader(row: Mapping[str, Any]) -> Callable[[Mapping[str, Any]], Question]:
    for field, reader in READERS.items():
        if field in row:
            return reader
    raise InputError(f"is in none of the formats that we read, for it has none of the fields {', '.join(READERS)}.")


def _official(row: Mapping[str, Any]) -> Question:
    video = f"{text(row, 'dataset').strip()}/{text(row, 'scene_name').strip()}.mp4"
    truth = _optional(row, "ground_truth")
    question = _benchmark(row, text(row, "id"), video, text(row, "question_type"), text(row, "question"), truth)
    return replace(question, scene=_optional(row, "scene"))


def _spatial_mllm(row: Mapping[str, Any]) -> Question:
    truth = _optional(row, "solution")
    if truth and "<answer>" in truth:
        truth = truth.partition("<answer>")[2].partition("</answer>")[0].strip()
    kind = text(row, "original_question_type")
    return _benchmark(row, text(row, "problem_id"), text(row, "path"), kind, text(row, "problem"), truth)


def _benchmark(row: Mapping[str, Any], id: str, video: str, kind: str, question: str, truth: str | None) -> Question:
    options = () if kind in vsi.NUMERIC else _texts(row, "options")
    if kind in vsi.CHOICE and not options:
        raise InputError(f"a question of type {kind} needs options.")
    if kind not in vsi.KINDS:
        raise unknown("question type", kind, vsi.KINDS)
    if options and truth is not None and truth.lower() not in letters(options):
        raise InputError(f"its answer {truth!r} is not the letter of one of its options.")
    return Question(id, video, ((vsi.prompt(question, options), truth),), kind, options)


def letters(options: Iterable[str]) -> list[str]:
    """In lower case."""
    return [chr(ord("a") + index) for index, _ in enumerate(options)]


def _scanqa(row: Mapping[str, Any]) -> Question:
    answers = _texts(row, "answers")
    turn = vsi.prompt(text(row, "question")), answers[0] if answers else None
    return Question(text(row, "question_id"), text(row, "scene_id"), (turn,), SCANQA, alternatives=answers[1:])


def _llava(row: Mapping[str, Any]) -> Question:
    field = "image" if row.get("video") is None else "video"
    media = _texts(row, field) if isinstance(row.get(field), list) else (_optional(row, field),)
    if len(media) != 1 or not media[0]:
        raise InputError("needs one `video` or `image`: a video file, a folder of frames or a picture.")
    messages = row["conversations"]
    if not isinstance(messages, list) or not all(isinstance(message, Mapping) for message in messages):
        raise InputError("`conversations` must be a list of objects with `from` and `value`.")
    said = []
    for index, message in enumerate(message for message in messages if _speaker(message) != "system"):
        if _speaker(message) not in (due := ANSWERERS if index % 2 else ASKERS):
            raise InputError(f"its speakers must alternate: expected {due[0]!r}, not {_speaker(message)[:60]!r}.")
        said.append(_optional(message, "value") if index % 2 else MARKER.sub("\n", text(message, "value")).strip())
    if not said:
        raise InputError("its conversation is empty.")
    turns = tuple((prompt or "", answer) for prompt, answer in zip(said[::2], [*said[1::2], None], strict=False))
    notes = row["metadata"] if isinstance(row.get("metadata"), Mapping) else {}
    kind = SCANQA if str(notes.get("dataset")).strip().lower() == SCANQA else _optional(notes, "question_type") or OPEN
    others = list(_texts(notes, "answers"))
    if (truth := turns[0][1]) in others:  # CIDEr would count it twice
        others.remove(truth)
    id, scene = _optional(row, "id") or "", _optional(notes, "scene")
    question = Question(id, media[0], turns, kind, alternatives=tuple(others), scene=scene)
    if isinstance(row.get("data_source"), str) and (folder := _optional(row, "data_source")):
        return replace(question, video=_posix(folder, media[0]), listed=_posix(media[0]))
    return question


def _speaker(message: Mapping[str, Any]) -> str:
    return text(message, "from").strip().lower()


def _checked(question: Question) -> Question:
    if any(len(words or "") > MAX_QUESTION for turn in question.turns for words in turn):
        raise InputError(f"a prompt or answer is over the limit of {MAX_QUESTION:,} characters.")
    for _, truth in question.turns:
        if question.kind in vsi.NUMERIC and truth is not None and not 0 < (vsi.number(truth) or 0) < math.inf:
            raise InputError(f"its answer must be a positive number, not {truth!r}.")
    return replace(question, id=question.id.strip(), video=_posix(question.video))


def _posix(*parts: str) -> str:
    return str(PurePosixPath(*(part.replace("\\", "/") for part in parts)))


def _optional(row: Mapping[str, Any], field: str) -> str | None:
    value = row.get(field)
    return None if value is None or (isinstance(value, str) and not value.strip()) else text(row, field).strip()


def _texts(row: Mapping[str, Any], field: str) -> tuple[str, ...]:
    values = row.get(field) or []
    if not isinstance(values, list):
        raise InputError(f"`{field}` must be a list.")
    return tuple(text({field: value}, field) for value in values)


READERS = {"conversations": _llava, "scene_name": _official, "problem_id": _spatial_mllm, "question_id": _scanqa}
