"""Finding and sampling the video that a question is about."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath

import numpy as np

from geoscaffold.data.questions.records import Question
from geoscaffold.errors import InputError
from geoscaffold.frames import VIDEO_SUFFIXES, sample_frames

SCANNET_SCENE = re.compile(r"scene\d{4}_\d{2}")
SCANNET_FOLDERS = "posed_images", "scannet/posed_images", "."


def find_video(videos: Path, question: Question) -> Path:
    """The file or folder that the question names. A video and the folder of its frames stand in for each other."""
    named = Path(videos) / question.video
    try:
        for path in (form for name in _names(question) for form in _forms(Path(videos) / name)):
            if path.exists():
                return path / "color" if (path / "color").is_dir() else path  # as ScanNet's exporter lays frames out
    except OSError as error:
        raise InputError(f"{named}: cannot be read ({error.strerror}).") from None
    elsewhere = f", here or at {Path(videos) / question.listed}" if question.listed else ""
    raise InputError(f"{named}: no such video, image or folder of frames{elsewhere}.")


def _names(question: Question) -> Iterator[str]:
    yield question.video
    if question.listed:  # many unpack all of a data set's subsets into one folder
        yield question.listed
    # Files say `scannet/SCENE` or `SCENE`, wherever the frames are kept. The name alone identifies the scan.
    if SCANNET_SCENE.fullmatch(scene := PurePosixPath(question.video).stem):
        yield from (f"{folder}/{scene}" for folder in SCANNET_FOLDERS)


def _forms(named: Path) -> Iterator[Path]:
    yield named
    stem = named.with_suffix("") if named.suffix.lower() in VIDEO_SUFFIXES else named
    yield from (Path(f"{stem}{form}") for suffix in VIDEO_SUFFIXES for form in (suffix, suffix.upper()))
    yield stem


def read_video(
    videos: Path, question: Question, count: int, keep: Callable[[np.ndarray], np.ndarray] = np.asarray
) -> list[np.ndarray]:
    """`sample_frames` of the question's video."""
    return sample_frames(find_video(videos, question), count, keep)
