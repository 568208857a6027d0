"""Habitat's level pinhole camera."""

import cmath

import numpy as np

from geoscaffold.data.episodes import Point
from geoscaffold.rig import Rig
from geoscaffold.simulators.embedded.floor import Floor
from geoscaffold.simulators.embedded.mesh import Mesh


class Camera:
    def __init__(self, rig: Rig) -> None:
        self._height = rig.camera_height
        self._columns = (np.arange(rig.width) + 0.5 - rig.width / 2) / rig.focal - 1j  # x + iz, at yaw 0
        self._slopes = (rig.height / 2 - 0.5 - np.arange(rig.height)) / rig.focal
        # Every ray advances 1 along the optical axis, so the length of a hit is its depth.
        self._rays = np.empty((rig.height, rig.width, 3), np.float32)
        self._rays[..., 1] = self._slopes[:, None]

    def view(
        self, mesh: Mesh, position: Point, yaw: float, floor: Floor | None = None
    ) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """What an agent at `position` sees, and the geometric targets if its `floor` is given."""
        eye = (position[0], position[1] + self._height, position[2])
        columns = self._columns * cmath.exp(-1j * yaw)
        single = columns.astype(np.complex64)
        self._rays[..., 0], self._rays[..., 2] = single.real, single.imag
        hits = mesh.caster.cast(eye, self._rays.reshape(-1, 3))
        rgb = mesh.colours(hits).reshape(self._rays.shape)
        if floor is None:
            return rgb, {}
        faces, depth = hits["primID"].reshape(rgb.shape[:2]), hits["tfar"].reshape(rgb.shape[:2])
        targets = {"depth": np.where(faces < 0, np.float32(0), depth), "traversability": floor.walkable.take(faces)}
        if mesh.passages is not None:
            doorways = mesh.passages.seen_through_doorway(eye, columns, self._slopes, depth)
            targets["connectivity"] = doorways | floor.corridor.take(faces)
        return rgb, targets
