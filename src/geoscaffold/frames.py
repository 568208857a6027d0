"""Camera frames from image files, folders and videos, as `(height, width, 3)` uint8 RGB."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image, ImageOps

from geoscaffold.errors import InputError
from geoscaffold.files import atomic, natural_key
from geoscaffold.rig import Rig

if TYPE_CHECKING:
    from av import VideoFrame
    from av.container import InputContainer

IMAGE_SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff"}
VIDEO_SUFFIXES = ".mp4", ".mkv", ".mov", ".avi", ".webm"
MAX_PIXELS = 64_000_000
DEPTH_MODES = "I", "F"  # one channel of more than 8 bits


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
        if image.mode.startswith(DEPTH_MODES):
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
    return np.array(image.resize((rig.width, rig.height), Image.Resampling.BILINEAR, box, reducing_gap=2))


def read_frames(path: Path) -> Iterator[np.ndarray]:
    """Every frame of a folder of images, of a video, or of one image."""
    if images := _images(path):
        yield from map(read_rgb, images)
    else:
        with _open_video(path) as video:
            yield from map(_upright, video.decode(video=0))


def sample_frames(path: Path, count: int) -> list[np.ndarray]:
    """`count` evenly spaced frames of `read_frames`, or all if there are fewer. Only these are ever held."""
    if images := _images(path):
        return [read_rgb(images[index]) for index in spaced(len(images), count)]
    wanted = set(spaced(_count_frames(path), count))
    frames, passed = [], None
    with _open_video(path) as video:
        for index, frame in enumerate(video.decode(video=0)):
            passed = None if index in wanted else frame
            if index in wanted:
                frames.append(_upright(frame))
        if passed is not None and len(frames) < len(wanted):  # a clip cut between key frames decodes to fewer
            frames.append(_upright(passed))
    if not frames:
        raise InputError(f"{path}: holds no frames.")
    return frames


def spaced(total: int, count: int) -> list[int]:
    """Evenly from the first to the last, rounded down, as VSI-Bench's evaluation samples."""
    return np.linspace(0, total - 1, min(count, total), dtype=int).tolist()


@contextmanager
def write_video(path: Path, width: int, height: int, rate: int) -> Iterator[Callable[[np.ndarray], None]]:
    """Yield a function that adds an RGB frame to an H.264 video, whose sides are rounded up to even numbers."""
    import av

    with atomic(path) as scratch, scratch.open("wb") as file, av.open(file, "w", "mp4") as video:
        # One thread, because the bytes would otherwise depend on the number of cores.
        stream = video.add_stream("libx264", rate, options={"preset": "veryfast", "crf": "18", "threads": "1"})
        stream.width, stream.height = width + width % 2, height + height % 2
        yield lambda rgb: video.mux(stream.encode(av.VideoFrame.from_ndarray(rgb, format="rgb24")))
        video.mux(stream.encode())


def _images(path: Path) -> list[Path]:
    """The frames of a folder, or the one image; nothing for a video."""
    if not path.is_dir():
        return [path] if is_image(path.name) else []
    images = list_images(path)
    examples = {image.suffix.lower(): image for image in images}
    if len(examples) > 1:  # scans keep depth maps as PNG beside their JPEG frames
        with_colour = [suffix for suffix, image in examples.items() if not _is_depth(image)]
        images = [image for image in images if image.suffix.lower() in with_colour]
    if not images:
        raise InputError(f"{path}: holds no images.")
    return images


def _is_depth(path: Path) -> bool:
    with open_image(path) as image:
        return image.mode.startswith(DEPTH_MODES)


@contextmanager
def _open_video(path: Path) -> Iterator["InputContainer"]:
    import av

    try:
        with path.open("rb") as file, av.open(file, "r") as video:
            if not video.streams.video:
                raise InputError(f"{path}: holds no video stream.")
            codec = video.streams.video[0].codec_context
            if codec and codec.width * codec.height > MAX_PIXELS:
                raise InputError(f"{path}: {codec.width}x{codec.height} is over the limit of {MAX_PIXELS:,} pixels.")
            yield video
    except (av.FFmpegError, OSError) as error:
        raise InputError(f"{path}: not a readable video ({error.strerror or error}).") from None


def _count_frames(path: Path) -> int:
    """By its packets, without decoding them: many containers state no count."""
    with _open_video(path) as video:
        shown = [not packet.is_discard for packet in video.demux(video=0) if packet.size]
        # A trimmed video also states more frames than it yields, but its index ends within the file.
        index = video.streams.video[0].index_entries
        if len(index) and index[len(index) - 1].pos + index[len(index) - 1].size > path.stat().st_size:
            raise InputError(f"{path}: is cut short, after {len(shown)} frames.")
    return sum(shown)


def _upright(frame: "VideoFrame") -> np.ndarray:
    return np.ascontiguousarray(np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90)))
