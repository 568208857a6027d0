import queue
import threading
import time
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import httpx
import pytest
import torch
from building import INSTRUCTION, random_walk, small_policy

from geoscaffold import bundle
from geoscaffold.navigator import Navigator
from geoscaffold.serving import serve


def restless(folder, stops=False, **dialogue):
    """A random policy whose action follows what it sees. If it `stops`, it does so where it would change its move."""
    policy = small_policy(**dialogue)
    model, ids, states = policy.backbone.model, policy.dialogue.action_ids, []
    hook = policy.backbone.decoder.norm.register_forward_hook(lambda _, __, output: states.append(output[0, -1]))
    navigator = Navigator(policy)
    navigator.reset(INSTRUCTION)
    for frame in random_walk(12)[0]:
        navigator.act(frame)
    hook.remove()
    head, usual = model.lm_head.weight.detach().clone(), torch.stack(states).mean(0)
    head[ids] -= (head[ids] @ usual)[:, None] * usual / usual.square().sum()
    head[ids[0]] = head[ids[1:]].mean(0)
    model.lm_head.weight = torch.nn.Parameter(head)
    if stops:
        navigator.reset(INSTRUCTION)
        first, *later = (navigator.act(frame) for frame in random_walk(12)[0])
        other = ids[next(action for action in later if action != first)]
        head[[ids[0], other]] = head[[other, ids[0]]]
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    bundle.save_policy(policy, folder, {})
    return folder


@pytest.fixture(scope="session")
def endless(tmp_path_factory):
    return restless(tmp_path_factory.mktemp("endless"))


@pytest.fixture(scope="session")
def stopping(tmp_path_factory):
    return restless(tmp_path_factory.mktemp("stopping"), stops=True)


@pytest.fixture(scope="session")
def striding(tmp_path_factory):
    return restless(tmp_path_factory.mktemp("striding"), actions_per_turn=4)


@pytest.fixture(scope="session")
def alone():
    """The decisions of a navigator of its own, with no server."""
    navigators = {}

    def decisions(export, frames, instruction=INSTRUCTION):
        if export not in navigators:
            navigators[export] = Navigator.load(export, "cpu")
        navigators[export].reset(instruction)
        return [navigators[export].decide({0: frame})[0] for frame in frames]

    return decisions


@pytest.fixture(scope="session")
def running(cli):
    """Run `geoscaffold serve` in a thread, on a free port of loopback, and yield an HTTP client for it."""

    @contextmanager
    def run(export, *options):
        made, build = queue.Queue(), serve.http_server

        def capture(*arguments):
            server = build(*arguments)
            start = server.run
            server.run = lambda sockets: made.put((server, sockets[0].getsockname()[1])) or start(sockets)
            return server

        def command():
            try:
                cli("serve", export, "--port", 0, "--device", "cpu", *options)
            except BaseException as error:
                made.put(error)

        thread = threading.Thread(target=command, daemon=True)
        with patch.object(serve, "http_server", capture):
            thread.start()
            if isinstance(result := made.get(timeout=300), BaseException):
                raise result
        server, port = result
        try:
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as http:
                http.url = f"http://127.0.0.1:{port}"
                yield http
        finally:
            server.should_exit = True
            thread.join()

    return run


@pytest.fixture
def clock(monkeypatch):
    """The clock by which episodes age. It stands still until a test adds to `now`."""
    clock = SimpleNamespace(now=time.monotonic(), monotonic=lambda: clock.now)
    monkeypatch.setattr("geoscaffold.serving.episodes.time", clock)
    return clock


@pytest.fixture
def gate(monkeypatch):
    """Once `close` is called, the policy sets `reached` at its next frame and waits for `open`."""
    reached, opened, decide = threading.Event(), threading.Event(), Navigator.decide

    def wait(*arguments):
        reached.set()
        assert opened.wait(60)
        return decide(*arguments)

    return SimpleNamespace(
        close=lambda: monkeypatch.setattr(Navigator, "decide", wait), reached=reached, open=opened.set
    )


@pytest.fixture
def served(running):
    with ExitStack() as stack:
        yield lambda *arguments: stack.enter_context(running(*arguments))
