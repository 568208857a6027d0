"""Camera frames from image files, folders and videos, as `(height, width, 3)` uint8 RGB."""

from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from geoscaffold.errors import InputError
from geoscaffold.files import natural_key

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
        with path.open("rb") as file, av.open(file) as video:
            if not video.streams.video:
                raise InputError(f"{path}: holds no video stream.")
            for frame in video.decode(video=0):
                yield np.ascontiguousarray(np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90)))
    except (av.FFmpegError, OSError) as error:
        raise InputError(f"{path}: not a readable video ({error.strerror or error}).") from None
