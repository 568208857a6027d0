"""A contact sheet, for judging targets by eye before training on them."""

from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image

from geoscaffold.data.layout import Layout
from geoscaffold.errors import InputError
from geoscaffold.pictures import depth_picture, sheet
from geoscaffold.targets import TARGETS

ROWS, WIDTH = 12, 240
TINT = np.array([255, 0, 255])


def write_sheet(path: Path, source: Layout) -> None:
    """Frames spread evenly over all the data, beside their depth and under their masks."""
    ends, rows = np.cumsum(source.lengths), []
    for frame in np.unique(np.linspace(0, ends[-1] - 1, ROWS, dtype=int)):
        index = int(np.searchsorted(ends, frame, side="right"))
        steps = [int(frame - ends[index] + source.lengths[index])]
        with suppress(InputError):  # a broken frame is reported with the failures
            [rgb] = source.rgb(index, steps)
            rows.append([rgb, *(_picture(name, rgb, *source.target(name, index, steps)) for name in TARGETS)])
    cell = WIDTH, max(1, WIDTH * source.rig.height // source.rig.width)
    Image.fromarray(sheet(rows, ["rgb", *TARGETS], cell)).save(path)


def _picture(name: str, rgb: np.ndarray, values: np.ndarray | None) -> np.ndarray | None:
    if values is None:
        return None
    if name == "depth":
        return depth_picture(values)
    mask = np.array(Image.fromarray(values).resize(rgb.shape[1::-1], Image.Resampling.NEAREST))
    return np.where(mask[..., None], (rgb + TINT) // 2, rgb).astype(np.uint8)
