"""Camera frames from image files, folders and videos, as `(height, width, 3)` uint8 RGB."""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from decimal import Decimal
from io import BytesIO
from os.path import commonprefix
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image, ImageOps

from geoscaffold.errors import InputError
from geoscaffold.files import atomic, natural_key
from geoscaffold.rig import MAX_PIXELS, Rig

if TYPE_CHECKING:
    from av import VideoFrame
    from av.container import InputContainer

IMAGE_SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff"}
VIDEO_SUFFIXES = ".mp4", ".mkv", ".mov", ".avi", ".webm"
DEPTH_MODES = "I", "F"  # one channel of more than 8 bits
NUMBER = re.compile(r"\d+(?:\.\d+)?")  # a count, or a time in seconds
ZEROS = str.maketrans("123456789", "0" * 9)
# FFmpeg goes by a file's content, and would open the files and addresses that a playlist names.
ALONE = {"protocol_whitelist": "none"}


def is_image(name: str) -> bool:
    """Hidden files, such as the `._001.jpg` that macOS leaves, are not frames."""
    return not name.startswith(".") and name[name.rfind(".") :].lower() in IMAGE_SUFFIXES


def in_order(names: Iterable[str]) -> list[str]:
    """The images that have a number in their name, by their numbers. Raises `ValueError` if they are not one series."""
    frames = sorted(name for name in names if is_image(name) and NUMBER.search(name))
    if len(set(map(_shape, frames))) < 2:
        return frames
    # No walk lasts under a second, so the dot in `cam0.1` to `cam0.11` is no decimal point.
    shared = commonprefix(frames).rfind(".") + 1  # noqa: RUF071 (names, not paths)
    numbered: dict[tuple[Decimal, ...], str] = {}
    for name in frames:
        numbers = tuple(map(Decimal, NUMBER.findall(name, shared)))
        if numbers in numbered:
            raise ValueError(f"{numbered[numbers]} and {name} have the same number. Move one out")
        if _series(name) != _series(frames[0]):
            raise ValueError(f"{frames[0]} and {name} are not of one series of frames. Move the other images out")
        numbered[numbers] = name
    return [numbered[numbers] for numbers in sorted(numbered)]


def _shape(name: str) -> str:
    return name.translate(ZEROS)


def _series(name: str) -> tuple[str, int]:
    """What follows the number may vary, as JanusVLN's labels do."""
    words = NUMBER.split(name.lower())
    return words[0], len(words)


@contextmanager
def open_image(source: Path | bytes, name: str | None = None) -> Iterator[Image.Image]:
    """An image of allowed size. A failure to decode it inside the block names the file, or `name`."""
    name = name or (str(source) if isinstance(source, Path) else "The frame")
    try:
        with Image.open(source if isinstance(source, Path) else BytesIO(source)) as image:
            if image.width * image.height > MAX_PIXELS:
                raise InputError(f"{name}: {image.width}x{image.height} is over the limit of {MAX_PIXELS:,} pixels.")
            if image.format == "EPS":  # under any name, Pillow would run it in Ghostscript
                raise ValueError("it is a PostScript program")
            yield image
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise InputError(f"{name}: is over the limit of {MAX_PIXELS:,} pixels.") from None
    except (OSError, SyntaxError, ValueError) as error:
        raise InputError(f"{name}: not a readable image ({getattr(error, 'strerror', None) or error}).") from None


def read_rgb(source: Path | bytes, name: str | None = None) -> np.ndarray:
    with open_image(source, name) as image:
        return _shown(image)


def as_array(frame: np.ndarray | Image.Image) -> np.ndarray:
    """A Pillow image's own numbers may be palette indices or inks, so it is read as its file would be."""
    if not isinstance(frame, Image.Image):
        return np.asarray(frame)
    try:
        return _shown(frame)
    except ValueError as error:
        raise InputError(f"A frame cannot be an image of mode {frame.mode}: {error}.") from None


def _shown(image: Image.Image) -> np.ndarray:
    if image.mode.startswith(DEPTH_MODES):
        raise ValueError("it has one channel of more than 8 bits, like a depth map")
    image = ImageOps.exif_transpose(image)
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))


def fit_frame(rgb: np.ndarray | Image.Image, rig: Rig, hfov: float | None = None) -> np.ndarray:
    """A grey, RGB or RGBA frame as the rig's camera would see it: cropped about its centre, never stretched.

    Given this frame's horizontal field of view in degrees, a wider view is cropped to the rig's.
    """
    rgb = as_array(rgb)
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
            yield from (_as_played(frame, video) for frame in video.decode(video=0))


def sample_frames(path: Path, count: int, keep: Callable[[np.ndarray], np.ndarray] = np.asarray) -> list[np.ndarray]:
    """`count` evenly spaced frames of `read_frames`, or all if there are fewer. Only what `keep` returns is held."""
    if images := _images(path):
        return [keep(read_rgb(images[index])) for index in spaced(len(images), count)]
    wanted = set(spaced(_count_frames(path), count))
    frames, passed = [], None
    with _open_video(path) as video:
        for index, frame in enumerate(video.decode(video=0)):
            passed = None if index in wanted else frame
            if index in wanted:
                frames.append(keep(_as_played(frame, video)))
        if passed is not None and len(frames) < len(wanted):  # a clip cut between key frames decodes to fewer
            frames.append(keep(_as_played(passed, video)))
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
        stream.codec_context.width, stream.codec_context.height = width + width % 2, height + height % 2
        yield lambda rgb: video.mux(stream.encode(av.VideoFrame.from_ndarray(rgb, format="rgb24")))
        video.mux(stream.encode())


def _images(path: Path) -> list[Path]:
    """The frames of a folder, or the one image; nothing for a video."""
    if not path.is_dir():
        return [path] if is_image(path.name) else []
    images = [file for file in path.iterdir() if is_image(file.name) and not file.is_dir()]
    examples = {_shape(file.name): file for file in images}
    if len(examples) > 1:  # scans keep depth maps beside their frames
        depths = {shape for shape, file in examples.items() if _is_depth(file)}
        images = [file for file in images if _shape(file.name) not in depths]
    if not images:
        raise InputError(f"{path}: holds no images.")
    try:
        return [path / name for name in in_order(file.name for file in images)] or sorted(images, key=natural_key)
    except ValueError as error:
        raise InputError(f"{path}: {error}.") from None


def _is_depth(path: Path) -> bool:
    with suppress(InputError), open_image(path) as image:  # a broken frame is named when it is read
        return image.mode.startswith(DEPTH_MODES)
    return False


@contextmanager
def _open_video(path: Path) -> Iterator["InputContainer"]:
    import av

    try:
        with path.open("rb") as file, av.open(file, "r", container_options=ALONE) as video:
            if not video.streams.video or video.format.name == "tty":  # FFmpeg would draw a text file
                raise InputError(f"{path}: holds no video stream.")
            if codec := video.streams.video[0].codec_context:
                if (width := max(codec.width, _played_width(codec.width, video))) * codec.height > MAX_PIXELS:
                    raise InputError(f"{path}: {width}x{codec.height} is over the limit of {MAX_PIXELS:,} pixels.")
                codec.options = {"max_pixels": str(MAX_PIXELS)}  # any later frame may state another size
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


def _played_width(width: int, video: "InputContainer") -> int:
    return max(1, round(width * (video.streams.video[0].sample_aspect_ratio or 1)))


def _as_played(frame: "VideoFrame", video: "InputContainer") -> np.ndarray:
    """With square pixels, and turned or flipped by its display matrix."""
    width = min(_played_width(frame.width, video), MAX_PIXELS // frame.height)
    rgb = frame.to_ndarray(format="rgb24", width=width, height=frame.height)
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is not None:
        a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()  # (x, y) goes to (ax + cy, bx + dy)
        rgb, across, down = (rgb.swapaxes(0, 1), c, b) if abs(b) > abs(a) else (rgb, a, d)
        rgb = rgb[:: -1 if down < 0 else 1, :: -1 if across < 0 else 1]
    return np.ascontiguousarray(rgb)
