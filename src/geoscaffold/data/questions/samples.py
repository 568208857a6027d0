"""Questions as training samples: from question files, and the trajectory summaries derived from navigation."""

from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from tqdm import tqdm

from geoscaffold.data.held_out import Part
from geoscaffold.data.questions.identities import of_questions, scan_of
from geoscaffold.data.questions.records import Question, read_questions
from geoscaffold.data.questions.rooms import find_room, read_room
from geoscaffold.data.questions.videos import find_video, read_video
from geoscaffold.data.splits import named_split
from geoscaffold.data.trajectories import Trajectories
from geoscaffold.digests import combined, of_groups, of_path
from geoscaffold.errors import InputError
from geoscaffold.files import content_hash
from geoscaffold.rig import Rig
from geoscaffold.scans import PointSettings
from geoscaffold.schedule import check_instruction
from geoscaffold.window import Exchange, squash_frame, walk_key

SUMMARY = "Describe the route that this video takes, as an instruction."
KEPT_BYTES = 64 * 2**20  # of decoded videos, for each file in each loader process


@dataclass
class QuestionSource:
    """A file of questions with their answers.

    Args:
        path: LLaVA conversations, ScanQA, or questions in VSI-Bench's format.
        videos: The folder that its videos, frame folders or images are in; null for `videos` beside the file or
            beside the file's folder.
        weight: How many times each question is seen in an epoch. With 0.25, a fresh quarter is drawn each time.
        rooms: A folder of scanned rooms as `.ply` files named after the videos, for VEME's episodic loss.
    """

    path: Path
    videos: Path | None = None
    weight: float = 1.0
    rooms: Path | None = None


class QuestionFile:
    """Opening it checks that every question has its answers and its video."""

    def __init__(self, source: QuestionSource) -> None:
        self.path, self.questions = source.path, read_questions(source.path)
        for question in self.questions:
            if any(answer is None for _, answer in question.turns):
                raise InputError(f"{self.path}: question {question.id} has no answer to train on.")
        beside = (folder / "videos" for folder in self.path.absolute().parents[:2])
        self.videos = source.videos or next(filter(Path.is_dir, beside), self.path.parent / "videos")
        self.by_video = {question.video: question for question in self.questions}
        self.content = content_hash((question.listed_video, question.turns) for question in self.questions)
        self._check_videos()
        asked = self.by_video.values()
        found = {one.video: find_room(source.rooms, one.listed_video) for one in asked} if source.rooms else {}
        self.rooms = {video: path for video, path in found.items() if path}
        if source.rooms and not self.rooms:
            raise InputError(f"{source.rooms}: has no .ply file for any video of {self.path}.")
        self._kept: OrderedDict[str, np.ndarray] = OrderedDict()

    def __len__(self) -> int:
        return len(self.questions)

    def sample(self, index: int, rig: Rig, frames: int, points: PointSettings | None) -> tuple[Exchange, np.ndarray]:
        question = self.questions[index]
        shown, room = self._frames(question, rig, frames), self.rooms.get(question.video)
        return Exchange(
            name=f"{self.path}, question {question.id}",
            turns=tuple((prompt, answer or "") for prompt, answer in question.turns),
            episode=str(self.videos / question.video),
            steps=tuple(range(len(shown))),
            cloud=read_room(room, points.voxel, points.limit) if room and points else None,
        ), shown

    def part(self) -> Part:
        found = {name: find_video(self.videos, one) for name, one in self.by_video.items() if not scan_of(one)}
        files = {name: [path] for name, path in found.items() if path.is_file()}  # many at once, which is quicker
        digests = {name: combined([one]).digest for name, one in zip(files, of_groups(files.values()), strict=True)}
        digests |= {name: of_path(path).digest for name, path in found.items() if name not in files}
        return Part(self.path, [named_split(self.path)], of_questions(self.questions, digests))

    def widest(self) -> int:
        """The longer side of the largest frame in a few of its videos."""
        some = list(self.by_video.values())[:: -(-len(self.by_video) // 8)]
        return max(max(read_video(self.videos, question, 1)[0].shape[:2]) for question in some)

    def _frames(self, question: Question, rig: Rig, count: int) -> np.ndarray:
        if question.video not in self._kept:
            shown = np.stack(read_video(self.videos, question, count, lambda rgb: squash_frame(rgb, rig)))
            while self._kept and len(self._kept) * count * shown[0].nbytes > KEPT_BYTES:
                self._kept.popitem(last=False)
            self._kept[question.video] = shown
        return self._kept[question.video]

    def _check_videos(self) -> None:
        faults = []
        for question in tqdm(self.by_video.values(), "Finding videos", delay=2):
            try:
                find_video(self.videos, question)
            except InputError as error:
                faults.append(str(error))
        if faults:
            raise InputError(
                f"{self.path}: {len(faults):,} of its {len(self.by_video):,} videos are missing. "
                f"{' '.join(faults[:3])} Give their folder as `videos`, or take their questions out."
            )


class Summaries:
    """VEME's auxiliary task: given frames spread over a whole walk, say its instruction."""

    def __init__(self, source: Trajectories) -> None:
        self.source, self.content, self._ends = source, source.content, np.cumsum(source.instruction_counts)

    def __len__(self) -> int:
        return int(self._ends[-1])

    def sample(self, index: int, rig: Rig, frames: int, points: PointSettings | None) -> tuple[Exchange, np.ndarray]:
        walk = int(np.searchsorted(self._ends, index, side="right"))
        trajectory = self.source[walk]
        steps = np.unique(np.linspace(0, len(trajectory.actions) - 1, frames).round().astype(int)).tolist()
        return Exchange(
            name=f"{self.source.path}, the summary of trajectory {trajectory.id}",
            turns=((SUMMARY, check_instruction(trajectory.instructions[index - self._ends[walk]])),),
            episode=walk_key(trajectory.scene, trajectory.actions),
            steps=tuple(steps),
        ), np.stack([squash_frame(rgb, rig) for rgb in self.source.rgb(walk, steps)])
