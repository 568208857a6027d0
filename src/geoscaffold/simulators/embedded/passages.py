"""The doorways and corridors that a scene declares in its glTF extras. They give the connectivity target."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from geoscaffold.errors import InputError
from geoscaffold.files import check_format

KEY, KIND, VERSION = "geoscaffold", "passages", 1


@dataclass(frozen=True)
class Passages:
    """In world coordinates."""

    doorways: np.ndarray  # (n, 5): x and z of one jamb, x and z of the other, y of the lintel
    corridors: np.ndarray  # (n, 4): least x and z, greatest x and z

    def extras(self) -> dict[str, Any]:
        lists = {"doorways": self.doorways.tolist(), "corridors": self.corridors.tolist()}
        return {KEY: {"kind": KIND, "version": VERSION, **lists}}

    @classmethod
    def from_extras(cls, path: Path, extras: Mapping[str, Any]) -> "Passages | None":
        if KEY not in extras:
            return None
        record = extras[KEY]
        check_format(path, record, KIND, VERSION)
        try:
            doorways, corridors = np.array(record["doorways"], float), np.array(record["corridors"], float)
            return cls(doorways.reshape(len(doorways), 5), corridors.reshape(len(corridors), 4))
        except (KeyError, TypeError, ValueError):
            raise InputError(f"{path}: each doorway needs 5 numbers and each corridor 4.") from None

    def in_corridor(self, points: np.ndarray) -> np.ndarray:
        flat = points[:, None, ::2]
        within = (flat >= self.corridors[:, :2]) & (flat <= self.corridors[:, 2:])
        return np.any(within[..., 0] & within[..., 1], axis=1)

    def seen_through_doorway(
        self, eye: tuple[float, float, float], columns: np.ndarray, slopes: np.ndarray, depth: np.ndarray
    ) -> np.ndarray:
        """The pixels whose ray crosses a doorway before it hits anything.

        The camera is level, so the rays of a column share one horizontal direction (`columns`, as x + iz) and those
        of a row share one slope.
        """
        mask = np.zeros(depth.shape, bool)
        jambs = np.ascontiguousarray(self.doorways[:, :4]).view(complex) - complex(eye[0], eye[2])
        local = jambs[:, :, None] * (1 / columns)  # real: depth along the column; imaginary: offset from it
        first, second = local[:, 0], local[:, 1]
        doors, crossing = np.nonzero(first.imag * second.imag < 0)
        first, second = first[doors, crossing], second[doors, crossing]
        at = (first * second.conj()).imag / (first.imag - second.imag)
        (ahead,) = np.nonzero((at > 0) & (at < depth.max(0)[crossing]))
        at, crossing = at[ahead], crossing[ahead]
        through = (depth[:, crossing] > at) & (slopes[:, None] < (self.doorways[doors[ahead], 4] - eye[1]) / at)
        rows, hits = np.nonzero(through)
        mask[rows, crossing[hits]] = True
        return mask
