"""Episodes that fall quiet: they keep no one out, and go on if their robot does."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from building import INSTRUCTION, random_walk
from robots import FRAMES, agree, encoded, go2, post, start


def listed(http):
    return [f"/episodes/{episode['id']}" for episode in http.get("/episodes").json()]


def test_abandoned_episodes_keep_no_robot_out_and_a_paused_one_goes_on(served, endless, alone, clock):
    http = served(endless)
    paused = start(http)
    steps = [post(http, paused, step, encoded(FRAMES[step])).json() for step in range(7)]
    for count in (7, 8, 8):
        for _ in range(count):
            assert post(http, start(http), 0, encoded(FRAMES[0])).is_success
        assert http.post("/episodes", json={"instruction": "go"}).status_code == 429
        clock.now += 6
    assert post(http, paused, 6, encoded(FRAMES[6])).json()["probabilities"] == steps[-1]["probabilities"]
    steps += [post(http, paused, step, encoded(FRAMES[step])).json() for step in range(7, len(FRAMES))]
    agree(steps, alone(endless, FRAMES))


@pytest.mark.parametrize("name", ["endless", "striding"])
def test_more_robots_than_places_each_walk_as_if_alone(served, alone, clock, request, name):
    export, draw = request.getfixturevalue(name), random.Random(0)
    http, walks = served(export, "--max-episodes", 2), {}
    for seed in range(3):
        instruction = INSTRUCTION + " Go on." * seed
        walks[start(http, instruction=instruction)] = instruction, random_walk(40, seed)[0], []
        clock.now += 6

    def step(episode):
        _, frames, steps = walks[episode]
        steps.append(post(http, episode, len(steps), encoded(frames[len(steps)])).json())

    with ThreadPoolExecutor(3) as pool:
        for _ in range(30):
            list(pool.map(step, draw.sample(list(walks), draw.randint(1, 3))))
    for instruction, frames, steps in walks.values():
        agree(steps, alone(export, frames[: len(steps)], instruction))


def test_what_waits_without_a_place_is_bounded(served, endless, clock, monkeypatch):
    http, started = served(endless, "--max-episodes", 1), []
    monkeypatch.setattr("geoscaffold.serving.episodes.LEAST_BYTES", FRAMES[0].nbytes // 2, raising=False)
    monkeypatch.setattr("geoscaffold.serving.episodes.ASIDE_BYTES", 2 * FRAMES[0].nbytes, raising=False)
    for frames, kept in (1, 1), (1, 2), (1, 3), (0, 3), (0, 3), (0, 4), (0, 4), (0, 5), (0, 5):
        clock.now += 6
        started.insert(0, start(http))
        assert all(post(http, started[0], step, encoded(FRAMES[step])).is_success for step in range(frames))
        assert listed(http) == started[:kept]


def test_episodes_are_listed_and_ended(served, endless, clock):
    http = served(endless, "--instruction", "go")
    start(http, id="chosen-by-the-robot")
    clock.now += 40
    go2(http, FRAMES[0], reset=True)
    both = {"client": "127.0.0.1", "stopped": False}
    assert http.get("/episodes").json() == [
        {"id": "streamvln@127.0.0.1", "instruction": "go", "steps": 1, "idle_seconds": 0, **both},
        {"id": "chosen-by-the-robot", "instruction": INSTRUCTION, "steps": 0, "idle_seconds": 40, **both},
    ]
    assert [http.delete(episode).status_code for episode in listed(http)] == [204, 204]
    assert listed(http) == []
    assert go2(http, FRAMES[0], reset=False)[0].status_code == 409
