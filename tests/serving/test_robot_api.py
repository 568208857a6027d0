"""Our API and StreamVLN's, over real sockets on loopback."""

import asyncio
import gc
import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from io import BytesIO

import numpy as np
import pytest
import schemathesis
import torch
from building import INSTRUCTION, random_walk
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image
from starlette.datastructures import Headers

from geoscaffold import recording
from geoscaffold.client import Client
from geoscaffold.data.sources import open_trajectories
from geoscaffold.errors import InputError
from geoscaffold.navigator import Navigator
from geoscaffold.rig import RIGS
from geoscaffold.serving.access import Access
from geoscaffold.serving.limits import MAX_BODY_BYTES, Refusal, Upload

FRAMES = random_walk(12)[0]


def encoded(image, format="PNG", **options):
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(file := BytesIO(), format, **options)
    return file.getvalue()


def decoded(data):
    return asyncio.run(Upload(data).decode(RIGS["small"]))


def start(http, **body):
    reply = http.post("/episodes", json={"instruction": INSTRUCTION, **body})
    assert reply.status_code == 201
    return f"/episodes/{reply.json()['id']}"


def post(http, episode, step, data):
    return http.post(f"{episode}/frames", params={"step": step}, content=data)


def go2(http, rgb, reset):
    """The Go2 client's request, and the RGB frame that it carries."""
    jpeg = encoded(np.ascontiguousarray(rgb[..., ::-1]), "JPEG")
    files = {"image": ("rgb_image", jpeg, "image/jpg")}
    reply = http.post("/eval_vln", files=files, data={"json": json.dumps({"reset": reset})})
    return reply, np.array(Image.open(BytesIO(jpeg)))[..., ::-1].copy()


def agree(steps, decisions):
    assert [step["action"] for step in steps] == [decision.action for decision in decisions]
    found, expected = [step["probabilities"] for step in steps], [decision.probabilities for decision in decisions]
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_eight_clients_are_batched_and_each_walks_as_if_alone(served, endless, alone):
    http, together = served(endless), threading.Barrier(8)
    walks = [(random_walk(10 + seed, seed)[0], INSTRUCTION + " Go on." * seed) for seed in range(8)]

    def walk(frames, instruction):
        with Client(http.url, timeout=60) as client:
            client.reset(instruction)
            together.wait()
            return [client.act(frame, lossless=True)._asdict() for frame in frames]

    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(walk, *zip(*walks, strict=True)))
    for steps, (frames, instruction) in zip(results, walks, strict=True):
        agree(steps, alone(endless, frames, instruction))
    assert {step["action"] for steps in results for step in steps} == {1, 2, 3}
    health = http.get("/health").json()
    assert health["episodes"] == 0
    assert health["batches"] < health["frames"] == sum(len(frames) for frames, _ in walks)


def test_repeats_and_bad_requests_leave_the_episode_as_it_was(served, endless, alone):
    http = served(endless)
    episode = start(http, id="chosen-by-the-robot")
    assert start(http, id="chosen-by-the-robot") == episode
    good = encoded(FRAMES[0], "JPEG")
    bad = [
        (b"", 422, "not a readable image"),
        (good[: len(good) // 2], 422, "truncated"),
        (encoded(FRAMES[0], "GIF"), 415, "GIF"),
        (encoded(np.zeros((48, 64), np.uint16)), 422, "depth map"),
        (encoded(Image.new("1", (5000, 4000))), 413, "5000x4000"),
        (bytes(MAX_BODY_BYTES + 1), 413, "16 MiB"),
        (iter([bytes(2**20)] * 17), 413, "16 MiB"),
    ]
    steps = []
    for step, (frame, (data, status, cause)) in enumerate(zip(FRAMES, bad, strict=False)):
        refused = post(http, episode, step, data)
        assert (refused.status_code, list(refused.json())) == (status, ["detail"])
        assert cause in refused.json()["detail"]
        assert post(http, episode, step + 1, encoded(frame)).status_code == 409
        with ThreadPoolExecutor(2) as pool:  # a retry that overtakes the first reply
            first, again = pool.map(post, [http] * 2, [episode] * 2, [step] * 2, [encoded(frame)] * 2)
        assert first.json()["probabilities"] == again.json()["probabilities"]
        assert "another frame" in post(http, episode, step, good).json()["detail"]
        steps.append(again.json())
    agree(steps, alone(endless, FRAMES[: len(bad)]))
    assert http.post("/episodes", json={"instruction": "go", "id": "chosen-by-the-robot"}).status_code == 409
    for body, cause in [
        ('{"instruction": " "}', "empty"),
        (json.dumps({"instruction": "a" * 8001}), "8000"),
        (json.dumps({"instruction": "ఎడమ" * 600}), "tokens"),
        ('{"instruction": "go", "hfov": NaN}', "hfov"),
        ('{"instruction": "\\ud800", "\\ud800": 1}', "body"),
        ("[" * 100_000, "body"),
    ]:
        refused = http.post("/episodes", content=body, headers={"Content-Type": "application/json"})
        assert refused.is_client_error
        assert cause in refused.json()["detail"]
    assert [http.delete(episode).status_code for _ in range(2)] == [204, 404]


def test_other_cameras(served, endless, alone):
    http, frame = served(endless, "--hfov", 79, "--max-episodes", 7), FRAMES[0]
    exif = Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    double = 2 * np.degrees(np.arctan(2 * np.tan(np.radians(79 / 2))))
    smooth = np.array(Image.fromarray(frame[:3, :4]).resize((64, 48), Image.Resampling.BILINEAR))
    for data, expected, options in [
        (encoded(np.dstack([frame, np.full((48, 64), 255, np.uint8)])), frame, {}),
        (encoded(frame[..., 0]), frame[..., [0, 0, 0]], {}),
        (encoded(np.rot90(frame), exif=exif), frame, {}),
        (encoded(np.pad(frame, [(30, 30), (0, 0), (0, 0)])), frame, {}),
        (encoded(np.pad(frame, [(24, 24), (32, 32), (0, 0)])), frame, {"hfov": double}),
    ]:
        agree([post(http, start(http, **options), 0, data).json()], alone(endless, [expected]))
    large = decoded(encoded(smooth.repeat(20, 0).repeat(20, 1), "JPEG"))
    assert np.abs(large - smooth.astype(int)).mean() < 2


@given(st.sampled_from(["JPEG", "PNG", "WEBP", "BMP"]), st.dictionaries(st.integers(0, 150), st.integers(0, 255)))
@pytest.mark.filterwarnings("ignore")
def test_a_damaged_frame_is_refused_or_whole(format, damage):
    exif = Image.Exif()
    exif[0x0112] = 6
    data = bytearray(encoded(FRAMES[0], format, exif=exif))
    for place, value in damage.items():
        data[place] = value
    try:
        rgb = decoded(bytes(data))
    except InputError as error:
        assert "The frame" in str(error)
    else:
        assert rgb.shape == (48, 64, 3)


def test_episodes_are_limited_and_expire(served, endless, monkeypatch):
    http = served(endless, "--max-episodes", 2, "--idle-seconds", 100)
    now = time.monotonic()
    old, busy = start(http), start(http)
    assert http.post("/episodes", json={"instruction": "go"}).status_code == 429
    for step, later in enumerate([80, 160]):
        monkeypatch.setattr("geoscaffold.serving.episodes.time", type("T", (), {"monotonic": lambda t=later: now + t}))
        assert post(http, busy, step, encoded(FRAMES[0])).is_success
    assert "expired" in post(http, old, 0, encoded(FRAMES[0])).json()["detail"]
    start(http)


def test_an_endless_episode_holds_no_more_tensors(served, endless):
    def held():
        gc.collect()
        return sum(value.nbytes for value in gc.get_objects() if type(value) is torch.Tensor)

    with Client(served(endless).url, timeout=60) as client:
        client.reset(INSTRUCTION)
        sizes = []
        for count in (16, 48):  # the history buffer is full at both times
            for _ in range(count):
                client.act(FRAMES[0])
            sizes.append(held())
    assert sizes[1] <= sizes[0]


def test_a_failure_of_the_policy_ends_the_episode_without_an_action(served, endless, monkeypatch):
    http = served(endless)
    episode = start(http)
    with monkeypatch.context() as patched:
        patched.setattr(Navigator, "decide", lambda *_: 1 / 0)
        failed = post(http, episode, 0, encoded(FRAMES[0]))
    assert (failed.status_code, list(failed.json())) == (500, ["detail"])
    assert post(http, episode, 0, encoded(FRAMES[0])).status_code == 404
    assert post(http, start(http), 0, encoded(FRAMES[0])).is_success


def test_the_go2_wire_format_gives_the_actions_of_navigate(served, stopping, cli, capsys, tmp_path):
    http = served(stopping, "--instruction", INSTRUCTION, "--record", tmp_path / "record")
    assert go2(http, FRAMES[0], reset=False)[0].status_code == 409
    replies = []
    for step, frame in enumerate(FRAMES):
        reply, carried = go2(http, frame, reset=step == 0)
        Image.fromarray(carried).save(tmp_path / f"{step}.png")
        replies.append(reply.json())
        for flags, image in [('{"reset": "no"}', encoded(frame)), ('{"reset": true}', b"no image")]:
            assert http.post("/eval_vln", files={"image": image}, data={"json": flags}).status_code == 422
    capsys.readouterr()
    cli("navigate", stopping, tmp_path, "--instruction", INSTRUCTION, "--json")
    result = json.loads(capsys.readouterr().out)
    stop = result["actions"].index(0)
    assert stop > 0
    assert any(result["actions"][stop:])
    assert replies == [{"action": [action]} for action in result["actions"][:stop] + [0] * (len(FRAMES) - stop)]
    first = json.loads((tmp_path / "record/episodes/000001/steps/000000.json").read_text())
    assert first["probabilities"] == pytest.approx(result["probabilities"][0], abs=1e-5)  # the colours were swapped
    assert go2(http, FRAMES[0], reset=True)[0].json() == replies[0]


def test_one_go2_request_is_one_turn(served, striding, alone):
    http = served(striding)
    assert "--instruction" in go2(http, FRAMES[0], reset=True)[0].json()["detail"]
    assert http.put("/eval_vln/instruction", json={"instruction": INSTRUCTION}).is_success
    replies, carried = zip(*(go2(http, frame, reset=step == 0) for step, frame in enumerate(FRAMES[:5])), strict=True)
    expected = [decision.action for decision in alone(striding, np.repeat(carried, 4, axis=0))]
    assert [reply.json()["action"] for reply in replies] == np.reshape(expected, (5, 4)).tolist()


def test_recordings_are_replayed_and_trained_on(running, stopping, cli, fit_arguments, capsys, tmp_path):
    record, walked = tmp_path / "my walks", []
    for count in (len(FRAMES), 1):  # a second server adds to the folder
        with running(stopping, "--record", record) as http, Client(http.url, timeout=60) as client:
            client.reset(INSTRUCTION)
            walked.append([client.act(frame, lossless=True) for frame in FRAMES[:count]])
    actions = [step.action for step in walked[0]]
    steps = actions.index(0) + 1
    assert not any(actions[steps:])
    for name, expected in [("000001", walked[0][:steps]), ("000002", walked[1])]:
        capsys.readouterr()
        cli("navigate", stopping, record / "episodes" / name, "--json")
        replayed = json.loads(capsys.readouterr().out)
        assert replayed["actions"] == replayed["recorded"] == [step.action for step in expected]
        np.testing.assert_allclose(replayed["probabilities"], [step.probabilities for step in expected], atol=1e-5)

    source = open_trajectories(record)
    assert len(source) == 1  # the unfinished one has no STOP to learn from
    assert (source[0].instructions, source[0].labels.tolist()) == ((INSTRUCTION,), actions[:steps])
    assert np.array_equal(source.rgb(0, range(steps)), FRAMES[:steps])
    cli(*fit_arguments(tmp_path / "run", "--data.sources", f"[{record}]", "--trainer.max_steps", 1, stage="baseline"))
    assert json.loads((tmp_path / "run/export/geoscaffold.json").read_text())["training"]["data"][0]["steps"] == steps
    with pytest.raises(InputError, match="another rig"), recording.recording(record, RIGS["paper"], "other"):
        pass


def test_training_takes_the_rig_from_the_recording(tmp_path):
    rig = replace(RIGS["small"], hfov=90, turn_angle=30)
    with recording.recording(tmp_path, rig, "export") as recorder:
        recorder.begin("go").add(FRAMES[0], 0, (1, 0, 0, 0))
    assert open_trajectories(tmp_path).rig == rig


def test_a_full_disk_stops_the_recording_and_not_the_robot(served, endless, alone, tmp_path, monkeypatch, caplog):
    def full(*_, **__):
        raise OSError(28, "No space left on device")

    http = served(endless, "--record", tmp_path)
    episode = start(http)
    steps = [post(http, episode, 0, encoded(FRAMES[0])).json()]
    monkeypatch.setattr(recording, "write_json", full)
    steps += [post(http, episode, step, encoded(FRAMES[step])).json() for step in (1, 2)]
    agree(steps, alone(endless, FRAMES[:3]))
    assert "No space left" in caplog.text
    assert recording.read_recorded(tmp_path / "episodes/000001").actions == [steps[0]["action"]]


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


def test_a_body_that_stalls_is_given_up(served, endless, monkeypatch):
    http = served(endless)
    episode = start(http)
    with monkeypatch.context() as patched, socket.create_connection(("127.0.0.1", http.base_url.port), 60) as link:
        patched.setattr("geoscaffold.serving.access.BODY_SECONDS", 0.05)
        link.sendall(f"POST {episode}/frames?step=0 HTTP/1.1\r\nHost: robot\r\nContent-Length: 9\r\n\r\nhalf".encode())
        assert link.makefile().read().startswith("HTTP/1.1 408")
    assert post(http, episode, 0, encoded(FRAMES[0])).is_success


def test_a_port_in_use_is_named(served, endless, cli):
    port = served(endless).base_url.port
    with pytest.raises(InputError, match=f"port {port}"):
        cli("serve", endless, "--port", port)


def test_requests_drawn_from_the_openapi_document_cause_no_server_error(served, endless):
    http = served(endless, "--instruction", "go", "--max-episodes", 32)
    schema, episode = schemathesis.openapi.from_dict(http.get("/openapi.json").json()), start(http)
    operations = [result.ok() for result in schema.get_all_operations()]
    assert len(operations) == 9
    for operation in operations:

        @given(st.one_of([operation.as_strategy(generation_mode=mode) for mode in schemathesis.GenerationMode]))
        @settings(max_examples=8, suppress_health_check=list(HealthCheck))
        def check(case):
            if case.path.endswith("frames"):
                case.path_parameters["id"] = episode.rpartition("/")[2]
            assert case.call(base_url=http.url).status_code < 500

        if operation.path not in ("/health", "/model"):  # they take no input
            check()
