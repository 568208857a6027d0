"""What a house holds. Coordinates are world metres, with the floor at y = 0; a point on it is the complex x + iz."""

import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

from geoscaffold.errors import InputError
from geoscaffold.files import check_format, read_json, write_json

KIND, VERSION = "house layout", 1
HALLWAY = "hallway"
WALL = 0.12  # thickness


class Rect(NamedTuple):
    x0: float
    z0: float
    x1: float
    z1: float

    @classmethod
    def between(cls, a: complex, b: complex) -> "Rect":
        corners = min(a.real, b.real), min(a.imag, b.imag), max(a.real, b.real), max(a.imag, b.imag)
        return cls(*(round(value, 3) for value in corners))

    @property
    def centre(self) -> complex:
        return complex(self.x0 + self.x1, self.z0 + self.z1) / 2

    @property
    def size(self) -> complex:
        return complex(self.x1 - self.x0, self.z1 - self.z0)

    def extent(self, axis: complex) -> float:
        """The length along a unit axis."""
        return self.size.real if axis.real else self.size.imag

    def grown(self, margin: float) -> "Rect":
        return Rect.between(complex(self.x0 - margin, self.z0 - margin), complex(self.x1 + margin, self.z1 + margin))

    def distance(self, point: complex) -> float:
        x, z = point.real, point.imag
        return math.hypot(max(self.x0 - x, x - self.x1, 0), max(self.z0 - z, z - self.z1, 0))

    def gap(self, other: "Rect") -> float:
        """0 if they touch or overlap."""
        x, z = max(self.x0 - other.x1, other.x0 - self.x1, 0), max(self.z0 - other.z1, other.z0 - self.z1, 0)
        return math.hypot(x, z)


@dataclass(frozen=True)
class Room:
    kind: str  # no two rooms of a house are of one kind
    floor: Rect  # from wall to wall
    wall_rgb: tuple[int, ...]
    floor_rgb: tuple[int, ...]


@dataclass(frozen=True)
class Door:
    rooms: tuple[str, str]  # their kinds
    opening: Rect  # as wide as the way through, and as deep as the wall
    height: float

    @property
    def axis(self) -> complex:
        """The unit direction from one jamb to the other."""
        return 1 if self.opening.size.real > self.opening.size.imag else 1j

    def into(self, room: Room) -> complex:
        """The unit direction in which this door leads into `room`."""
        normal = self.axis * 1j
        return normal if ((room.floor.centre - self.opening.centre) / normal).real > 0 else -normal


@dataclass(frozen=True)
class Furniture:
    kind: str
    colour: str  # no two pieces of a room share one, and no two of a house share both kind and colour
    room: str
    footprint: Rect
    height: float
    facing: tuple[int, int]  # x and z of the direction that its front faces

    @property
    def name(self) -> str:
        return f"{self.colour} {self.kind}"

    def beside(self, origin: complex, margin: float) -> complex:
        """Where a straight walk from `origin` towards this piece enters a margin around its footprint."""
        centre, half = self.footprint.centre, self.footprint.size / 2
        away = origin - centre
        return centre + away / max(abs(away.real) / (half.real + margin), abs(away.imag) / (half.imag + margin))


@dataclass(frozen=True)
class House:
    rooms: tuple[Room, ...]
    doors: tuple[Door, ...]
    furniture: tuple[Furniture, ...]
    height: float  # of the ceiling

    def room(self, kind: str) -> Room:
        return next(room for room in self.rooms if room.kind == kind)

    def room_at(self, point: complex) -> Room:
        """The nearest one, for a point in a doorway."""
        for room in self.rooms:
            if room.floor.x0 <= point.real <= room.floor.x1 and room.floor.z0 <= point.imag <= room.floor.z1:
                return room
        return min(self.rooms, key=lambda room: room.floor.distance(point))

    def door(self, first: Room, second: Room) -> Door:
        return next(door for door in self.doors if {*door.rooms} == {first.kind, second.kind})

    def doors_of(self, room: Room) -> list[Door]:
        return [door for door in self.doors if room.kind in door.rooms]

    def furniture_of(self, room: Room) -> list[Furniture]:
        return [piece for piece in self.furniture if piece.room == room.kind]

    def write(self, scene: Path) -> None:
        write_json(layout_path(scene), {"kind": KIND, "version": VERSION, **asdict(self)}, indent=None)

    @classmethod
    def read(cls, scene: Path) -> "House":
        """The layout that lies beside a generated `.glb`."""
        path = layout_path(scene)
        record = read_json(path)
        check_format(path, record, KIND, VERSION)

        def restore(kind: type, items: list[dict], rect: str) -> tuple:
            frozen = ({key: tuple(v) if isinstance(v, list) else v for key, v in item.items()} for item in items)
            return tuple(kind(**item | {rect: Rect(*item[rect])}) for item in frozen)

        try:
            return cls(
                restore(Room, record["rooms"], "floor"),
                restore(Door, record["doors"], "opening"),
                restore(Furniture, record["furniture"], "footprint"),
                record["height"],
            )
        except (AttributeError, KeyError, TypeError) as error:
            raise InputError(f"{path}: not a whole house layout ({error}).") from None


def layout_path(scene: Path) -> Path:
    return scene.with_suffix(".layout.json")
