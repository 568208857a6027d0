"""The `answer` command."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from tqdm import tqdm

from geoscaffold.data.questions.identities import of_questions
from geoscaffold.data.questions.records import Question, read_questions, single_turns
from geoscaffold.data.questions.videos import find_video, read_video
from geoscaffold.data.trained_on import TrainedOn
from geoscaffold.digests import Content, of_path
from geoscaffold.errors import InputError, refuse_without, require_positive
from geoscaffold.evaluation.results import made_with, parts, save, saved
from geoscaffold.evaluation.trials import GREY
from geoscaffold.files import sha256, taking_paths
from geoscaffold.frames import sample_frames
from geoscaffold.outputs import Output, claim
from geoscaffold.provenance import Provenance, is_later
from geoscaffold.questions import results
from geoscaffold.questions.scoring import Row
from geoscaffold.schedule import MAX_QUESTION
from geoscaffold.workers import Worker, spread

if TYPE_CHECKING:
    from geoscaffold.answering import Answerer

MAX_TOKENS = 4096


@taking_paths
def answer(
    export: str | Path,
    /,
    *,
    questions: Path | None = None,
    videos: Path | None = None,
    out: Path | None = None,
    video: Path | None = None,
    question: str | None = None,
    frames: int | None = None,
    max_tokens: int = 16,
    blank_frames: bool = False,
    workers: int = 1,
    device: str | None = None,
    overwrite: bool = False,
) -> dict[str, Any] | str:
    """Answer and score a file of questions about videos, or answer one question. Run it again to resume.

    In Python it returns the summary, or the one answer.

    Args:
        export: An export, as a folder or a hub name.
        questions: VSI-Bench (official or Spatial-MLLM's), LLaVA conversations or ScanQA: JSON, JSON Lines or parquet.
        videos: The folder that the questions' video paths start from.
        out: The folder for `answers.jsonl` and `summary.json`.
        video: One video, folder of frames or image, to ask `--question` about.
        question: One question, which the model sees as typed.
        frames: How many evenly spaced frames to show. By default, as many as the model was trained with.
        max_tokens: The longest answer. VSI-Bench allows 16.
        blank_frames: Show only grey frames, to measure what the questions alone give away.
        workers: Processes, spread over the GPUs present.
        device: Where the model runs, such as `cpu` or `cuda:1`.
        overwrite: Replace earlier results in the folder, once a video has been answered.
    """
    require_positive(frames=frames, max_tokens=max_tokens, workers=workers)
    from geoscaffold.answering import MAX_FRAMES

    if (frames or 0) > MAX_FRAMES or max_tokens > MAX_TOKENS:
        raise InputError(f"The limits are {MAX_FRAMES:,} for --frames and {MAX_TOKENS:,} for --max-tokens.")
    job = Job(export, device, frames, max_tokens, blank_frames)
    if video and question is not None and not (questions or videos):
        refuse_without("--questions", out=out, workers=workers > 1, overwrite=overwrite)
        print(said := job.answer_one(video, question))
        return said
    if not (questions and videos and out) or video or question is not None:
        raise InputError("Give either --questions, --videos and --out, or --video and --question.")
    return _answer_file(job, questions, videos, out, workers, overwrite)


@dataclass(frozen=True)
class Video:
    """All the questions about one video."""

    folder: Path
    questions: Sequence[Question]
    content: Content | None = None  # None if it is missing
    size: int | None = None

    @classmethod
    def find(cls, folder: Path, questions: Sequence[Question]) -> "Video":
        try:
            path = find_video(folder, questions[0])
            size = sum(file.stat().st_size for file in path.glob("[!.]*")) if path.is_dir() else path.stat().st_size
            return cls(folder, questions, of_path(path), size)
        except (InputError, OSError):
            return cls(folder, questions)

    @property
    def name(self) -> str:
        return self.questions[0].video

    def row(self) -> Row:
        return {"video": self.name, "bytes": self.size, "digest": self.content and self.content.digest}

    def is_answered_by(self, row: Row, made: float) -> bool:
        """Answers outlast their video. A row without a digest knows it only by size, and by when it was `made`."""
        if row["error"] or self.content is None:
            return not row["error"]
        if "digest" in row:
            return row["digest"] == self.content.digest
        return row["bytes"] == self.size and not is_later(self.content.modified, made)


@dataclass(frozen=True)
class Job:
    export: str | Path
    device: str | None
    frames: int | None
    max_tokens: int
    blank: bool

    def answer_one(self, video: Path, question: str) -> str:
        if not video.exists():
            raise InputError(f"{video}: no such video, image or folder of frames.")
        if not 0 < len(question.strip()) <= MAX_QUESTION:
            raise InputError(f"--question must have 1 to {MAX_QUESTION:,} characters.")
        answerer = self._load(Worker())
        return self._ask(answerer, sample_frames(video, *self._sampling(answerer)), [question])[0]

    def run(self, videos: Sequence[Video], worker: Worker) -> Iterator[Row]:
        """A row for each video. The next one is decoded while the model works."""
        answerer = self._load(worker)
        with ThreadPoolExecutor(1) as decoder:

            def decode(video: Video) -> Future[list[np.ndarray]]:
                return decoder.submit(read_video, video.folder, video.questions[0], *self._sampling(answerer))

            coming = map(decode, videos)
            ahead = next(coming)
            for video in videos:
                current, ahead = ahead, next(coming, ahead)
                row: Row = video.row() | {"frames": None, "answers": {}, "error": None}
                try:
                    frames = current.result()
                except InputError as error:
                    yield row | {"error": str(error)}
                    continue
                said = self._ask(answerer, frames, [question.prompt for question in video.questions])
                ids = [question.id for question in video.questions]
                yield row | {"frames": len(frames), "answers": dict(zip(ids, said, strict=True))}

    def _load(self, worker: Worker) -> "Answerer":
        from geoscaffold.answering import Answerer

        return Answerer.load(self.export, worker.device(self.device))

    def _sampling(self, answerer: "Answerer") -> tuple[int, Callable[[np.ndarray], np.ndarray]]:
        """How many frames to take, and how to shrink each as it is read."""
        from geoscaffold.window import squash_frame

        return self.frames or answerer.frames, partial(squash_frame, rig=answerer.policy.settings.rig)

    def _ask(self, answerer: "Answerer", frames: list[np.ndarray], prompts: list[str]) -> list[str]:
        shown = [np.full_like(frame, GREY) for frame in frames] if self.blank else frames
        return [said.strip() for said in answerer.answer(shown, prompts, self.max_tokens)]


def _answer_file(job: Job, questions: Path, folder: Path, out: Path, workers: int, overwrite: bool) -> Row:
    asked = single_turns(read_questions(questions))
    grouped = defaultdict(list)
    for question in asked:
        grouped[question.video].append(question)
    groups = tqdm(grouped.values(), "Finding videos", unit="video", delay=2, leave=False)
    videos = [Video.find(folder, group) for group in groups]
    if all(video.content is None for video in videos):
        raise InputError(f"{folder}: holds none of the videos that {questions} names, such as {asked[0].video!r}.")

    from geoscaffold.bundle import TRAINED_ON, locate, read_header
    from geoscaffold.training.agents import fingerprint

    export = locate(job.export)
    read_header(export)
    record = TrainedOn.read(export / TRAINED_ON)
    settings = {"model": fingerprint(export), "questions_sha256": sha256(questions), "frames": job.frames}
    settings |= {"max_tokens": job.max_tokens, "blank_frames": job.blank}
    versions = {name: version(name) for name in ("geoscaffold", "torch", "transformers", "av")}
    with claim(out, results.FOLDER, Provenance(settings), overwrite, reads=[questions]) as output:
        latest = {} if output.replacing else _latest(out, videos)
        made = min(map(os.path.getmtime, parts(out)), default=0)
        done = {v.name for v in videos if v.name in latest and v.is_answered_by(latest[v.name], made)}
        with closing(spread(job.run, [video for video in videos if video.name not in done], workers)) as rows:
            shown = tqdm(rows, "Answering", len(videos), initial=len(done), unit="video")
            unsaved = save(out, _outdating(output, shown), versions, lambda row: row["error"] is None)
        latest = {row["video"]: row for row in unsaved} or _latest(out, videos)
        versions = made_with(latest.values())
        if all(row["error"] for row in latest.values()):
            raise InputError(f"None of the {len(videos):,} videos can be read. {latest[asked[0].video]['error']}")
        answers = {q.id: {**latest[q.video], "answer": latest[q.video]["answers"].get(q.id)} for q in asked}
        names = {"export": str(job.export), "questions_file": str(questions), "videos_folder": str(folder)}
        digests = {v.name: v.content.digest if v.content else latest[v.name].get("digest") for v in videos}
        overlap = record.overlap(of_questions(asked, digests))
        summary = results.write_results(out, asked, answers, {**names, **settings, "versions": versions}, overlap)
    if job.blank:
        print("With blank frames.")
    results.announce(summary, out)
    return summary


def _outdating(output: Output, rows: Iterable[Row]) -> Iterator[Row]:
    """The summary goes once there is a row that it does not total."""
    for row in rows:
        if not output.replacing:
            output.remove(output.folder / results.SUMMARY)
        yield row


def _latest(out: Path, videos: Sequence[Video]) -> dict[str, Row]:
    """The latest row of each video. A stored row may name it without its `data_source`, so its answers identify it."""
    names = {question.id: video.name for video in videos for question in video.questions}
    latest = {}
    for row in saved(out):
        for name in {names[id] for id in row["answers"]} or {row["video"]}:
            latest[name] = row
    return {video.name: latest[video.name] for video in videos if video.name in latest}
