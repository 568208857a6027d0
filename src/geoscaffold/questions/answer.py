"""The `answer` command."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from tqdm import tqdm

from geoscaffold.data.questions.records import Question, read_questions, single_turns
from geoscaffold.data.questions.videos import find_video, read_video
from geoscaffold.errors import InputError, refuse_without, require_positive
from geoscaffold.evaluation.results import made_with, save, saved
from geoscaffold.evaluation.trials import GREY
from geoscaffold.files import claim, sha256, taking_paths
from geoscaffold.frames import sample_frames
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
        overwrite: Replace earlier results in the folder.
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

    @property
    def name(self) -> str:
        return self.questions[0].video

    def size(self) -> int | None:
        """In bytes, which tells a replaced video from a moved one. None if it is missing."""
        try:
            path = find_video(self.folder, self.questions[0])
            return sum(file.stat().st_size for file in path.glob("[!.]*")) if path.is_dir() else path.stat().st_size
        except (InputError, OSError):
            return None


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
                row: Row = {"video": video.name, "bytes": video.size(), "frames": None, "answers": {}, "error": None}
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
    videos = [Video(folder, group) for group in grouped.values()]
    sizes = {video.name: video.size() for video in videos}
    if all(size is None for size in sizes.values()):
        raise InputError(f"{folder}: holds none of the videos that {questions} names, such as {asked[0].video!r}.")

    from geoscaffold.bundle import locate, read_header
    from geoscaffold.training.agents import fingerprint

    export = locate(job.export)
    read_header(export)
    settings = {"model": fingerprint(export), "questions_sha256": sha256(questions), "frames": job.frames}
    settings |= {"max_tokens": job.max_tokens, "blank_frames": job.blank}
    versions = {name: version(name) for name in ("geoscaffold", "torch", "transformers", "av")}
    with claim(out, results.KIND, results.VERSION, settings, overwrite, owns=results.OWNED, reads=[questions]):
        latest = _latest(out, videos)
        done = {name for name, row in latest.items() if not row["error"] and sizes[name] in (None, row["bytes"])}
        if todo := [video for video in videos if video.name not in done]:
            (out / results.SUMMARY).unlink(missing_ok=True)
            with closing(spread(job.run, todo, workers)) as rows:
                save(out, tqdm(rows, "Answering", len(videos), initial=len(done), unit="video"), versions)
        latest = _latest(out, videos)
        versions = made_with(latest.values())
        if all(row["error"] for row in latest.values()):
            raise InputError(f"None of the {len(videos):,} videos can be read. {latest[asked[0].video]['error']}")
        answers = {q.id: {**latest[q.video], "answer": latest[q.video]["answers"].get(q.id)} for q in asked}
        names = {"export": str(job.export), "questions_file": str(questions), "videos_folder": str(folder)}
        summary = results.write_results(out, asked, answers, {**names, **settings, "versions": versions})
    if job.blank:
        print("With blank frames.")
    results.announce(summary, out)
    return summary


def _latest(out: Path, videos: Sequence[Video]) -> dict[str, Row]:
    """The latest row of each video. A stored row may name it without its `data_source`, so its answers identify it."""
    names = {question.id: video.name for video in videos for question in video.questions}
    latest = {}
    for row in saved(out):
        for name in {names[id] for id in row["answers"]} or {row["video"]}:
            latest[name] = row
    return {video.name: latest[video.name] for video in videos if video.name in latest}
