"""A scene file as coloured triangles in the world frame."""

from pathlib import Path
from typing import Any

import numpy as np
import trimesh

from geoscaffold.errors import InputError
from geoscaffold.simulators.embedded.passages import Passages
from geoscaffold.simulators.embedded.rays import Caster

# A row vector in the file, times this, is in the world frame.
TO_WORLD = {"z": np.array([[1.0, 0, 0], [0, 0, -1], [0, 1, 0]]), "y": np.eye(3)}
MAX_BYTES = 2**30
MAX_TRIANGLES = 5_000_000
TALLEST_STOREY = 4.5
TALLEST_BUILDING = 50.0


class Mesh:
    """Unlit, as Habitat draws a stage: a pixel is material colour times vertex colour times texture."""

    def __init__(self, path: Path, up: str) -> None:
        self.path = path
        parts, extras = _read(path)
        self.passages = Passages.from_extras(path, extras)
        self.triangles = _joined(path, parts) @ TO_WORLD[up]  # (faces, 3, 3)
        self.areas = _areas(self.triangles)
        self._check_upright(up)
        self.caster = Caster(self.triangles)
        self._paint([geometry for _, geometry in parts])

    def _check_upright(self, up: str) -> None:
        if on_its_side(self.triangles):
            _, height, depth = np.ptp(self.triangles, axis=(0, 1))
            other = "y" if up == "z" else "z"
            raise InputError(
                f"{self.path}: with {up.upper()} up it is {height:.1f} m tall and {depth:.1f} m deep, "
                f"so it seems to have {other.upper()} up. Pass --up {other}."
            )

    def _paint(self, geometries: list[trimesh.Trimesh]) -> None:
        colours, uvs, images = zip(*map(_surface, geometries), strict=True)
        self._colours, self._uvs = np.concatenate(colours), np.concatenate(uvs)

        # All textures lie end to end in one array, after a white texel for the faces that have none.
        texels = [np.full((1, 3), 255, np.uint8)]
        places = {id(None): (0, 1, 1)}
        for image in images:
            if id(image) not in places:
                places[id(image)] = (sum(map(len, texels)), image.width, image.height)
                texels.append(np.asarray(image.convert("RGB")).reshape(-1, 3))
        self._texels = np.concatenate(texels)
        self._places = np.repeat([places[id(image)] for image in images], list(map(len, colours)), axis=0)

        # The extra last row is what index -1, a ray that hits nothing, picks.
        self._flat = np.vstack([self._colours[:, 0].round(), [0, 0, 0]]).astype(np.uint8)
        varied = (self._colours != self._colours[:, :1]).any((1, 2)) | (self._places[:, 0] > 0)
        self._varied = np.append(varied, False) if varied.any() else None

    def colours(self, hits: dict[str, np.ndarray]) -> np.ndarray:
        """`(rays, 3)` uint8 for what `Caster.cast` found."""
        rgb = self._flat.take(hits["primID"], axis=0)
        if self._varied is not None:
            (rays,) = np.nonzero(self._varied[hits["primID"]])
            faces, u, v = hits["primID"][rays], hits["u"][rays], hits["v"][rays]
            weights = np.stack([1 - u - v, u, v], axis=1)
            uv = np.einsum("nk,nkc->nc", weights, self._uvs.take(faces, axis=0))
            start, width, height = self._places.take(faces, axis=0).T
            column = np.floor(uv[:, 0] * width).astype(int) % width
            row = np.floor((1 - uv[:, 1]) * height).astype(int) % height
            tint = np.einsum("nk,nkc->nc", weights, self._colours.take(faces, axis=0))
            rgb[rays] = tint * self._texels.take(start + row * width + column, axis=0) / 255 + 0.5
        return rgb


def read_triangles(path: Path) -> np.ndarray:
    """`(faces, 3, 3)` in the file's own axes."""
    return _joined(path, _read(path)[0])


def on_its_side(triangles: np.ndarray) -> bool:
    """Whether these, in the world frame, are one storey that was read with the wrong axis up."""
    _, height, depth = np.ptp(triangles, axis=(0, 1))
    _, level, upright = np.abs(_areas(triangles)).sum(0)
    return bool(0 < depth < TALLEST_STOREY < height and height > 1.5 * depth and upright > level)


def _areas(triangles: np.ndarray) -> np.ndarray:
    """Normals, as long as the faces are large."""
    edges = triangles[:, 1:] - triangles[:, :1]
    return np.cross(edges[:, 0], edges[:, 1]) / 2


def _joined(path: Path, parts: list[tuple[np.ndarray, trimesh.Trimesh]]) -> np.ndarray:
    triangles = np.concatenate([triangles for triangles, _ in parts])
    if not np.isfinite(triangles).all():
        raise InputError(f"{path}: has vertices that are not finite.")
    low, high = np.percentile(triangles.mean(1), [5, 95], axis=0)  # leaves out a sky box or stray faces
    if (high - low).min() > TALLEST_BUILDING:
        size = " by ".join(f"{side:,.0f}" for side in np.ptp(triangles, axis=(0, 1)))
        raise InputError(
            f"{path}: measures {size}, so it is not in metres. "
            "Scale it: by 0.01 from centimetres, 0.001 from millimetres or 0.0254 from inches."
        )
    return triangles


def _read(path: Path) -> tuple[list[tuple[np.ndarray, trimesh.Trimesh]], dict[str, Any]]:
    """Each placed geometry with its triangles, and the scene's extras."""
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path}: is over the embedded simulator's limit of {MAX_BYTES >> 30} GiB. Use Habitat.")
    try:
        scene = trimesh.load_scene(path, process=False)
        placed = [
            (matrix, scene.geometry[name]) for matrix, name in (scene.graph[n] for n in scene.graph.nodes_geometry)
        ]
        placed = [(matrix, part) for matrix, part in placed if isinstance(part, trimesh.Trimesh) and len(part.faces)]
        if not placed:
            raise ValueError("it has no triangles")
        if sum(len(part.faces) for _, part in placed) > MAX_TRIANGLES:
            raise ValueError(f"it is over the limit of {MAX_TRIANGLES:,} triangles; use Habitat")
        parts = []
        for matrix, part in placed:
            if np.linalg.det(matrix) < 0:  # a mirrored copy winds the other way
                part = part.copy()
                part.invert()
            parts.append((trimesh.transform_points(part.vertices, matrix)[part.faces], part))
    except Exception as error:  # each of trimesh's many parsers fails in its own way
        raise InputError(f"{path}: not a readable mesh ({error}).") from None
    return parts, scene.metadata


def _surface(geometry: trimesh.Trimesh) -> tuple[np.ndarray, np.ndarray, Any]:
    """The colours (0 to 255) and texture coordinates of each face's corners, and the texture if there is one."""
    visual: Any = geometry.visual
    faces = geometry.faces
    colours, uvs, image = np.full((len(faces), 3, 3), 255, np.float32), np.zeros((len(faces), 3, 2), np.float32), None
    if visual.kind == "face":
        colours[:] = visual.face_colors[:, None, :3]
    elif visual.kind == "vertex":
        colours[:] = visual.vertex_colors[faces, :3]
    elif visual.kind == "texture":
        material = visual.material.to_pbr() if hasattr(visual.material, "to_pbr") else visual.material
        if material.baseColorFactor is not None:
            colours[:] = material.baseColorFactor[:3]
        if "color" in visual.vertex_attributes:
            tint = np.asarray(visual.vertex_attributes["color"])
            colours *= tint[faces, :3] / (np.iinfo(tint.dtype).max if tint.dtype.kind in "iu" else 1)
        if material.baseColorTexture is not None and visual.uv is not None:
            uvs[:], image = visual.uv[faces], material.baseColorTexture
    return colours, uvs, image
