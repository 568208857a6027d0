"""Saying a route in English. Every phrase is chosen from the geometry, so it is true whichever wording is drawn."""

import cmath
import math
import re
from collections.abc import Sequence
from itertools import groupby, pairwise
from random import Random

from geoscaffold.simulators.houses.catalogue import COLOURS, SHAPES, STYLES
from geoscaffold.simulators.houses.layout import HALLWAY, Door, Furniture, House, Room

AHEAD, SLIGHT, BEHIND = 20, 50, 135  # degrees at which the word for a turn changes
ORDINALS = "first", "second", "third"
PHRASES = {
    "go": ("walk", "go", "head", "move"),
    "hallway": ("hallway", "corridor", "hall"),
    "door": ("door", "doorway"),
    "halt": ("stop", "wait", "stand"),
    "at": ("by", "next to", "beside", "near"),
    "straight": ("{go} straight", "{go} forward", "{go} straight ahead"),
    "slight": ("turn slightly {side}", "bear {side}", "veer {side}"),
    "turn": ("turn {side}", "make a {side}", "turn to your {side}"),
    "around": ("turn around to your {side}", "turn around to the {side}"),
    "pass": ("pass the {name} on your {side}", "{go} past the {name} on your {side}"),
    "leave": ("exit the {room} into the {next}", "leave the {room} and enter the {next}", "{go} out into the {next}"),
    "enter": ("enter the {next}", "{go} into the {next}", "{go} through the {door} into the {next}"),
    "across": ("{go} across the {hallway} into the {next}", "cross the {hallway} and enter the {next}"),
    "along": ("{go} down the {hallway}", "follow the {hallway}", "{go} along the {hallway}"),
    "end": ("enter the {next} at the end", "{go} into the {next} at the far end"),
    "beside": ("enter the {next} on your {side}", "turn {side} into the {next}"),
    "counted": (
        "take the {ordinal} {door} on your {side} into the {next}",
        "turn {side} at the {ordinal} {door} into the {next}",
    ),
    "stop": ("{halt} {at} the {name}", "{go} to the {name} and {halt} there"),
    "find": (
        "{go} to the {name}{where} and {halt} {at} it",
        "find the {name}{where} and {halt} {at} it",
        "{halt} {at} the {name}{where}",
        "{go} over to the {name}{where} and {halt} {at} it",
        "approach the {name}{where} and {halt} there",
    ),
    "aside": (" on your {side}", " to your {side}", " to the {side}"),
    "ahead": (" ahead of you", " straight ahead"),
    "here": (" in the {room}", " in this room"),
    "and": (" and ", ", then ", " and then "),
    "then": ("", "", "then ", "next, ", "after that, "),
}
SIDES = "left", "right"


def words(text: str) -> list[str]:
    return re.findall("[a-z]+", text.lower())


def vocabulary() -> list[str]:
    """Every word that an instruction can hold."""
    phrases = [re.sub("{.*?}", " ", phrase) for options in PHRASES.values() for phrase in options]
    return sorted({*words(" ".join([*phrases, *ORDINALS, *SIDES, *COLOURS, *SHAPES, *STYLES]))})


def bearing(heading: complex, direction: complex) -> float:
    """Degrees to the left."""
    return math.degrees(cmath.phase(heading / direction))


def legs(house: House, walk: Sequence[complex]) -> list[tuple[Room, list[complex]]]:
    """The rooms that a walk passes through, each with its part of the walk."""
    return [(room, list(points)) for room, points in groupby(walk, house.room_at)]


class Speaker:
    def __init__(self, house: House, random: Random) -> None:
        self.house, self.random = house, random

    def landmark(self, start: complex, heading: complex, goal: Furniture) -> str:
        """The instruction for a goal in the same room. Half of them give no direction, so the agent has to look."""
        angle = bearing(heading, goal.footprint.centre - start)
        direction = self._say("ahead") if abs(angle) < AHEAD / 2 else self._say("aside", side=SIDES[angle < 0])
        where = self.random.choice(["", self._say("here", room=goal.room), direction, direction])
        if where == direction and abs(angle) >= AHEAD and self.random.random() < 0.5:
            return self._join([[self._turn(angle)], [self._say("find", name=goal.name, where="")]])
        return self._join([[self._say("find", name=goal.name, where=where)]])

    def route(self, walk: Sequence[complex], heading: complex, goal: Furniture) -> str:
        """The instruction for a walk through several rooms: a sentence for each."""
        parts = legs(self.house, walk)
        here, sentences = walk[0], []
        for (room, points), (following, _) in pairwise(parts):
            door = self.house.door(room, following)
            if room.kind == HALLWAY:
                sentences.append(self._hallway(room, here, heading, door, following))
            else:
                name = self._say("hallway") if following.kind == HALLWAY else following.kind
                leaving = self._say("enter" if sentences else "leave", room=room.kind, next=name)
                turn = self._turn(bearing(heading, door.opening.centre - here))
                sentences.append([turn, *self._passing(room, points, goal), leaving])
            here, heading = door.opening.centre, door.into(following)
        turn = self._turn(bearing(heading, walk[-1] - here))
        sentences.append([turn, *self._passing(*parts[-1], goal), self._say("stop", name=goal.name)])
        return self._join(sentences)

    def _hallway(self, hallway: Room, here: complex, heading: complex, door: Door, following: Room) -> list[str]:
        axis = 1 if hallway.floor.size.real > hallway.floor.size.imag else 1j
        onward = axis if ((door.opening.centre - here) / axis).real > 0 else -axis
        out = door.into(following)

        def ahead(other: Door) -> float:
            return ((other.opening.centre - here) / onward).real

        if out == heading and out != onward and ahead(door) < 1.2:
            return [self._say("across", next=following.kind)]
        clauses = [] if heading == onward else [self._turn(bearing(heading, onward))]
        if ahead(door) > 2.5:
            clauses.append(self._say("along"))
        if out == onward:
            return [*clauses, self._say("end", next=following.kind)]
        side = SIDES[bearing(onward, out) < 0]
        row = [ahead(other) for other in self.house.doors_of(hallway) if other.into(hallway) == -out]
        # A door nearly opposite the one just left might or might not be counted.
        if any(abs(distance) < 1.2 for distance in row if out == heading) or self.random.random() < 0.3:
            return [*clauses, self._say("beside", next=following.kind, side=side)]
        ordinal = ORDINALS[sum(0.1 < distance < ahead(door) for distance in row)]
        return [*clauses, self._say("counted", next=following.kind, side=side, ordinal=ordinal)]

    def _passing(self, room: Room, points: list[complex], goal: Furniture) -> list[str]:
        """At times, a piece of furniture that this part of the walk goes close by."""
        passed = []
        for piece in self.house.furniture_of(room):
            centre = piece.footprint.centre
            step = min(range(len(points)), key=lambda index: abs(points[index] - centre))
            if piece != goal and 3 <= step < len(points) - 3 and piece.footprint.distance(points[step]) < 1.2:
                angle = bearing(points[step + 1] - points[step - 1], centre - points[step])
                passed.append((piece.name, SIDES[angle < 0]))
        if not passed or self.random.random() < 0.4:
            return []
        name, side = self.random.choice(passed)
        return [self._say("pass", name=name, side=side)]

    def _turn(self, angle: float) -> str:
        kind = ("straight", "slight", "turn", "around")[sum(abs(angle) >= limit for limit in (AHEAD, SLIGHT, BEHIND))]
        return self._say(kind, side=SIDES[angle < 0])

    def _say(self, kind: str, **facts: str) -> str:
        """One wording, whose slots hold `facts` or further phrases."""
        phrase = self.random.choice(PHRASES[kind])
        return re.sub("{(.*?)}", lambda slot: facts[slot[1]] if slot[1] in facts else self._say(slot[1]), phrase)

    def _join(self, sentences: list[list[str]]) -> str:
        texts: list[str] = []
        for *first, last in sentences:
            link = ", then " if " and " in last else self._say("and")
            text = ", ".join(first) + link + last if first else last
            texts.append((self._say("then") if texts and "then" not in text else "") + text)
        return " ".join(f"{text.capitalize()}." for text in texts)
