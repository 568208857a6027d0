"""The guard that keeps held-out data out of training."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from geoscaffold.data.identities import Identities, of_trajectories
from geoscaffold.data.layout import Layout
from geoscaffold.data.splits import evaluation_word, held_out_scene, named_split
from geoscaffold.errors import InputError
from geoscaffold.text import counted

WAYS_OUT = "Keep it out of training, or if you mean it, as for a final model, set data.allow_held_out to true."


@dataclass(frozen=True)
class Part:
    """One file or folder of a run's data."""

    path: Path
    splits: Iterable[str | None]  # as its names and its manifest give them
    holds: Identities = field(default_factory=Identities)

    @classmethod
    def walked(cls, source: Layout, indices: Iterable[int] | None = None) -> "Part":
        named = named_split(source.path, by_folder=not source.splits)
        return cls(source.path, [*source.splits, named], of_trajectories(source, indices))

    @property
    def evaluation_splits(self) -> list[str]:
        return sorted(filter(evaluation_word, filter(None, self.splits)))

    def objection(self) -> str | None:
        """What it says of itself against being trained on, as the rest of a sentence."""
        named = [f"is named as, or made from, the evaluation split {split}" for split in self.evaluation_splits]
        return held_out_scene(self.holds.scene_names) or next(iter(named), None)

    def notes(self) -> list[str]:
        """For `check`."""
        objection = self.objection()
        return [f"This {objection}, which is for evaluation and not for training."] if objection else []


def folder_part(folder: Path, files: Iterable[str | Path]) -> Part:
    """A folder of images, whose inner folders may be named for splits or scenes."""
    inner = {part for name in files for part in Path(name).parent.parts}
    return Part(folder, [named_split(folder), *map(evaluation_word, inner)], Identities(scene_names=frozenset(inner)))


def refuse_held_out(trained: Sequence[Part]) -> None:
    for part in trained:
        if objection := part.objection():
            raise InputError(f"{part.path}: {objection}. {WAYS_OUT}")


def refuse_shared(trained: Sequence[Part], held: Part, setting: str) -> None:
    """Validation may share scenes and videos with training, as val_seen does, unless its split is an unseen one."""
    kinds = {"episodes": "episode", "questions": "question", "maps": "depth map"}
    if any("unseen" in split for split in held.evaluation_splits):
        kinds["scenes"] = "scene"
    for part in trained:
        for kind, noun in kinds.items():
            if count := getattr(held.holds, kind).shared_with(getattr(part.holds, kind)):
                shared = f"shares {counted(count, noun)} with {held.path}"
                raise InputError(f"{part.path}: {shared}, which {setting} holds out. {WAYS_OUT}")
