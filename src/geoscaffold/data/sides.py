"""Left and right in English instructions. Many a "right" names no side, and for some there is no telling."""

import re
from difflib import get_close_matches
from functools import lru_cache

WORD = re.compile(r"[A-Za-z']+|\S")
SIDE = re.compile(r"(left|right)(most|hand|side|wards?)?")
OTHER = {"left": "right", "right": "left"}
ENGLISH = {"the", "and", "turn", "walk", "left", "right"}  # an instruction with none of these may be in any language
# Directions that a mirror changes too, and that are not rewritten.
HANDED = re.compile(
    r"clock ?wise|\bo\W?clock|\b(north|south|east|west)|\b(port|starboard|ccw|cw|rite|write|rt|lt)\b|\b[lr]\b(?!')"
)
LOOKALIKES = {"bright", "upright", "light", "night", "sight", "eight", "tight", "might", "leftover", "leftovers"}


def _words(text: str) -> set[str]:
    return set(text.split())


ENDS = _words(". , ; : ! ? ) and then or again until") | {""}  # no "right" that means "exactly" comes before these
OF_A_SIDE = _words("of side hand")
NAMING = _words(
    "the a an another your its my their first second third fourth next last far extreme immediate slight slightly "
    "sharp sharply hard quick make take veer veering bear bearing"
)
TURNING = _words("turn turns turning")
MOVING = _words("go going walk walking head move moving keep stay continue proceed curve exit on to then and degrees")
HALTING = _words("stop stopping wait waiting stand standing")
# What "right" comes before when it means "exactly", as it may in "turn right after the sofa".
EXACTLY = _words("before after next here there away in by beside behind near inside outside between under past as when")
CORRECT = _words("angle angles way place spot direction one room")  # "the right way"
NO_SIDE = _words("all is are was were be been have has had just you you've that's it's steps stairs")  # "you just left"


def swap_sides(instruction: str) -> str | None:
    """The instruction for a mirrored walk, or None if any word leaves a doubt."""
    found = list(WORD.finditer(instruction))
    words = [match[0].lower() for match in found]
    if ENGLISH.isdisjoint(words) or HANDED.search(instruction.lower()) or any(map(_doubtful, words)):
        return None
    swapped, padded = instruction, ["", "", *words, ""]
    for place, match in reversed(list(enumerate(found))):
        if side := SIDE.fullmatch(words[place]):
            names_side = bool(side[2]) or _names_side(*padded[place : place + 4])
            if names_side is None:
                return None
            if names_side:
                case = str.upper if match[0].isupper() else str.capitalize if match[0][0].isupper() else str.lower
                swapped = swapped[: match.start()] + case(OTHER[side[1]] + (side[2] or "")) + swapped[match.end() :]
    return swapped


def _names_side(earlier: str, before: str, word: str, after: str) -> bool | None:
    if after in OF_A_SIDE:
        return True
    if after in ENDS:
        return None if before in NO_SIDE | HALTING else True
    if word == "left":
        leading = before in NAMING | TURNING or (before in MOVING and after not in ("the", "a", "it"))
        return True if leading and after not in ("angle", "angles") else None
    if before in HALTING and after in EXACTLY | {"at", "on", "where"}:
        return False
    if before in TURNING:  # in "a left turn right at the sofa", the side is already named
        return None if after in EXACTLY or earlier in OTHER else True
    return True if before in NAMING and after not in CORRECT else None


@lru_cache(maxsize=4096)
def _doubtful(word: str) -> bool:
    """A letter of another language, or what may be a mistyped side."""
    if not word.isascii():
        return word.isalpha()
    if SIDE.fullmatch(word) or word in LOOKALIKES:
        return False
    return "left" in word or "right" in word or bool(get_close_matches(word, OTHER, 1, 0.8)) or _jumbled(word)


def _jumbled(word: str) -> bool:
    return any(sorted(word) == sorted(side) for side in OTHER)
