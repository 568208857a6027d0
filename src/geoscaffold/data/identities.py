"""What makes two episodes or scenes the same, as 64-bit hashes that are alike in every layout.

Checkpoints and exports store these hashes, so a change to how they are made needs a new kind of record.
"""

import hashlib
import math
import re
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
from tqdm import tqdm

from geoscaffold.data.episodes import Episode
from geoscaffold.data.layout import Layout

NONE = 0  # in place of a hash that cannot be made
CELL, OFFSET = 0.1, 0.385  # metres; and cells, so that no start given in millimetres lies on an edge
ANY_SCENE = re.compile(r"(mesh|scene|model|habitat)(_[a-z]+)*")  # names that leave it to the folder


def _no_hashes() -> np.ndarray:
    return np.zeros(0, np.int64)


@dataclass(frozen=True)
class Items:
    """Things of one kind. One is among others if any of its `keys` is among their `marks`."""

    keys: np.ndarray = field(default_factory=lambda: np.zeros((0, 1), np.int64))  # (things, ways to know one)
    marks: np.ndarray = field(default_factory=_no_hashes)  # those keys that are enough to tell, sorted

    def __len__(self) -> int:
        return len(self.keys)

    def among(self, marks: np.ndarray) -> np.ndarray:
        if not len(marks):
            return np.zeros(len(self), bool)
        return (marks[np.searchsorted(marks, self.keys).clip(max=len(marks) - 1)] == self.keys).any(1)

    def shared_with(self, other: "Items") -> int:
        """How many of these the other has. Either side may be the one that knows enough to tell."""
        return int(self.among(other.marks).sum()) or int(other.among(self.marks).sum())


@dataclass(frozen=True)
class Identities:
    """What one file or folder holds."""

    episodes: Items = Items()
    questions: Items = Items()
    scenes: Items = Items()
    maps: Items = Items()  # depth images
    scene_names: frozenset[str] = frozenset()
    complete: bool = True  # false if some walks do not say where they are


def hashed(*parts: object) -> int:
    text = "\0".join(map(str, parts)).encode(errors="replace")
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little", signed=True)


def marked(hashes: Iterable[int]) -> Items:
    """Things that one hash tells apart."""
    keys = np.fromiter(hashes, np.int64)
    return Items(keys[:, None], _marks(keys))


@lru_cache(maxsize=4096)
def scene_name(scene: str) -> str:
    """`mp3d/X/X.glb` is `X`, wherever the scenes' folder is taken to begin. HM3D numbers its folders."""
    names = [re.sub(r"^\d{5}-|(\.[A-Za-z]\w*)+$", "", part) for part in reversed(scene.split("/"))]
    return next((name for name in names if name and not ANY_SCENE.fullmatch(name)), names[0])


def of_episodes(episodes: Iterable[Episode]) -> Identities:
    walks = _Walks()
    for episode in episodes:
        walks.add(episode.scene, [episode.instruction], episode.id, episode.start)
    return walks.identities()


def of_trajectories(source: Layout, indices: Iterable[int] | None = None) -> Identities:
    walks, posed = _Walks(), "pose" in source.targets
    chosen = range(len(source)) if indices is None else indices
    for index in tqdm(chosen, "Listing episodes", unit="trajectory", delay=2, leave=False):
        walk, poses = source[index], source.poses(index) if posed else None
        placed = walk.scene != walk.id.rpartition("/")[2]  # else it is only the name of a folder of frames
        start = None if poses is None else poses[0].tolist()
        walks.add(walk.scene * placed, walk.instructions, source.episode_id(index), start, walk.actions.tolist())
    return walks.identities()


class _Walks:
    """An episode is an instruction in a scene, from one start; where a walk has no poses, under one id.

    The words alone are not enough, since generated houses give the same ones from other starts. Nor is the route,
    since each of its instructions is an episode of its own.
    """

    def __init__(self) -> None:
        self.keys, self.marks, self.scenes = array("q"), array("q"), set[str]()

    def add(
        self, scene: str, texts: Sequence[str], id: str, start: Sequence[float] | None, actions: Sequence[int] = ()
    ) -> None:
        self.scenes.add(scene := scene_name(scene))
        cell = start and [math.floor(start[axis] / CELL + OFFSET) for axis in (0, 2)]
        for text in map(plain, texts):
            by_start = hashed(scene, text, cell) if cell else NONE
            by_id, by_words = hashed(scene, text, id), hashed(scene, text)
            by_actions = hashed(text, bytes(actions)) if actions else NONE
            self.keys.extend((by_start, by_id, by_words, by_actions))
            if not scene:
                self.marks.append(by_actions)
            elif len(texts) > 1:  # the id and the start may be those of only one
                self.marks.append(by_words)
            else:
                self.marks.append(by_start or by_id)

    def identities(self) -> Identities:
        episodes = Items(np.array(self.keys, np.int64).reshape(-1, 4), _marks(np.array(self.marks, np.int64)))
        names = frozenset(filter(None, self.scenes))
        return Identities(episodes, scenes=marked(map(hashed, names)), scene_names=names, complete=names == self.scenes)


def _marks(keys: np.ndarray) -> np.ndarray:
    return np.unique(keys[keys != NONE])


def plain(text: str) -> str:
    return " ".join(text.casefold().split())
