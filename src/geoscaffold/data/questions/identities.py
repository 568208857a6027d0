"""What makes two questions, or the places that they are about, the same. Checkpoints and exports store the hashes."""

from array import array
from collections.abc import Iterable, Mapping
from pathlib import PurePosixPath

from geoscaffold.data.identities import Identities, Items, hashed, marked, plain, scene_name
from geoscaffold.data.questions import vsi
from geoscaffold.data.questions.records import Question
from geoscaffold.data.questions.videos import SCANNET_SCENE


def of_questions(questions: Iterable[Question], digests: Mapping[str, str | None]) -> Identities:
    """A key for each turn. `digests` has those of the videos, other than ScanNet's."""
    asked, videos, places, names = array("q"), set(), set(), set()
    for question in questions:
        scan = scan_of(question)
        videos.add(video := scan or digests[question.video] or question.video)
        asked.extend(hashed(video, _asked(prompt)) for prompt, _ in question.turns)
        if scene := question.scene or scan:
            names.add(scene := _room(scene_name(scene)))
        places.add(scene or video)
    # The videos are marks too, for a file that has them without their scenes.
    scenes = Items(marked(map(hashed, places)).keys, marked(map(hashed, places | videos)).marks)
    return Identities(questions=marked(asked), scenes=scenes, scene_names=frozenset(names))


def scan_of(question: Question) -> str | None:
    """A ScanNet scan is the same as a video and as frames, so it goes by its name."""
    return stem if SCANNET_SCENE.fullmatch(stem := PurePosixPath(question.video).stem) else None


def _room(scene: str) -> str:
    """ScanNet's `_00` and `_01` are scans of one room."""
    return scene.rpartition("_")[0] if SCANNET_SCENE.fullmatch(scene) else scene


def _asked(prompt: str) -> str:
    """Less the lines that we put around a benchmark's question, which the same question as a conversation lacks."""
    return plain(prompt.removeprefix(vsi.OPENING).removesuffix(vsi.ASK_WORD).removesuffix(vsi.ASK_LETTER))
