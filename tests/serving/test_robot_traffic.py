"""Connections that fall silent, more requests than fit, and stopping in the middle of one."""

import selectors
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import httpx
import pytest
from robots import FRAMES, agree, connect, encoded, head, post, start

ROOM = 8 + 64
SILENCES = {
    "from the start": "",
    "within the headers": "POST /episodes HTTP/1.1\r\nHost: ro",
    "after a look at the health": "GET /health HTTP/1.1\r\nHost: robot\r\n\r\n",
    "between requests": "GET /model HTTP/1.1\r\nHost: robot\r\n\r\n",
    "within the body": head("/episodes/unknown", 9) + "half",
}


def still_open(link):
    link.setblocking(False)
    try:
        with suppress(ConnectionError):
            while link.recv(2**16):
                pass
    except BlockingIOError:
        return True
    return False


def status(link):
    return int(link.makefile("rb").readline().split()[1])


@pytest.mark.parametrize("silence", SILENCES)
def test_silent_connections_lock_no_one_out(served, endless, alone, silence):
    http = served(endless)
    episode, port = start(http), http.base_url.port
    steps = [post(http, episode, 0, encoded(FRAMES[0])).json()]
    with ExitStack() as stack:
        silent = []
        for _ in range(ROOM + 10):
            silent.append(stack.enter_context(connect(port, SILENCES[silence])))
            assert http.get("/health").status_code == 200
        with httpx.Client(base_url=http.url, trust_env=False, timeout=60) as new:
            assert post(new, start(new), 0, encoded(FRAMES[0])).is_success
        steps.append(post(http, episode, 1, encoded(FRAMES[1])).json())
        assert sum(map(still_open, silent)) <= ROOM
    agree(steps, alone(endless, FRAMES[:2]))


def test_silent_connections_do_not_displace_a_frame_on_its_way(served, endless):
    http, frame = served(endless), encoded(FRAMES[0])
    with ExitStack() as stack:
        robot = stack.enter_context(connect(http.base_url.port, head(start(http), len(frame))))
        for _ in range(2 * ROOM):
            stack.enter_context(connect(http.base_url.port))
        assert status(stack.enter_context(connect(http.base_url.port, SILENCES["between requests"]))) == 200
        robot.sendall(frame)
        assert status(robot) == 200


def test_requests_beyond_the_room_are_refused_and_the_health_is_not(served, endless, gate):
    http, frame = served(endless), encoded(FRAMES[0])
    episode = start(http)
    gate.close()
    with ExitStack() as stack:
        stack.callback(gate.open)
        links, replies = [], stack.enter_context(selectors.DefaultSelector())
        for _ in range(ROOM + 1):
            links.append(stack.enter_context(connect(http.base_url.port)))
            links[-1].sendall(head(episode, len(frame)).encode() + frame)
            replies.register(links[-1], selectors.EVENT_READ)
        assert replies.select(60)
        assert http.get("/health").status_code == 200
        gate.open()
        assert sorted(map(status, links)) == [200] * ROOM + [503]


def test_a_server_that_stops_while_the_policy_is_busy_says_so(running, endless, gate, monkeypatch, capfd):
    monkeypatch.setattr("geoscaffold.serving.traffic.STOP_SECONDS", 0.2)
    with ThreadPoolExecutor(1) as pool, running(endless) as http:
        episode = start(http)
        gate.close()
        sent = pool.submit(
            httpx.post, f"{http.url}{episode}/frames?step=0", content=encoded(FRAMES[0]), trust_env=False
        )
        sent.add_done_callback(lambda _: gate.open())
        assert gate.reached.wait(60)
    assert (sent.result().status_code, sent.result().json()) == (503, {"detail": "The server is stopping."})
    assert "Traceback" not in capfd.readouterr().err


def test_sigterm_lets_requests_finish_and_logs_no_traceback(program, endless):
    command, frame = [program, "serve", endless, "--port", "0", "--device", "cpu"], encoded(FRAMES[0])
    with ExitStack() as stack:
        server = stack.enter_context(
            subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        )
        stack.callback(server.kill)
        http = stack.enter_context(httpx.Client(base_url=server.stdout.readline().split()[-1], trust_env=False))
        slow, stalled = (
            stack.enter_context(connect(http.base_url.port, head(start(http), len(frame)))) for _ in range(2)
        )
        idle = stack.enter_context(connect(http.base_url.port, SILENCES["between requests"]))
        assert status(idle) == 200
        server.terminate()
        while still_open(idle):
            time.sleep(0.05)
        slow.sendall(frame)
        errors = server.communicate(timeout=60)[1]
        assert "Traceback" not in errors
        assert "ERROR" not in errors
        assert (status(slow), status(stalled), server.returncode) == (200, 503, -signal.SIGTERM)
