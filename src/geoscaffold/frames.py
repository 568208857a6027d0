"""Camera frames from image files, folders and videos, as `(height, width, 3)` uint8 RGB."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from geoscaffold.errors import InputError
from geoscaffold.files import natural_key
from geoscaffold.rig import Rig

IMAGE_SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff"}
MAX_PIXELS = 64_000_000


def is_image(name: str) -> bool:
    """Hidden files, such as the `._001.jpg` that macOS leaves, are not frames."""
    return not name.startswith(".") and name[name.rfind(".") :].lower() in IMAGE_SUFFIXES


def list_images(folder: Path) -> list[Path]:
    """The images directly in `folder`, in the order of their numbers."""
    return sorted((path for path in folder.iterdir() if is_image(path.name)), key=lambda path: natural_key(path.name))


@contextmanager
def open_image(source: Path | bytes, name: str | None = None) -> Iterator[Image.Image]:
    """An image of allowed size. A failure to decode it inside the block names the file, or `name`."""
    name = name or (str(source) if isinstance(source, Path) else "The frame")
    try:
        with Image.open(source if isinstance(source, Path) else BytesIO(source)) as image:
            if image.width * image.height > MAX_PIXELS:
                raise InputError(f"{name}: {image.width}x{image.height} is over the limit of {MAX_PIXELS:,} pixels.")
            yield image
    except InputError:
        raise
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"{name}: not a readable image ({getattr(error, 'strerror', None) or error}).") from None


def read_rgb(source: Path | bytes, name: str | None = None) -> np.ndarray:
    with open_image(source, name) as image:
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith(("I", "F")):
            raise ValueError("it has one channel of more than 8 bits, like a depth map")
        return np.array(image if image.mode == "RGB" else image.convert("RGB"))


def fit_frame(rgb: np.ndarray, rig: Rig, hfov: float | None = None) -> np.ndarray:
    """A grey, RGB or RGBA frame as the rig's camera would see it: cropped about its centre, never stretched.

    Given this frame's horizontal field of view in degrees, a wider view is cropped to the rig's.
    """
    rgb = np.asarray(rgb)
    if rgb.dtype != np.uint8 or rgb.ndim not in (2, 3) or rgb.shape[2:] not in [(), (1,), (3,), (4,)] or not rgb.size:
        raise InputError(f"A frame must be uint8 of shape (height, width, 3), not {rgb.dtype} of shape {rgb.shape}.")
    if hfov is not None and not 0 < hfov < 180:
        raise InputError(f"The camera's field of view must be between 0 and 180 degrees, not {hfov}.")
    height, width = rgb.shape[:2]
    scale = min(width / rig.width, height / rig.height)
    if hfov is not None:
        scale = min(scale, width / 2 / math.tan(math.radians(hfov) / 2) / rig.focal)
    if rgb.shape == (rig.height, rig.width, 3) and math.isclose(scale, 1):
        return rgb
    left, top = max(0, width - scale * rig.width) / 2, max(0, height - scale * rig.height) / 2
    image = Image.fromarray(rgb[..., 0] if rgb.shape[2:] == (1,) else rgb).convert("RGB")
    box = (left, top, width - left, height - top)
    return np.array(image.resize((rig.width, rig.height), Image.Resampling.BILINEAR, box))


def read_frames(path: Path) -> Iterator[np.ndarray]:
    """Every frame of a folder of images, of a video, or of one image."""
    if path.is_dir():
        images = list_images(path)
        if not images:
            raise InputError(f"{path}: holds no images.")
        yield from map(read_rgb, images)
    elif is_image(path.name):
        yield read_rgb(path)
    else:
        yield from _read_video(path)


def _read_video(path: Path) -> Iterator[np.ndarray]:
    import av

    try:
        with path.open("rb") as file, av.open(file, "r") as video:
            if not video.streams.video:
                raise InputError(f"{path}: holds no video stream.")
            for frame in video.decode(video=0):
                yield np.ascontiguousarray(np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90)))
    except (av.FFmpegError, OSError) as error:
        raise InputError(f"{path}: not a readable video ({error.strerror or error}).") from None
