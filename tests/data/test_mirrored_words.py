"""What `data.mirror` does to instructions. The expected readings are model-labelled."""

import re
from dataclasses import replace

import numpy as np
import pytest

from geoscaffold.data.episodes import read_episodes
from geoscaffold.data.mirror import Mirrored
from geoscaffold.data.sources import open_trajectories


@pytest.fixture(scope="module")
def mirrored(store):
    """A stored walk with these instructions, before and after."""
    source = open_trajectories(store)
    walk = source[0]

    class Worded(type(source)):
        def __getitem__(self, index):
            return replace(walk, instructions=self.instructions)

    def build(*instructions):
        worded.instructions = instructions
        return worded, Mirrored(worded)

    worded = Worded(store)
    return build


def plainly_swapped(text):
    other = {"left": "right", "right": "left", "Left": "Right", "Right": "Left"}
    return re.sub(r"\b([Ll]eft|[Rr]ight)\b", lambda word: other[word[0]], text)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Left, past the bright leftovers, then RIGHT; left.", "Right, past the bright leftovers, then LEFT; right."),
        ("Turn right and stop right in front of the bed.", "Turn left and stop right in front of the bed."),
        ("Take a left. Wait right there.", "Take a right. Wait right there."),
        ("Wait just right of the TV.", "Wait just left of the TV."),
        ("Take the leftmost door on the right-hand side.", "Take the rightmost door on the left-hand side."),
    ],
)
def test_only_sides_are_swapped(mirrored, text, expected):
    plain, walks = mirrored(text)
    assert walks[0].instructions == (expected,)
    assert (walks.rgb(0, [0])[0] == plain.rgb(0, [0])[0][:, ::-1]).all()


@pytest.mark.parametrize(
    "text",
    [
        "Walk right past the clock.",
        "Take a left turn right at the washer.",
        "Turn right after the couch.",
        "Face the room that you just left.",
        "Once you have left the kitchen, stop.",
        "The rail bends at a right angle.",
        "Walk clockwise around the bed.",
        "Go to the rug at 11 o'clock.",
        "Take the next let and stop.",
        "Turn rigth at the sofa.",
        "Gira a la izquierda y para.",
        "बाएँ मुड़ें and stop.",
    ],
)
def test_a_walk_with_one_doubtful_instruction_is_left_as_it_is(mirrored, text):
    plain, walks = mirrored("Turn left.", text)
    assert walks[0].instructions == plain[0].instructions
    for read in (
        lambda source: (source[0].actions, source[0].labels),
        lambda source: source.rgb(0, [0]),
        lambda source: source.target("depth", 0, [0]),
        lambda source: source.poses(0),
    ):
        np.testing.assert_array_equal(read(walks), read(plain))


def test_real_instructions_keep_their_sense_and_most_are_mirrored(mirrored, shared):
    nonsense = re.compile(r"\b((stop|wait|stand)\w* left (?!of)|left there|you just right)", re.IGNORECASE)
    texts = [
        one.instruction
        for name in ("val_unseen", "test")
        for one in read_episodes(shared / f"r2r-ce/{name}/{name}.json.gz")
    ]
    untouched = 0
    for text in texts:
        plain, walks = mirrored(text)
        assert len(nonsense.findall(walks[0].instructions[0])) <= len(nonsense.findall(text)), text
        untouched += (walks[0].actions == plain[0].actions).all()
    assert untouched < 0.05 * len(texts)


def test_every_instruction_of_the_houses_is_mirrored(mirrored, world):
    for split in "train", "val_seen", "val_unseen":
        for episode in read_episodes(world / split / f"{split}.json.gz"):
            assert mirrored(episode.instruction)[1][0].instructions == (plainly_swapped(episode.instruction),)
