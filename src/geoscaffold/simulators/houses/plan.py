"""Drawing a house at random: rooms along a hallway, doors, then furniture."""

from itertools import pairwise
from random import Random

from geoscaffold.simulators.houses.catalogue import COLOURS, RGB, SHAPES, STYLES, Shape
from geoscaffold.simulators.houses.layout import HALLWAY, WALL, Door, Furniture, House, Rect, Room

DIRECTIONS: tuple[complex, ...] = (1, 1j, -1, -1j)
ROOM_SIDE = 4.0, 5.8
HALLWAY_WIDTH = 1.6, 2.1
DOOR_WIDTH = 1.0, 1.3
DOOR_HEIGHT = 2.1
ELBOW_ROOM = 0.95  # kept clear before doors and furniture
PLACEMENT_TRIES = 40


def draw_house(random: Random) -> House:
    cells, links = _draw_cells(random)
    kinds = [HALLWAY, *random.sample([kind for kind in STYLES if kind != HALLWAY], len(cells) - 1)]
    rooms = [
        Room(kind, cell.grown(-WALL / 2), _vary(STYLES[kind].wall, random), _vary(STYLES[kind].floor, random))
        for kind, cell in zip(kinds, cells, strict=True)
    ]
    doors = [Door((kinds[a], kinds[b]), _draw_opening(cells[a], cells[b], random), DOOR_HEIGHT) for a, b in links]
    furniture: list[Furniture] = []
    for room in rooms[1:]:
        taken = {piece.name for piece in furniture}
        furniture += _furnish(room, [door for door in doors if room.kind in door.rooms], taken, random)
    return House(tuple(rooms), tuple(doors), tuple(furniture), round(random.uniform(2.5, 2.9), 2))


def _draw_cells(random: Random) -> tuple[list[Rect], list[tuple[int, int]]]:
    """The rooms to the middle of their walls, the hallway first, and the pairs that a door joins."""
    width = random.uniform(*HALLWAY_WIDTH)
    spans: list[tuple[complex, complex]] = []
    links, lengths = [], []
    counts = random.choice([(2, 2), (3, 2), (2, 3), (3, 3), (3, 1), (1, 3)])
    for count, edge, outward in zip(counts, (0, width), (-1, 1), strict=True):
        cuts = [0.0]
        for _ in range(count):
            cuts.append(cuts[-1] + random.uniform(*ROOM_SIDE))
        shift = random.uniform(0, (max(counts) - count) * ROOM_SIDE[0])
        lengths.append(cuts[-1] + shift)
        for place, (left, right) in enumerate(pairwise(cuts)):
            depth = random.uniform(*ROOM_SIDE)
            spans.append((complex(left + shift, edge), complex(right + shift, edge + outward * depth)))
            adjoining = place > 0 and random.random() < 0.6
            if adjoining:
                links.append((len(spans) - 1, len(spans)))
            if not adjoining or random.random() < 0.65:
                links.append((0, len(spans)))
    length = max(lengths)
    for end, outward in (0, -1), (length, 1):
        if random.random() < 0.45:
            side, depth = random.uniform(*ROOM_SIDE), random.uniform(*ROOM_SIDE)
            top = -random.uniform(0, side - width)
            spans.append((complex(end, top), complex(end + outward * depth, top + side)))
            links.append((0, len(spans)))
    turn = random.choice(DIRECTIONS)
    return [Rect.between(a * turn, b * turn) for a, b in [(0j, complex(length, width)), *spans]], links


def _draw_opening(a: Rect, b: Rect, random: Random) -> Rect:
    shared = Rect(max(a.x0, b.x0), max(a.z0, b.z0), min(a.x1, b.x1), min(a.z1, b.z1))
    axis = 1 if shared.size.real > shared.size.imag else 1j
    spare = shared.extent(axis) - 0.5  # leaves room for the frame
    width = min(random.uniform(*DOOR_WIDTH), spare)
    centre = shared.centre + axis * random.uniform(-0.5, 0.5) * (spare - width)
    half = axis * complex(width, WALL) / 2
    return Rect.between(centre - half, centre + half)


def _vary(rgb: RGB, random: Random) -> tuple[int, ...]:
    brightness = random.uniform(0.94, 1.04)
    return tuple(min(255, round(channel * brightness) + random.randint(-5, 5)) for channel in rgb)


def _furnish(room: Room, doors: list[Door], taken: set[str], random: Random) -> list[Furniture]:
    style = STYLES[room.kind]
    colours = random.sample(list(COLOURS), len(COLOURS))
    keep_clear = [_zone(door.opening.grown(0.25), door.into(room)) for door in doors]
    pieces: list[Furniture] = []
    for kind in *style.always, *random.sample(style.sometimes, random.randint(2, 4)):
        shape = SHAPES[kind]
        colour = next((colour for colour in colours if f"{colour} {kind}" not in taken), None)
        for _ in range(PLACEMENT_TRIES):
            footprint, facing = _draw_place(room.floor, shape, random)
            zone = footprint.grown(ELBOW_ROOM) if shape.freestanding else _zone(footprint, facing)
            fits = all(footprint.gap(clear) > 0 for clear in keep_clear) and all(
                footprint.gap(piece.footprint) > 0.4 and zone.gap(piece.footprint) > 0 for piece in pieces
            )
            if fits and colour:
                direction = round(facing.real), round(facing.imag)
                pieces.append(Furniture(kind, colour, room.kind, footprint, shape.height, direction))
                colours.remove(colour)
                keep_clear.append(zone)
                break
    return pieces


def _draw_place(floor: Rect, shape: Shape, random: Random) -> tuple[Rect, complex]:
    """A footprint with its back to a wall, or clear of all walls, and the way that it faces."""
    facing = random.choice(DIRECTIONS)
    forward, across = floor.extent(facing) - shape.depth, floor.extent(facing * 1j) - shape.width
    if shape.freestanding:
        offset = complex(*(random.uniform(-1, 1) * (span / 2 - ELBOW_ROOM) for span in (forward, across)))
    else:
        offset = complex(0.01 - forward / 2, random.uniform(-1, 1) * (across / 2 - 0.15))
    centre, half = floor.centre + offset * facing, complex(shape.depth, shape.width) / 2 * facing
    return Rect.between(centre - half, centre + half), facing


def _zone(rect: Rect, facing: complex) -> Rect:
    """The floor just in front of `rect`."""
    depth, width = rect.extent(facing) / 2, max(rect.extent(facing * 1j), ELBOW_ROOM) / 2
    near, far = complex(depth, -width), complex(depth + ELBOW_ROOM, width)
    return Rect.between(rect.centre + near * facing, rect.centre + far * facing)
