"""What the server accepts, and how it refuses the rest."""

from dataclasses import dataclass

import numpy as np

from geoscaffold.errors import InputError
from geoscaffold.frames import fit_frame, open_image, read_rgb
from geoscaffold.rig import Rig

MAX_BODY_BYTES = 16 * 2**20
MAX_PIXELS = 4096 * 4096
MAX_PROMPT_TOKENS = 4096  # every stream's cache grows to fit the longest instruction
FORMATS = ("JPEG", "MPO", "PNG", "WEBP", "BMP")  # MPO is the JPEG of many phones


class Refusal(InputError):
    """A request that is answered with this HTTP status and changes nothing."""

    def __init__(self, status: int, cause: str) -> None:
        super().__init__(cause)
        self.status = status


@dataclass(frozen=True)
class Upload:
    """An encoded frame, and what is known of its camera."""

    data: bytes
    hfov: float | None = None
    swapped: bool = False  # red and blue

    def decode(self, rig: Rig) -> np.ndarray:
        """The frame as the policy is to see it. Its size and format are checked before any pixel is decoded."""
        try:
            with open_image(self.data) as image:
                if image.format not in FORMATS:
                    raise Refusal(415, f"The frame is {image.format}. Send JPEG, PNG, WebP or BMP.")
                if image.width * image.height > MAX_PIXELS:
                    size = f"{image.width}x{image.height}"
                    raise Refusal(413, f"The frame is {size}, over the limit of {MAX_PIXELS:,} pixels.")
            rgb = fit_frame(read_rgb(self.data), rig, self.hfov)
        except InputError:
            raise
        except Exception as error:  # Pillow raises many kinds on damaged metadata
            raise InputError(f"The frame: not a readable image ({error}).") from None
        return np.ascontiguousarray(rgb[..., ::-1]) if self.swapped else rgb
