"""Where an agent of some size can stand on one level of a mesh."""

from functools import cached_property

import numpy as np
import shapely

from geoscaffold.simulators.embedded.mesh import Mesh
from geoscaffold.simulators.embedded.region import Region

CLIMB = 0.2  # Habitat's: anything lower is walked over
HOVER = 0.35  # how far above the floor a position may lie; Habitat's navmesh floats about 0.2 m up
COMFORT = 0.28  # the room that the expert leaves beside its body, where there is that much
DETAIL = 0.005  # cracks and bumps smaller than this are ignored


def _facing_up(mesh: Mesh) -> np.ndarray:
    """Faces that slope by less than 45 degrees."""
    return mesh.areas[:, 1] > np.hypot(mesh.areas[:, 0], mesh.areas[:, 2])


def find_level(mesh: Mesh, y: float) -> float | None:
    """The height of the largest floor that a position at height `y` could stand on."""
    heights = mesh.triangles[:, :, 1].mean(1)
    near = _facing_up(mesh) & (heights > y - HOVER) & (heights < y + CLIMB)
    if not near.any():
        return None
    levels, which = np.unique(heights[near].round(2), return_inverse=True)
    return float(levels[np.bincount(which, mesh.areas[near, 1]).argmax()])


class Floor:
    def __init__(self, mesh: Mesh, level: float, radius: float, height: float) -> None:
        self.level = level
        low, high = mesh.triangles[:, :, 1].min(1), mesh.triangles[:, :, 1].max(1)
        walkable = _facing_up(mesh) & (low >= level - CLIMB) & (high <= level + CLIMB)
        corridor = walkable & (mesh.passages is not None and mesh.passages.in_corridor(mesh.triangles.mean(1)))
        # By face, with a last entry for rays that hit nothing.
        self.walkable, self.corridor = np.append(walkable, False), np.append(corridor, False)

        ground = _union(shapely.polygons(mesh.triangles[walkable][:, :, ::2]))
        ground = ground.buffer(DETAIL, join_style="mitre").buffer(-DETAIL - radius, quad_segs=1)
        in_the_way = (high > level + CLIMB) & (low < level + height)
        obstacles = _obstacles(mesh.triangles[in_the_way], level + CLIMB, level + height, radius)
        self.free = Region(ground.difference(obstacles).simplify(DETAIL))

    @cached_property
    def roomy(self) -> Region:
        """`free` less a margin, except at narrow places, so that it keeps every route open."""
        free = self.free.shape
        core = free.buffer(-COMFORT, quad_segs=1)
        narrow = shapely.get_parts(free.difference(core.buffer(COMFORT + 0.03, join_style="mitre")))
        bridges = shapely.intersection(shapely.buffer(narrow, COMFORT + 0.1, join_style="mitre"), free)
        # A nook meets the core once and leads nowhere; a passage meets it at both ends.
        bridges = bridges[shapely.get_num_geometries(shapely.intersection(bridges, core)) > 1]
        return Region(shapely.union_all([core, *bridges]).simplify(DETAIL))


def _union(polygons: np.ndarray) -> shapely.Geometry:
    """Most small faces lie over a few large ones, and testing that is far quicker than merging them."""
    polygons = polygons[np.argsort(-shapely.area(polygons), kind="stable")]
    merged = shapely.union_all(polygons[:64])
    shapely.prepare(merged)
    rest = polygons[64:]
    return shapely.union_all([merged, *rest[~shapely.covers(merged, rest)]])


def _obstacles(triangles: np.ndarray, bottom: float, top: float, radius: float) -> shapely.Geometry:
    """What lies within `radius` of the triangles' parts between two heights, seen from above."""
    if not len(triangles):
        return shapely.Polygon()
    start, edge = triangles, np.roll(triangles, -1, axis=1) - triangles
    rise = np.where(edge[..., 1] == 0, 1e-12, edge[..., 1])
    cuts = [start + edge * np.clip((y - start[..., 1]) / rise, 0, 1)[..., None] for y in (bottom, top)]
    points = np.concatenate([start, *cuts], axis=1)
    inside = (points[..., 1] > bottom - 1e-6) & (points[..., 1] < top + 1e-6)
    stand_in = points[np.arange(len(points)), inside.argmax(1)]
    outlines = np.where(inside[..., None], points, stand_in[:, None])[..., ::2].round(4)
    shadows = shapely.convex_hull(shapely.linestrings(outlines))

    solid = shapely.get_dimensions(shadows) == 2
    tops = _union(shadows[solid])
    shapely.prepare(tops)
    sides = shadows[~solid]
    sides = shapely.union_all(sides[~shapely.covers(tops, sides)])
    lines = shapely.get_parts(shapely.simplify(shapely.line_merge(sides), DETAIL))
    return shapely.union_all(shapely.buffer([tops, *lines], radius, quad_segs=1))
