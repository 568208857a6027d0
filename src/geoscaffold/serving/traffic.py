"""Bounds on connections and on requests under way. Whoever has been silent longest makes room for a newcomer."""

import asyncio
import socket
from contextlib import suppress
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn import Config, Server
from uvicorn.protocols.http.h11_impl import H11Protocol

from geoscaffold.serving.access import PUBLIC
from geoscaffold.serving.limits import SPARE_REQUESTS, STOP_SECONDS, Refusal

ACCEPTED_AT_ONCE = 8  # so that a robot's request is read before the connections behind it can push it out


class Traffic:
    """Each kind of waiting has a line of its own, oldest first, so that a flood of one kind displaces no other."""

    def __init__(self, episodes: int) -> None:
        self.room = episodes + SPARE_REQUESTS
        self.connections: set[asyncio.Transport] = set()
        self.strangers: dict[asyncio.Transport, None] = {}  # have made no request that the guard had to admit
        self.resting: dict[asyncio.Transport, None] = {}  # between two that it did
        self.requests: set[asyncio.Task[Any]] = set()  # whose reply has not begun; each may hold a body
        self.uploads: dict[asyncio.Task[Any], None] = {}  # those of them that wait for more of it
        self.stopping = False

    def line_up(self, connection: asyncio.Transport, line: dict[asyncio.Transport, None]) -> None:
        if connection in self.connections:
            line[connection] = None
        if len(line) > self.room:
            oldest = next(iter(line))
            del line[oldest]
            oldest.abort()  # closing would wait for a peer that does not read

    def step_out(self, connection: asyncio.Transport) -> None:
        self.strangers.pop(connection, None)
        self.resting.pop(connection, None)

    def admit(self, request: asyncio.Task[Any]) -> bool:
        if len(self.requests) >= self.room:
            if not self.uploads:
                return False
            self.give_up(next(iter(self.uploads)))
        self.requests.add(request)
        return True

    def give_up(self, request: asyncio.Task[Any]) -> None:
        self.requests.remove(request)
        self.uploads.pop(request, None)
        request.cancel()

    def refusal(self) -> Refusal:
        cause = "The server is stopping." if self.stopping else f"The server has {self.room} requests under way."
        return Refusal(503, cause, {"Connection": "close"})


class Admission:
    """Tells `traffic` what each request waits for, and answers one that it gives up."""

    def __init__(self, app: ASGIApp, traffic: Traffic) -> None:
        self.app, self.traffic = app, traffic

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        traffic, connection, request = self.traffic, scope["state"]["connection"], asyncio.current_task()
        line = traffic.resting if connection in traffic.resting else traffic.strangers
        traffic.step_out(connection)
        if scope["path"] in PUBLIC:  # answered at once, and with no body read
            traffic.line_up(connection, line)
            await self.app(scope, receive, send)
            return
        assert request
        replying = False

        async def upload() -> Message:
            traffic.uploads[request] = None
            try:
                return await receive()
            finally:
                traffic.uploads.pop(request, None)

        async def reply(message: Message) -> None:
            nonlocal replying
            if not replying:
                replying = True
                traffic.requests.discard(request)
                traffic.line_up(connection, traffic.resting)
            await send(message)

        if traffic.admit(request):
            try:
                with suppress(asyncio.CancelledError):
                    await self.app(scope, upload, reply)
            finally:
                traffic.requests.discard(request)
        if not replying:
            await traffic.refusal().response()(scope, receive, reply)


class HttpServer(Server):
    def __init__(self, app: ASGIApp, traffic: Traffic) -> None:
        class Connection(H11Protocol):
            def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
                super().connection_made(transport)
                self.app_state = {"connection": transport}  # becomes each request's `state`
                traffic.connections.add(transport)
                traffic.line_up(transport, traffic.strangers)

            def connection_lost(self, exc: Exception | None) -> None:
                traffic.connections.remove(self.transport)
                traffic.step_out(self.transport)
                super().connection_lost(exc)

        config = Config(
            app,
            loop="asyncio",
            http=Connection,
            ws="none",
            lifespan="off",
            log_level="warning",
            proxy_headers=False,  # --allow goes by the peer's address, never by what a header claims
            backlog=ACCEPTED_AT_ONCE,
            timeout_keep_alive=60,
        )
        super().__init__(config)
        self.traffic = traffic

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or []:  # asyncio has made the system's queue as short as its own batch
            listener.listen(socket.SOMAXCONN)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Requests get a while to finish, unless Ctrl-C is pressed again. The rest are told why they did not."""
        self.traffic.stopping = True
        with suppress(TimeoutError):
            await asyncio.wait_for(super().shutdown(sockets), STOP_SECONDS)
        for request in list(self.traffic.requests):
            self.traffic.give_up(request)
        await self._settle()
        for connection in list(self.traffic.connections):
            connection.abort()
        await self._settle()

    async def _settle(self) -> None:
        if self.server_state.tasks:
            await asyncio.wait(self.server_state.tasks, timeout=0.5)
