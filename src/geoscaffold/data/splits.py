"""Which data is for evaluation, as far as it says so itself: by its name, or by its scenes."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

_SPLIT = r"(?:val(?:idation)?_?(?:un)?seen|(?:mini|train)?val|validation|eval|test(?:_challenge|_standard)?)(?:set)?"
WORD, ENDING = re.compile(rf"(?<![a-z]){_SPLIT}(?![a-z])"), re.compile(rf"(?<![a-z]){_SPLIT}$")
TRAIN = re.compile(r"(?<![a-z])train(ing)?(?![a-z])")
NUMBERED_TRIAL = re.compile(r"^test_(?=(run|try|trial)_?\d*$)")  # a folder such as `test_run3` is a try, not a split
HOMES = Path("/home"), Path("/Users")
UNSEEN_HOUSE = re.compile(r"unseen_-?\d+_\d{4,}")  # as `houses` names them
# Matterport3D's buildings, as R2R-CE v1-3 uses them.
R2R_SCENES = {
    "val_unseen": (
        *("2azQ1b91cZZ", "8194nk5LbLH", "EU6Fwq7SyZv", "QUCTc6BB5sX", "TbHJrupSAjP", "X7HyMhZNoso"),
        *("Z6MFQCViBuw", "oLBMNvg9in8", "pLe4wQe7qrG", "x8F5xyUWy9e", "zsNo4HB9uLZ"),
    ),
    "test": (
        *("2t7WUuJeko7", "5ZKStnWn8Zo", "ARNzJeq3xxb", "RPmz2sHmrrY", "UwV83HsGsw3", "Vt2qJdWjCF2"),
        *("WYY7iVyf5p8", "YFuZgdQ5vWj", "YVUC4YcDtcY", "fzynW3qQPVF", "gYvKGZ5eRqb", "gxdoqLR6rwA"),
        *("jtcxE69GiFV", "pa4otMbVnkk", "q9vSo1VnCiC", "rqfALeAoiTq", "wc2JMjhGNzB", "yqstnuAEVhm"),
    ),
}


def evaluation_word(name: str) -> str | None:
    """The evaluation split that is a whole word of this name."""
    return found[0] if (found := WORD.search(_words(name))) else None


def named_split(path: Path, by_folder: bool = True) -> str | None:
    """The evaluation split in the name of a file or folder, or of what it links to.

    Unless that name says `train`, the folder around it counts too, but only if its name ends in the split: many a
    `test_run` holds training data.
    """
    for place in (Path(os.path.abspath(path)), path.resolve()):  # noqa: PTH100 (it keeps links, and drops `..`)
        if not _is_home(place) and (word := evaluation_word(NUMBERED_TRIAL.sub("", place.name))):
            return word
        inherits = by_folder and not TRAIN.search(_words(place.name)) and not _is_home(place.parent)
        if inherits and (found := ENDING.search(_words(place.parent.name))):
            return found[0]
    return None


def known_splits(split: str | None, held_out: str | None) -> frozenset[str]:
    """From an episode file's `split_of` and `named_split`. The latter decides whether it is for evaluation."""
    return frozenset(filter(None, [held_out or (None if evaluation_word(split or "") else split)]))


def held_out_scene(scenes: Iterable[str]) -> str | None:
    """The first of these scenes that a benchmark keeps for evaluation, and which, as the rest of a sentence."""
    for scene in sorted(scenes):
        if UNSEEN_HOUSE.fullmatch(scene):
            return f"shows {scene}, a generated house of the evaluation split val_unseen"
        for split, names in R2R_SCENES.items():
            if scene in names:
                return f"shows {scene}, a scene of R2R's evaluation split {split}"
    return None


def _words(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])|[ -]", "_", name).lower()


def _is_home(folder: Path) -> bool:
    return folder.parent in HOMES or str(folder) == os.path.expanduser("~")  # noqa: PTH111 (it never raises)
