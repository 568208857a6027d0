"""A client for `geoscaffold serve`.

This file can be copied to a robot as it is: it needs only Python 3.8's standard library, and Pillow to send arrays.
"""

from __future__ import annotations

import json
import secrets
import time
from contextlib import suppress
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from io import BytesIO
from typing import Any, NamedTuple
from urllib.parse import urlsplit

STOP, FORWARD, LEFT, RIGHT = range(4)
TRIES = 3


class ServerError(RuntimeError):
    """The server refused a request, with this HTTP `status`, or gave no answer in time, with None."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Step(NamedTuple):
    step: int
    action: int  # STOP, FORWARD, LEFT or RIGHT
    name: str
    probabilities: list[float]
    latency_ms: float


class Client:
    """One robot, with one episode at a time. A request whose reply is lost is repeated, within `timeout` seconds."""

    def __init__(self, url: str = "http://127.0.0.1:5801", token: str | None = None, timeout: float = 10) -> None:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError(f"{url!r} is not an address such as http://127.0.0.1:5801.")
        self.url, self.timeout = url, timeout
        self._connection = (HTTPSConnection if parts.scheme == "https" else HTTPConnection)(parts.netloc)
        self._prefix = parts.path.rstrip("/")
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._episode: str | None = None
        self._step = 0

    def model(self) -> dict[str, Any]:
        """What is served. Its `rig` has the `forward_step` in metres and the `turn_angle` in degrees."""
        return self._request("GET", "/model")

    def reset(self, instruction: str, hfov: float | None = None) -> None:
        """End any earlier episode and start one. `hfov` is the camera's horizontal field of view in degrees."""
        self.end()
        body = json.dumps({"instruction": instruction, "hfov": hfov, "id": secrets.token_hex(16)}).encode()
        self._episode, self._step = self._request("POST", "/episodes", body, "application/json")["id"], 0

    def act(self, frame: Any, lossless: bool = False) -> Step:
        """The action for an image file's bytes, a uint8 RGB array or a Pillow image.

        The last two go as JPEG, or if `lossless` as PNG. Other types than uint8 raise `ValueError`, as their range
        cannot be known.

        After a timeout the server may have seen the frame, so go on with the same frame, or `reset`.
        """
        if self._episode is None:
            raise RuntimeError("Call reset(instruction) before the first frame.")
        data = bytes(frame) if isinstance(frame, (bytes, bytearray)) else _encode(frame, lossless)
        path = f"/episodes/{self._episode}/frames?step={self._step}"
        reply = self._request("POST", path, data, "application/octet-stream")
        self._step += 1
        return Step(*(reply[name] for name in Step._fields))

    def end(self) -> None:
        """Free the episode's place. If the server cannot be told, the episode expires there."""
        episode, self._episode = self._episode, None
        if episode is not None:
            with suppress(ServerError):
                self._request("DELETE", f"/episodes/{episode}")

    def close(self) -> None:
        self.end()
        self._connection.close()

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _request(self, method: str, path: str, body: bytes | None = None, kind: str | None = None) -> Any:
        connection, deadline = self._connection, time.monotonic() + self.timeout
        headers = {**self._headers, "Content-Type": kind} if kind else self._headers
        cause: object = "timed out"
        for _ in range(TRIES):
            connection.timeout = deadline - time.monotonic()
            if connection.timeout <= 0:
                break
            try:
                if connection.sock:
                    connection.sock.settimeout(connection.timeout)
                connection.request(method, self._prefix + path, body, headers)
                response = connection.getresponse()
                return _parse(response.status, response.read())
            except (OSError, HTTPException) as error:
                connection.close()  # so that a late reply is never taken for the next one
                cause = error
        raise ServerError(f"No answer from {self.url}: {cause}.")


def _parse(status: int, data: bytes) -> Any:
    try:
        reply = json.loads(data or b"null")
        if status < 300:
            return reply
        detail = reply["detail"]
    except (ValueError, TypeError, KeyError):  # not this server's own reply
        detail = f"HTTP {status}: {data[:200].decode(errors='replace')}"
    raise ServerError(detail, status)


def _encode(frame: Any, lossless: bool) -> bytes:
    from PIL import Image, ImageOps

    if not isinstance(frame, Image.Image):
        kind, shape = str(getattr(frame, "dtype", type(frame).__name__)), tuple(getattr(frame, "shape", ()))
        if kind != "uint8" or len(shape) < 2 or shape[2:] not in [(), (1,), (3,), (4,)] or 0 in shape:
            raise ValueError(f"A frame must be uint8 of shape (height, width, 3), not {kind} of shape {shape}.")
        frame = Image.fromarray(frame[..., 0] if shape[2:] == (1,) else frame)
    elif frame.mode.startswith(("I", "F")):
        raise ValueError(f"A frame cannot be an image of mode {frame.mode}, which has more than 8 bits a channel.")
    image, file = ImageOps.exif_transpose(frame).convert("RGB"), BytesIO()
    if lossless:
        image.save(file, "PNG", compress_level=1)
    else:
        image.save(file, "JPEG", quality=95, subsampling=0)
    return file.getvalue()
