"""Who may talk to the server, and for how long."""

import pytest
from robots import FRAMES, connect, encoded, go2, head, post, start
from starlette.datastructures import Headers

from geoscaffold.client import Client
from geoscaffold.errors import InputError
from geoscaffold.serving.access import Access
from geoscaffold.serving.limits import Refusal


def test_other_addresses_need_a_token_or_a_list(cli, monkeypatch):
    """The rule alone: nothing here binds or connects."""
    monkeypatch.delenv("GEOSCAFFOLD_TOKEN", raising=False)
    monkeypatch.setattr("geoscaffold.serving.serve._bound", lambda *_: pytest.fail("it got as far as binding"))
    for options, cause in [
        (["--host", "0.0.0.0"], "--token"),
        (["--host", "::"], "--token"),
        (["--host", "192.0.2.1", "--token", ""], "not empty"),
        (["--host", "192.0.2.1", "--allow", "0.0.0.0/0"], "single clients"),
    ]:
        with pytest.raises(InputError, match=cause):
            cli("serve", "export", *options)
    access = Access.on("192.0.2.1", "secret", ["192.0.2.7,192.0.2.8"])
    for client, headers in [
        ("192.0.2.8", {}),
        ("::ffff:192.0.2.7", {}),
        ("192.0.2.9", {"authorization": "Bearer secret"}),
    ]:
        access.check(client, Headers(headers))
    with pytest.raises(Refusal, match="token"):
        access.check("192.0.2.9", Headers({"authorization": "Bearer sécret"}))


def test_the_token_and_the_list_guard_a_running_server(served, endless, monkeypatch):
    listed = served(endless, "--allow", "192.0.2.7")
    assert listed.get("/model", headers={"X-Forwarded-For": "192.0.2.7"}).status_code == 403
    monkeypatch.setenv("GEOSCAFFOLD_TOKEN", "secret")
    http = served(endless, "--instruction", "go")
    assert [http.get(path).status_code for path in ("/", "/health", "/model", "/houses/1")] == [200, 200, 401, 401]
    assert go2(http, FRAMES[0], reset=True)[0].status_code == 401
    with Client(http.url, "secret") as client:
        assert client.model()["rig"]["width"] == 64


def test_other_sites_cannot_post_through_a_browser(served, endless):
    http = served(endless)
    for headers, status in [
        ({"Origin": http.url}, 201),
        ({"Origin": "http://site.example"}, 403),
        ({"Origin": "http://site.example", "Host": "site.example"}, 403),
    ]:
        assert http.post("/episodes", json={"instruction": "go"}, headers=headers).status_code == status
    assert [http.get("/episodes", headers={"Host": host}).status_code for host in ("site.example", "[::1]:1")] == [
        403,
        200,
    ]


def test_a_body_that_stalls_is_given_up(served, endless, monkeypatch):
    http = served(endless)
    episode = start(http)
    with monkeypatch.context() as patched, connect(http.base_url.port) as link:
        patched.setattr("geoscaffold.serving.access.BODY_SECONDS", 0.05)
        link.sendall(f"{head(episode, 9)}half".encode())
        assert link.makefile().read().startswith("HTTP/1.1 408")
    assert post(http, episode, 0, encoded(FRAMES[0])).is_success


def test_a_port_in_use_is_named(served, endless, cli):
    port = served(endless).base_url.port
    with pytest.raises(InputError, match=f"port {port}"):
        cli("serve", endless, "--port", port)
