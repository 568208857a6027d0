"""A house as a `.glb` scene. Habitat does not light stages, so the shading is in the vertex colours."""

from collections.abc import Sequence
from itertools import pairwise, product
from pathlib import Path

import numpy as np
import trimesh
from trimesh.visual.material import PBRMaterial

from geoscaffold.files import atomic
from geoscaffold.simulators.embedded.mesh import TO_WORLD
from geoscaffold.simulators.embedded.passages import Passages
from geoscaffold.simulators.houses.catalogue import COLOURS, SHAPES, STYLES, TRIM
from geoscaffold.simulators.houses.layout import HALLWAY, WALL, Door, Furniture, House, Rect, Room

# The brightness of a face, by the axis and sign of its normal.
SHADE = {(0, 1): 0.8, (0, -1): 0.86, (1, 1): 1.0, (1, -1): 0.7, (2, 1): 0.96, (2, -1): 0.91}
CEILING_RGB, FRAME_RGB = (345, 345, 340), (58, 36, 22)  # the ceiling is white once shaded
FRAME = 0.14  # width of a door's frame
INLAY = 0.004  # how far a floor's pattern lies above it


class Model:
    """Axis-aligned rectangles, each visible from one side."""

    def __init__(self) -> None:
        self.corners: list[list[list[float]]] = []
        self.normals: list[list[int]] = []
        self.colours: list[list[int]] = []

    def face(self, rect: Rect, heights: tuple[float, float], axis: int, sign: int, rgb: Sequence[float]) -> None:
        """The side of a box that faces along `axis`."""
        bounds = (rect.x0, rect.x1), heights, (rect.z0, rect.z1)
        corners = []
        for first, second in [(0, 0), (1, 0), (1, 1), (0, 1)][::sign]:
            ends = {axis: int(sign > 0), (axis + 1) % 3: first, (axis + 2) % 3: second}
            corners.append([bounds[index][ends[index]] for index in range(3)])
        self.corners.append(corners)
        self.normals.append([sign * (index == axis) for index in range(3)])
        self.colours.append([*(round(channel * SHADE[axis, sign]) for channel in rgb), 255])

    def box(self, rect: Rect, heights: tuple[float, float], rgb: Sequence[float]) -> None:
        for axis, sign in SHADE:
            if (axis, sign) != (1, -1) or heights[0] > 0:
                self.face(rect, heights, axis, sign, rgb)

    def mesh(self) -> trimesh.Trimesh:
        """With Z up. Habitat multiplies vertex colours by the material's, so that is white."""
        to_file = TO_WORLD["z"].T
        faces = (4 * np.arange(len(self.corners))[:, None] + [0, 1, 2, 0, 2, 3]).reshape(-1, 3)
        white = PBRMaterial(baseColorFactor=[255, 255, 255, 255], metallicFactor=0.0, roughnessFactor=1.0)
        visual = trimesh.visual.TextureVisuals(material=white)
        visual.vertex_attributes["color"] = np.repeat(np.array(self.colours, np.uint8), 4, axis=0)
        vertices, normals = np.reshape(self.corners, (-1, 3)) @ to_file, np.repeat(self.normals, 4, axis=0) @ to_file
        return trimesh.Trimesh(vertices, faces, vertex_normals=normals, visual=visual, process=False)


def write_scene(house: House, path: Path) -> None:
    model = Model()
    for room in house.rooms:
        _floor_and_ceiling(model, room, house.height)
        for inward in 1, 1j, -1, -1j:
            doors = [door for door in house.doors_of(room) if door.into(room) == inward]
            _wall(model, room, inward, doors, house.height)
    for door in house.doors:
        _frame(model, door)
    for piece in house.furniture:
        _piece(model, piece)
    scene = trimesh.Scene(model.mesh(), metadata=_passages(house).extras())
    with atomic(path) as scratch:
        scratch.write_bytes(trimesh.exchange.gltf.export_glb(scene, include_normals=True))


def _passages(house: House) -> Passages:
    doorways = []
    for door in house.doors:
        half = door.axis * door.opening.extent(door.axis) / 2
        doorways.append([*Rect.between(door.opening.centre - half, door.opening.centre + half), door.height])
    return Passages(np.array(doorways), np.array([house.room(HALLWAY).floor]))


def _floor_and_ceiling(model: Model, room: Room, height: float) -> None:
    floor, pattern = room.floor, STYLES[room.kind].pattern
    model.face(floor.grown(WALL / 2), (0, 0), 1, 1, room.floor_rgb)
    model.face(floor.grown(WALL / 2), (height, height), 1, -1, CEILING_RGB)
    if pattern == "rug":
        inlays = [floor.grown(-0.45)]
    else:
        columns = round(floor.size.real / (0.7 if pattern == "tiles" else 0.4))
        rows = round(floor.size.imag / 0.7) if pattern == "tiles" else 1
        xs, zs = np.linspace(floor.x0, floor.x1, columns + 1), np.linspace(floor.z0, floor.z1, rows + 1)
        cells = product(range(columns), range(rows))
        inlays = [Rect(xs[i], zs[j], xs[i + 1], zs[j + 1]) for i, j in cells if (i + j) % 2]
    for inlay in inlays:
        model.face(inlay, (INLAY, INLAY), 1, 1, [0.82 * channel for channel in room.floor_rgb])


def _wall(model: Model, room: Room, inward: complex, doors: list[Door], height: float) -> None:
    """One wall's face, around its doors. It runs on into the next wall, so no crack shows at the corner."""
    along = inward * 1j
    middle, half = room.floor.centre - inward * room.floor.extent(inward) / 2, (room.floor.extent(along) + WALL) / 2
    cuts = [-half, half]
    for door in doors:
        offset, reach = ((door.opening.centre - middle) / along).real, (door.opening.extent(along) + FRAME) / 2
        cuts += [offset - reach, offset + reach]
    panelling, darker = STYLES[room.kind].panelling, [0.78 * channel for channel in room.wall_rgb]
    solid = [((0.0, panelling), darker), ((panelling, height), room.wall_rgb)]
    for index, (start, end) in enumerate(pairwise(sorted(cuts))):
        rect = Rect.between(middle + along * start, middle + along * end)
        for heights, rgb in [((doors[0].height + FRAME / 2, height), room.wall_rgb)] if index % 2 else solid:
            model.face(rect, heights, 0 if inward.real else 2, round(inward.real + inward.imag), rgb)


def _frame(model: Model, door: Door) -> None:
    half, depth = door.opening.extent(door.axis) / 2, WALL / 2 + 0.02

    def beam(start: float, end: float, heights: tuple[float, float]) -> None:
        a, b = (door.opening.centre + door.axis * corner for corner in (complex(start, -depth), complex(end, depth)))
        model.box(Rect.between(a, b), heights, FRAME_RGB)

    beam(-half - FRAME, -half, (0, door.height))
    beam(half, half + FRAME, (0, door.height))
    beam(-half - FRAME, half + FRAME, (door.height, door.height + FRAME))


def _piece(model: Model, piece: Furniture) -> None:
    shape, facing = SHAPES[piece.kind], complex(*piece.facing)
    for part in shape.parts:
        a, b = (
            piece.footprint.centre + facing * complex((forward - 0.5) * shape.depth, (across - 0.5) * shape.width)
            for forward, across in zip(part.forward, part.across, strict=True)
        )
        heights = part.up[0] * piece.height, part.up[1] * piece.height
        model.box(Rect.between(a, b), heights, TRIM.get(part.paint, COLOURS[piece.colour]))
