"""Episodes through our API, over real sockets on loopback."""

import gc
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import schemathesis
import torch
from building import INSTRUCTION, random_walk
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image
from robots import FRAMES, agree, encoded, post, start

from geoscaffold.client import Client
from geoscaffold.navigator import Navigator
from geoscaffold.serving.limits import MAX_BODY_BYTES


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
        (json.dumps({"instruction": "ఎడమ" * 1400}), "tokens"),
        ('{"instruction": "go", "hfov": NaN}', "hfov"),
        ('{"instruction": "\\ud800", "\\ud800": 1}', "body"),
        ("[" * 100_000, "body"),
    ]:
        refused = http.post("/episodes", content=body, headers={"Content-Type": "application/json"})
        assert refused.is_client_error
        assert cause in refused.json()["detail"]
    assert [http.delete(episode).status_code for _ in range(2)] == [204, 404]


def test_episodes_are_limited_and_expire(served, endless, clock):
    http = served(endless, "--max-episodes", 2, "--idle-seconds", 100)
    old, busy = start(http), start(http)
    assert http.post("/episodes", json={"instruction": "go"}).status_code == 429
    for step in range(2):
        clock.now += 80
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


def test_requests_drawn_from_the_openapi_document_cause_no_server_error(served, endless):
    http = served(endless, "--instruction", "go", "--max-episodes", 32)
    schema, episode = schemathesis.openapi.from_dict(http.get("/openapi.json").json()), start(http)
    operations = [result.ok() for result in schema.get_all_operations()]
    assert len(operations) == 10
    for operation in operations:

        @given(st.one_of([operation.as_strategy(generation_mode=mode) for mode in schemathesis.GenerationMode]))
        @settings(max_examples=8, suppress_health_check=list(HealthCheck))
        def check(case):
            if case.path.endswith("frames"):
                case.path_parameters["id"] = episode.rpartition("/")[2]
            assert case.call(base_url=http.url).status_code < 500

        if operation.label not in ("GET /health", "GET /model", "GET /episodes"):  # they take no input
            check()


@pytest.mark.parametrize(("options", "limit"), [((), 12_000), (("--max-prompt-tokens", 500), 500)])
def test_the_limit_on_tokens_is_that_of_training_unless_it_is_lowered(served, endless, options, limit):
    http = served(endless, *options)
    assert http.get("/model").json()["limits"]["prompt_tokens"] == limit
    for tokens, status in (limit - 200, 201), (limit - 3, 413), (limit + 3, 413):
        instruction = "ఎ" * (tokens // 3)  # the small tokenizer spells it in three bytes
        assert http.post("/episodes", json={"instruction": instruction}).status_code == status
