"""What `check` says about questions and answers."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

from geoscaffold.data.held_out import Part
from geoscaffold.data.questions.identities import of_questions
from geoscaffold.data.questions.records import Question, read_questions, single_turns
from geoscaffold.data.questions.videos import find_video, read_video
from geoscaffold.data.splits import named_split
from geoscaffold.errors import InputError
from geoscaffold.files import check_format, read_json, read_manifest, sha256
from geoscaffold.questions import results
from geoscaffold.questions.scoring import most_frequent, read_answers
from geoscaffold.workers import Worker, cores, spread

VIDEOS_PER_WORKER, MOST_WORKERS = 100, 16


def questions(path: Path, videos: Path | None, quick: bool) -> dict[str, Any]:
    records = read_questions(path)
    asked = single_turns(records)
    examples = list({question.video: question for question in asked}.values())
    report: dict[str, Any] = {
        "kind": "questions",
        "questions": len(asked),
        "records": len(records),
        "videos": len(examples),
        "kinds": dict(Counter(question.kind for question in asked)),
        "with_answers": sum(question.truth is not None for question in asked),
        "most_frequent_answer_scores": most_frequent(asked)["overall"],
        "sample": {"video": asked[0].video, "prompt": asked[0].prompt, "answer": asked[0].truth},
        "sha256": sha256(path),
        "notes": Part(path, [named_split(path)], of_questions(examples, {q.video: None for q in examples})).notes(),
    }
    if videos is None:
        return report | {"notes": [*report["notes"], "Pass --videos to look for missing and broken videos."]}
    if not videos.is_dir():
        raise InputError(f"{videos}: no such folder.")
    workers = 1 if quick else min(cores(), MOST_WORKERS, 1 + len(examples) // VIDEOS_PER_WORKER)
    found = spread(partial(_inspect, videos, quick), examples, workers)
    faults = sorted(filter(None, tqdm(found, "Checking", len(examples), unit="video", delay=1, leave=False)))
    counts = Counter(cause for cause, _ in faults)
    report |= {"missing_videos": counts["missing"], "broken_videos": None if quick else counts["broken"]}
    return report | {"faults": [message for _, message in faults]}


def _inspect(videos: Path, quick: bool, examples: Sequence[Question], _: Worker) -> Iterator[tuple[str, str] | None]:
    for question in examples:
        cause = "missing"
        try:
            find_video(videos, question)
            cause = "broken"
            if not quick:
                read_video(videos, question, 32, lambda rgb: rgb[:0].copy())  # decoded and dropped
            yield None
        except InputError as error:
            yield cause, str(error)


def answers(path: Path) -> dict[str, Any]:
    given = read_answers(path)
    unanswered = sum(row["answer"] is None for row in given.values())
    return {"kind": "answers", "questions": len(given), "unanswered": unanswered, "sha256": sha256(path)}


def folder(path: Path) -> dict[str, Any]:
    settings = read_manifest(path, results.KIND, results.VERSION)
    if not (path / results.SUMMARY).is_file():
        return {
            "kind": results.KIND,
            **settings,
            "faults": [f"{path}: unfinished. Run the command that began it again."],
        }
    summary = read_json(path / results.SUMMARY)
    check_format(path / results.SUMMARY, summary, results.SUMMARY_KIND, results.VERSION)
    faults = list(summary.pop("failed_videos").values())
    if (count := len(read_answers(path / results.ANSWERS))) != summary["questions"]:
        faults.append(f"{path / results.ANSWERS}: holds {count:,} of {summary['questions']:,} questions.")
    return {**summary, "kind": results.KIND, "faults": faults}
