"""Frames and targets as bytes. Tiny frames are kept exactly and decode in microseconds; large ones are kept small."""

import struct
from io import BytesIO

import numpy as np
import pyarrow as pa
from PIL import Image

from geoscaffold.frames import open_image

TINY_PIXELS = 128 * 96
TARGET_SIDE = 160  # the heads decode at 80x80 or less
JPEG_QUALITY = 90

HEADER = struct.Struct("<BHH")  # coding, height, width
RAW, IMAGE = 0, 1
LZ4 = pa.Codec("lz4_raw")


def encode(name: str, values: np.ndarray) -> bytes:
    """`name` is "rgb" or a target's. Depth is rounded to millimetres."""
    if name != "rgb":
        values = _reduce(values)
    height, width = values.shape[:2]
    if name == "depth":
        metres = np.nan_to_num(values.astype(np.float32), nan=0, posinf=0, neginf=0)
        values = np.rint(metres.clip(0, 65.535) * 1000).astype("<u2")
    elif name != "rgb":
        values = np.packbits(values.astype(bool))
    elif values.dtype != np.uint8 or values.shape[2:] != (3,):
        raise ValueError(f"A frame is (height, width, 3) uint8, not {values.shape} {values.dtype}.")
    if values.ndim == 1 or height * width <= TINY_PIXELS:
        return HEADER.pack(RAW, height, width) + LZ4.compress(values.tobytes(), asbytes=True)
    file = BytesIO()
    if name == "rgb":
        Image.fromarray(values).save(file, "JPEG", quality=JPEG_QUALITY)
    else:
        Image.fromarray(values).save(file, "PNG", compress_level=1)
    return HEADER.pack(IMAGE, height, width) + file.getvalue()


def decode(name: str, data: memoryview) -> np.ndarray:
    coding, height, width = HEADER.unpack_from(data)
    body, pixels = data[HEADER.size :], height * width
    if coding == IMAGE:
        with open_image(bytes(body)) as image:
            values = np.array(image)
    elif name == "rgb":
        values = np.frombuffer(LZ4.decompress(body, 3 * pixels), np.uint8).reshape(height, width, 3)
    elif name == "depth":
        values = np.frombuffer(LZ4.decompress(body, 2 * pixels), "<u2").reshape(height, width)
    else:
        bits = np.frombuffer(LZ4.decompress(body, (pixels + 7) // 8), np.uint8)
        values = np.unpackbits(bits, count=pixels).view(bool).reshape(height, width)
    return values / np.float32(1000) if name == "depth" else values


def _reduce(values: np.ndarray) -> np.ndarray:
    """Sample, since an average across an edge would be a depth at which there is nothing."""
    scale = TARGET_SIDE / max(values.shape)
    if scale >= 1:
        return values
    counts = [max(1, round(side * scale)) for side in values.shape]
    rows, columns = ((2 * np.arange(n) + 1) * side // (2 * n) for n, side in zip(counts, values.shape, strict=True))
    return values[np.ix_(rows, columns)]
