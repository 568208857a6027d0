"""What the server accepts, and how it refuses the rest."""

import asyncio
from dataclasses import dataclass

import numpy as np
from starlette.responses import JSONResponse

from geoscaffold.errors import InputError
from geoscaffold.frames import fit_frame, open_image, read_rgb
from geoscaffold.rig import Rig

MAX_BODY_BYTES = 16 * 2**20
BODY_SECONDS = 30  # of silence in the middle of a body
SPARE_REQUESTS = 64  # under way, beyond one for each episode; with the limit on bodies, this bounds their memory
STOP_SECONDS = 5  # for requests to finish, once the server is told to stop
QUIET_SECONDS = 5  # without a request, after which an episode no longer keeps a new one out
ASIDE_BYTES = 256 * 2**20  # for each place, of what the episodes without one need to go on
LEAST_BYTES = 2**20  # that such an episode counts for, which bounds their number
MAX_PIXELS = 4096 * 4096
QUICK_BYTES, QUICK_PIXELS = 2**18, 2**19  # such a frame is decoded too soon to be worth a change of thread
FORMATS = ("JPEG", "MPO", "PNG", "WEBP", "BMP")  # MPO is the JPEG of many phones


class Refusal(InputError):
    """A request that is answered with this HTTP status and changes nothing."""

    def __init__(self, status: int, cause: str, headers: dict[str, str] | None = None) -> None:
        super().__init__(cause)
        self.status, self.headers = status, headers

    def response(self) -> JSONResponse:
        return JSONResponse({"detail": str(self).encode(errors="replace").decode()}, self.status, self.headers)


@dataclass(frozen=True)
class Upload:
    """An encoded frame, and what is known of its camera."""

    data: bytes
    hfov: float | None = None
    swapped: bool = False  # red and blue

    async def decode(self, rig: Rig) -> np.ndarray:
        """The frame as the policy is to see it. Its size and format are checked before any pixel is decoded."""
        try:
            if len(self.data) <= QUICK_BYTES and self._pixels() <= QUICK_PIXELS:
                return self._fitted(rig)
            await asyncio.to_thread(self._pixels)
            return await asyncio.to_thread(self._fitted, rig)
        except InputError:
            raise
        except Exception as error:  # Pillow raises many kinds on damaged metadata
            raise InputError(f"The frame: not a readable image ({error}).") from None

    def _pixels(self) -> int:
        with open_image(self.data) as image:
            if image.format not in FORMATS:
                raise Refusal(415, f"The frame is {image.format}. Send JPEG, PNG, WebP or BMP.")
            if (pixels := image.width * image.height) > MAX_PIXELS:
                raise Refusal(413, f"The frame is {image.width}x{image.height}; the limit is {MAX_PIXELS:,} pixels.")
            return pixels

    def _fitted(self, rig: Rig) -> np.ndarray:
        rgb = fit_frame(read_rgb(self.data), rig, self.hfov)
        return np.ascontiguousarray(rgb[..., ::-1]) if self.swapped else rgb
