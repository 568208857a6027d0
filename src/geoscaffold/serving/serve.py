"""The `serve` command."""

import asyncio
import os
import socket
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from geoscaffold.errors import InputError, require_positive
from geoscaffold.files import taking_paths
from geoscaffold.schedule import MAX_TOKENS, check_instruction

if TYPE_CHECKING:
    from fastapi import FastAPI

    from geoscaffold.serving.traffic import HttpServer, Traffic

EPISODES = 8


@taking_paths
def serve(
    export: str | Path,
    /,
    *,
    port: int = 5801,
    host: str = "127.0.0.1",
    instruction: str | None = None,
    token: str | None = None,
    allow: Sequence[str] = (),
    hfov: float | None = None,
    max_episodes: int | None = None,
    max_prompt_tokens: int = MAX_TOKENS,
    idle_seconds: float = 600,
    record: Path | None = None,
    device: str | None = None,
    compile: bool | None = None,
) -> None:
    """Serve an export to robots: our API, StreamVLN's /eval_vln, and a page at /.

    Args:
        export: An export's folder or hub name.
        port: The port. The default is StreamVLN's, and 0 takes a free one.
        host: The IP address to listen on. Any but loopback needs --token or --allow.
        instruction: The route for StreamVLN's client, which sends none.
        token: A secret that clients must send. By default GEOSCAFFOLD_TOKEN, which other users cannot see in `ps`.
        allow: IP addresses of clients that need no token, separated by commas.
        hfov: The horizontal field of view in degrees of cameras that state none. A wider one than in training is
            cropped to it.
        max_episodes: Episodes that may be live at once. Each has a key-value cache. By default as many as fit, up to 8.
        max_prompt_tokens: Most tokens in an instruction with its prompt and first frame. Every cache grows to fit
            the longest, so lower this where memory is short.
        idle_seconds: An episode ends after so long without a request.
        record: A folder in which to record every episode's frames and actions.
        device: Where to run; a GPU if there is one.
        compile: Compile the policy before listening. By default only on a GPU.
    """
    from geoscaffold.serving.access import Access, address

    access = Access.on(host, os.environ.get("GEOSCAFFOLD_TOKEN") or None if token is None else token, allow)
    require_positive(max_episodes=max_episodes, max_prompt_tokens=max_prompt_tokens)
    if max_prompt_tokens > MAX_TOKENS:
        raise InputError(f"--max-prompt-tokens can be at most {MAX_TOKENS:,}, not {max_prompt_tokens:,}.")
    if not idle_seconds > 0 or idle_seconds == float("inf"):
        raise InputError(f"--idle-seconds must be a positive number, not {idle_seconds}.")
    if hfov is not None and not 0 < hfov < 180:
        raise InputError(f"--hfov must be between 0 and 180 degrees, not {hfov}.")
    if instruction is not None:
        check_instruction(instruction)

    with _bound(str(address(host)), port) as listener, ExitStack() as stack:
        from geoscaffold import bundle
        from geoscaffold.memory import streams_that_fit
        from geoscaffold.navigator import Navigator, default_device
        from geoscaffold.recording import recording
        from geoscaffold.serving.app import build_app
        from geoscaffold.serving.engine import Engine
        from geoscaffold.serving.episodes import Episodes
        from geoscaffold.serving.streamvln import FORWARD_STEP, TURN_ANGLE
        from geoscaffold.serving.traffic import Traffic

        folder = bundle.locate(export)
        policy = bundle.load_policy(folder, default_device(device))
        streams = max_episodes or streams_that_fit(policy, EPISODES, max_prompt_tokens)
        if not max_episodes and streams < EPISODES:
            print(f"Memory allows {streams} live at once. A lower --max-prompt-tokens allows more.", file=sys.stderr)
        navigator = Navigator(policy, streams, compile=compile)
        rig = navigator.rig
        if navigator.senses:
            raise InputError(f"{export}: needs depth and pose with each frame, and the server takes RGB alone.")
        if instruction and (rig.forward_step, rig.turn_angle) != (FORWARD_STEP, TURN_ANGLE):
            print(
                f"warning: this policy steps {rig.forward_step} m and turns {rig.turn_angle} degrees, "
                f"but StreamVLN's client moves {FORWARD_STEP} m and {TURN_ANGLE} degrees.",
                file=sys.stderr,
            )
        recorder = stack.enter_context(recording(record, rig, str(export))) if record else None
        engine = stack.enter_context(closing(Engine(navigator, max_prompt_tokens)))
        episodes, traffic = Episodes(engine, idle_seconds, hfov, recorder), Traffic(navigator.streams)
        app = build_app(
            episodes, access, traffic, Path(export).absolute().name, bundle.read_header(folder), instruction
        )
        asyncio.run(engine.warm_up())

        listener.listen(socket.SOMAXCONN)
        bound, port = listener.getsockname()[:2]
        print(f"Ready at http://{f'[{bound}]' if ':' in bound else bound}:{port}/", flush=True)
        http_server(app, traffic).run([listener])


def http_server(app: "FastAPI", traffic: "Traffic") -> "HttpServer":
    from geoscaffold.serving.traffic import HttpServer

    return HttpServer(app, traffic)


@contextmanager
def _bound(host: str, port: int) -> Iterator[socket.socket]:
    """Bound early, so that a port in use shows before the model loads. It refuses connections until it listens."""
    # asyncio turns Nagle's algorithm off only on sockets that name their protocol; with it, each reply waits 40 ms.
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            listener.bind((host, port))
        except (OSError, OverflowError) as error:
            raise InputError(f"Cannot listen on port {port} of {host}: {error}") from None
        yield listener
