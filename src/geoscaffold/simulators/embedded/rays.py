"""Ray casting, by Embree."""

import numpy as np
from embreex.mesh_construction import TriangleMesh
from embreex.rtcore_scene import EmbreeScene


class Caster:
    def __init__(self, triangles: np.ndarray, watertight: bool = False) -> None:
        self._scene = EmbreeScene(robust=watertight)
        vertices = np.ascontiguousarray(triangles.reshape(-1, 3), np.float32)
        TriangleMesh(self._scene, vertices, np.arange(len(vertices), dtype=np.int32).reshape(-1, 3))

    def cast(self, origin: tuple[float, float, float], directions: np.ndarray) -> dict[str, np.ndarray]:
        """For each float32 direction: the triangle `primID` (-1 for none), the point `u`, `v` in it, and `tfar`."""
        return self._scene.run(_repeat(origin, len(directions)), directions, output=1)

    def reach(self, origin: tuple[float, float, float], directions: np.ndarray) -> np.ndarray:
        """How many times each direction fits before the first surface; huge if there is none."""
        return self._scene.run(_repeat(origin, len(directions)), directions, query="DISTANCE")


def _repeat(point: tuple[float, float, float], count: int) -> np.ndarray:
    """Like `np.broadcast_to`, which takes longer than casting a few rays."""
    return np.ndarray((count, 3), np.float32, np.array(point, np.float32), strides=(0, 4))
