"""Moving and finding shortest paths inside a polygon. A point on the floor is the complex number x + iz."""

import math
from functools import cached_property
from itertools import pairwise

import numpy as np
import shapely
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra

from geoscaffold.simulators.embedded.rays import Caster

GAP = 2e-4  # kept between any point and the boundary, so that single precision cannot put it outside
KEPT_TARGETS = 64


class Region:
    """Shortest paths bend only at the boundary's inward corners, so they are exact on the graph of those."""

    def __init__(self, shape: shapely.Geometry) -> None:
        parts = shapely.get_parts(shape)
        self.shape = shapely.orient_polygons(shapely.multipolygons(parts[shapely.area(parts) > 1e-4]))
        shapely.prepare(self.shape)
        self._fields: dict[complex, tuple[np.ndarray, np.ndarray]] = {}
        if self.shape.is_empty:
            return
        rings = [_complex(ring)[:-1] for ring in shapely.get_rings(shapely.get_parts(self.shape))]
        points = np.concatenate(rings)
        following = np.concatenate([np.roll(ring, -1) for ring in rings])
        before = np.concatenate([ring - np.roll(ring, 1) for ring in rings])
        before, self._along = before / abs(before), (following - points) / abs(following - points)
        inward = (self._along / before).imag < 0
        bisector = (before - self._along)[inward]
        self._corners = points[inward] + 3 * GAP * bisector / abs(bisector)

        # The boundary stands as a fence around the plane z = 0, in which Embree then answers what is in sight.
        a, b, up = _rays(points), _rays(following), np.array([0, 0, 1], np.float32)
        fence = np.stack([a - up, b - up, b + 2 * up, a - up, b + 2 * up, a + 2 * up], axis=1)
        self._fence = Caster(fence.reshape(-1, 3, 3), watertight=True)

    @cached_property
    def _inner(self) -> shapely.Geometry:
        return self.shape.buffer(-GAP, join_style="mitre")

    def nearest(self, point: complex) -> complex:
        if shapely.contains_xy(self.shape, point.real, point.imag):
            return point
        return complex(_complex(shapely.shortest_line(self._inner, shapely.Point(point.real, point.imag)))[0])

    def sees(self, start: complex, end: complex) -> bool:
        step = end - start
        ray = np.array([[step.real, step.imag, 0]], np.float32)
        return not step or self._fence.reach((start.real, start.imag, 0), ray)[0] >= 1

    def move(self, start: complex, end: complex, sliding: bool) -> complex:
        """Where a step ends. As in Habitat, a sliding one ends at the nearest point to `end` along the wall."""
        if self.sees(start, end):
            return end
        hit = self._fence.cast((start.real, start.imag, 0), _rays(np.array([end - start])))
        contact = start + (end - start) * float(hit["tfar"][0])
        along = complex(self._along[hit["primID"][0] // 2])
        stopped = contact + along * 1j * GAP
        if not self.sees(start, stopped):  # wedged in a corner
            stopped = start
        if not sliding:
            return stopped
        reach = abs(end - start)
        around = shapely.Point(start.real, start.imag).buffer(reach + GAP)
        pieces = shapely.get_parts(self._inner.intersection(around))
        if not len(pieces):
            return stopped
        own = pieces[shapely.distance(pieces, shapely.Point(start.real, start.imag)).argmin()]
        return complex(_complex(shapely.shortest_line(own, shapely.Point(end.real, end.imag)))[0])

    def path(self, start: complex, target: complex) -> list[complex] | None:
        """The corners of the shortest path between two points inside, both included."""
        if self.sees(start, target):
            return [start, target]
        if not len(self._corners):
            return None
        remaining, following = self._field(target)
        totals = self._in_sight(start) + remaining
        corner = int(totals.argmin())
        if totals[corner] == math.inf:
            return None
        path = [start]
        while corner < len(self._corners):
            path.append(self._corners.item(corner))
            corner = following.item(corner)
        return [*path, target]

    def _in_sight(self, point: complex) -> np.ndarray:
        """The distance to each corner; infinite if it is hidden."""
        steps = self._corners - point
        return np.where(self._fence.reach((point.real, point.imag, 0), _rays(steps)) >= 1, abs(steps), math.inf)

    @cached_property
    def _graph(self) -> csr_array:
        """Corners in sight of each other, then one more node, the target, with a slot for an edge to every corner."""
        rows = []
        for corner in self._corners:
            distances = self._in_sight(corner)
            (seen,) = np.nonzero(distances < math.inf)
            rows.append((distances[seen], seen))
        count = len(rows)
        lengths, columns = zip(*rows, (np.ones(count), np.arange(count)), strict=True)
        starts = np.cumsum([0, *map(len, columns)], dtype=np.int32)
        data = (np.concatenate(lengths), np.concatenate(columns).astype(np.int32), starts)
        return csr_array(data, shape=(count + 1, count + 1))

    def _field(self, target: complex) -> tuple[np.ndarray, np.ndarray]:
        """For each corner, its distance from `target` and the next node on the way."""
        field = self._fields.get(target)
        if field is None:
            count, shared = len(self._corners), self._graph
            lengths = np.concatenate([shared.data[:-count], self._in_sight(target)])
            graph = csr_array((lengths, shared.indices, shared.indptr), shape=shared.shape)
            distances, following = dijkstra(graph, indices=count, return_predecessors=True)
            if len(self._fields) >= KEPT_TARGETS:
                self._fields.clear()
            field = self._fields[target] = distances[:count], following
        return field


def length(path: list[complex] | None) -> float:
    return math.inf if path is None else sum(abs(b - a) for a, b in pairwise(path))


def _complex(geometry: shapely.Geometry) -> np.ndarray:
    return shapely.get_coordinates(geometry).view(complex)[:, 0]


def _rays(points: np.ndarray) -> np.ndarray:
    rays = np.zeros((len(points), 3), np.float32)
    rays[:, 0], rays[:, 1] = points.real, points.imag
    return rays
