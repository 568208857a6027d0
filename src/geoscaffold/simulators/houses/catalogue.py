"""The kinds of room and furniture. Rooms are muted and furniture is saturated, so both can be told at 64x48 pixels."""

from typing import NamedTuple

from geoscaffold.simulators.houses.layout import HALLWAY

RGB = tuple[int, int, int]

COLOURS: dict[str, RGB] = {
    "red": (230, 25, 25),
    "orange": (255, 135, 0),
    "yellow": (250, 235, 10),
    "green": (20, 185, 35),
    "cyan": (0, 225, 235),
    "blue": (25, 60, 245),
    "purple": (135, 25, 210),
    "pink": (255, 100, 195),
}
TRIM: dict[str, RGB] = {"white": (245, 245, 245), "black": (25, 25, 28), "grey": (150, 155, 160)}


class Part(NamedTuple):
    """A box, in fractions of the piece: across its front, up, and from its back to its front."""

    across: tuple[float, float] = (0, 1)
    up: tuple[float, float] = (0, 1)
    forward: tuple[float, float] = (0, 1)
    paint: str = "own"  # the piece's colour, or one of `TRIM`


class Shape(NamedTuple):
    width: float
    depth: float
    height: float
    parts: tuple[Part, ...]
    freestanding: bool = False  # otherwise its back is to a wall


BODY, FRONT = Part(forward=(0, 0.95)), (0.95, 1)
SIDES = (0, 0.14), (0.86, 1)
SEAT = (
    Part(forward=(0, 0.3)),
    Part((0.14, 0.86), (0, 0.5), (0.3, 0.95)),
    *(Part(side, (0, 0.7), (0.3, 1)) for side in SIDES),
)

# Nothing has a ledge under 0.45 m, which Habitat's navmesh would take for a step.
SHAPES = {
    "sofa": Shape(1.7, 0.8, 1.0, (*SEAT, *(Part((x, x + 0.2), (0.5, 0.85), (0.3, 0.42), "white") for x in (0.2, 0.6)))),
    "armchair": Shape(0.85, 0.8, 1.15, SEAT),
    "bed": Shape(
        1.4,
        1.9,
        1.3,
        (
            Part(forward=(0, 0.06)),
            Part(up=(0, 0.48), forward=(0.06, 1)),
            Part((0.1, 0.9), (0.48, 0.6), (0.06, 0.3), "white"),
        ),
    ),
    "wardrobe": Shape(1.15, 0.55, 2.05, (BODY, Part((0.46, 0.54), (0.03, 0.97), FRONT, "black"))),
    "bookshelf": Shape(
        1.05, 0.35, 1.9, (BODY, *(Part((0.1, 0.9), (y, y + 0.09), FRONT, "black") for y in (0.25, 0.45, 0.65, 0.85)))
    ),
    "cabinet": Shape(
        0.95, 0.45, 1.3, (BODY, *(Part((0.3, 0.7), (y, y + 0.08), FRONT, "white") for y in (0.35, 0.58, 0.8)))
    ),
    "fridge": Shape(
        0.8,
        0.65,
        1.85,
        (BODY, Part((0, 1), (0.62, 0.67), FRONT, "white"), Part((0.1, 0.22), (0.7, 0.92), FRONT, "white")),
    ),
    "stove": Shape(
        0.85,
        0.6,
        1.95,
        (
            Part(up=(0, 0.46)),
            Part((0.1, 0.9), (0.46, 0.48), (0.2, 0.9), "black"),
            Part((0.2, 0.8), (0.46, 0.78), (0, 0.1), "grey"),
            Part(up=(0.78, 1), forward=(0, 0.8)),
        ),
    ),
    "sink": Shape(
        0.8,
        0.5,
        1.75,
        (
            Part(up=(0, 0.5)),
            Part((0.15, 0.85), (0.5, 0.54), (0.25, 0.9), "white"),
            Part(up=(0.5, 1), forward=(0, 0.1)),
            Part((0.2, 0.8), (0.66, 0.92), (0.1, 0.14), "grey"),
        ),
    ),
    "shower": Shape(0.9, 0.85, 2.1, (BODY, Part((0.25, 0.75), (0.25, 0.9), FRONT, "white"))),
    "bathtub": Shape(1.55, 0.75, 0.8, (Part(up=(0, 0.97)), Part((0.1, 0.9), (0.97, 1), (0.25, 0.75), "white"))),
    "washer": Shape(0.75, 0.65, 1.15, (BODY, Part((0.25, 0.75), (0.45, 0.8), FRONT, "black"))),
    "desk": Shape(
        1.25,
        0.65,
        1.25,
        (
            Part(up=(0.52, 0.64)),
            *(Part(side, (0, 0.52)) for side in ((0, 0.3), (0.7, 1))),
            Part((0.28, 0.72), (0.64, 1), (0.1, 0.2), "black"),
        ),
    ),
    "piano": Shape(
        1.35,
        0.6,
        1.35,
        (
            Part(forward=(0, 0.55)),
            Part(up=(0.42, 0.56), forward=(0.55, 1)),
            Part((0.06, 0.94), (0.56, 0.62), (0.55, 0.95), "white"),
        ),
    ),
    "television": Shape(
        1.25,
        0.45,
        1.55,
        (
            Part(up=(0, 0.45)),
            Part(up=(0.45, 1), forward=(0.2, 0.4)),
            Part((0.14, 0.86), (0.56, 0.9), (0.4, 0.44), "black"),
        ),
    ),
    "lamp": Shape(0.65, 0.65, 1.8, (Part((0.38, 0.62), (0, 0.62), (0.38, 0.62)), Part(up=(0.62, 1)))),
    "clock": Shape(0.55, 0.4, 2.05, (BODY, Part((0.18, 0.82), (0.74, 0.93), FRONT, "white"))),
    "table": Shape(
        1.2, 0.8, 0.78, (Part(up=(0.85, 1)), *(Part(x, (0, 0.85), z) for x in SIDES for z in SIDES)), freestanding=True
    ),
}


class Style(NamedTuple):
    wall: RGB
    floor: RGB
    pattern: str  # of the floor: "tiles", "planks" or "rug"
    panelling: float  # how far up the walls are darker, in metres
    always: tuple[str, ...]  # the furniture that tells its kind
    sometimes: tuple[str, ...]


STYLES = {
    HALLWAY: Style((228, 228, 228), (85, 85, 90), "rug", 0.15, (), ()),
    "living room": Style(
        (225, 205, 170),
        (150, 112, 80),
        "planks",
        0.15,
        ("sofa", "television"),
        ("armchair", "lamp", "piano", "clock", "bookshelf"),
    ),
    "kitchen": Style(
        (240, 238, 195),
        (225, 225, 220),
        "tiles",
        0.95,
        ("fridge", "stove"),
        ("sink", "cabinet", "table", "clock", "washer"),
    ),
    "bedroom": Style(
        (215, 195, 225),
        (160, 140, 165),
        "rug",
        0.15,
        ("bed", "wardrobe"),
        ("lamp", "armchair", "cabinet", "desk", "television"),
    ),
    "bathroom": Style(
        (190, 228, 230), (150, 185, 195), "tiles", 1.3, ("shower", "sink"), ("bathtub", "cabinet", "washer", "lamp")
    ),
    "office": Style(
        (160, 175, 205),
        (105, 115, 140),
        "rug",
        0.15,
        ("desk", "cabinet"),
        ("bookshelf", "lamp", "armchair", "clock", "sofa"),
    ),
    "dining room": Style(
        (225, 178, 170),
        (200, 178, 140),
        "planks",
        0.95,
        ("table", "cabinet"),
        ("clock", "piano", "lamp", "armchair", "fridge"),
    ),
    "library": Style(
        (170, 198, 162),
        (100, 78, 62),
        "planks",
        1.3,
        ("bookshelf", "armchair"),
        ("lamp", "clock", "desk", "piano", "sofa"),
    ),
    "laundry room": Style(
        (165, 165, 160), (150, 160, 135), "tiles", 0.15, ("washer", "sink"), ("wardrobe", "cabinet", "fridge", "table")
    ),
}
