"""Who may talk to the server, and how much they may send."""

import asyncio
import hmac
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address, ip_address
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from geoscaffold.errors import InputError
from geoscaffold.serving.limits import BODY_SECONDS, MAX_BODY_BYTES, Refusal

Address = IPv4Address | IPv6Address
PUBLIC = {"/", "/page.js", "/page.css", "/health"}  # the page has to load before it can ask for the token
TOO_LARGE = f"The body is over the limit of {MAX_BODY_BYTES >> 20} MiB."


def address(text: str) -> Address | None:
    with suppress(ValueError):
        found = ip_address("127.0.0.1" if text == "localhost" else text)
        return getattr(found, "ipv4_mapped", None) or found
    return None


@dataclass(frozen=True)
class Access:
    """With neither a token nor a list, the server is on loopback and open to this machine."""

    token: str | None = None
    allowed: frozenset[Address] = frozenset()

    @classmethod
    def on(cls, host: str, token: str | None, allow: Sequence[str]) -> "Access":
        """The rule for a server that is to listen on `host`."""
        if (bound := address(host)) is None:
            raise InputError(f"--host takes an IP address of this machine, not {host!r}.")
        if token is not None and not (token and token.isascii() and token.isprintable() and " " not in token):
            raise InputError("The token must be printable ASCII without spaces, and not empty.")
        allowed = set()
        for text in (part.strip() for listed in allow for part in listed.split(",")):
            if (client := address(text)) is None or client.is_unspecified:
                raise InputError(f"--allow takes the IP addresses of single clients, not {text!r}.")
            allowed.add(client)
        if not (bound.is_loopback or token or allowed):
            raise InputError(
                f"--host {host} can be reached from other machines. Give --token (or GEOSCAFFOLD_TOKEN), "
                "or --allow with the address of each client that cannot send one."
            )
        return cls(token, frozenset(allowed))

    def check(self, client: str, headers: Headers, private: bool = False) -> None:
        """The reply to a `private` request tells of other clients."""
        scheme, _, sent = headers.get("authorization", "").partition(" ")
        if self.token and scheme.lower() == "bearer" and hmac.compare_digest(sent.encode(), self.token.encode()):
            return
        if (self.token or self.allowed) and address(client) not in self.allowed:
            if self.token:
                cause = "Send the server's token, as `Authorization: Bearer TOKEN`."
                raise Refusal(401, cause, {"WWW-Authenticate": "Bearer"})
            raise Refusal(403, f"The address {client} is not in the server's --allow list.")
        if "origin" in headers and not _own_page(headers):
            raise Refusal(403, "Without a token, a browser may call only from this server's page at its IP address.")
        if private and not _by_address(headers):  # a site that points its name here sends no origin with a GET
            raise Refusal(403, "Without a token, ask for this at the server's IP address or at localhost.")


def _own_page(headers: Headers) -> bool:
    """Any site that a trusted machine visits can post here, even under a name that it points at this address."""
    with suppress(ValueError):
        return urlsplit(headers["origin"]).netloc == headers.get("host") and _by_address(headers)
    return False


def _by_address(headers: Headers) -> bool:
    with suppress(ValueError):
        return address(urlsplit(f"//{headers.get('host')}").hostname or "") is not None
    return False


class Guard:
    """Turns away strangers before their body is read, and a body as soon as it passes the limit."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self.app, self.access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, received = Headers(scope=scope), 0
        try:
            if scope["path"] not in PUBLIC:
                private = (scope["method"], scope["path"]) == ("GET", "/episodes")
                self.access.check((scope.get("client") or [""])[0], headers, private)
            if int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
                raise Refusal(413, TOO_LARGE)
        except Refusal as refusal:
            return await refusal.response()(scope, receive, send)

        async def counted() -> Message:
            nonlocal received
            try:
                async with asyncio.timeout(BODY_SECONDS):  # else a robot that drives out of range holds its connection
                    message = await receive()
            except TimeoutError:
                raise HTTPException(408, f"The body stalled for {BODY_SECONDS} s.", {"Connection": "close"}) from None
            received += len(message.get("body", b""))
            if received > MAX_BODY_BYTES:  # a chunked body states no length
                raise HTTPException(413, TOO_LARGE)
            return message

        return await self.app(scope, counted, send)
