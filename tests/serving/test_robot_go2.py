"""StreamVLN's `/eval_vln`, as its Go2 client calls it."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from building import INSTRUCTION
from PIL import Image
from robots import FRAMES, encoded, go2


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


def test_resets_and_frames_that_overlap_take_effect_in_order(served, endless, alone, gate):
    http = served(endless, "--instruction", INSTRUCTION, "--max-episodes", 1)
    gate.close()
    with ThreadPoolExecutor(6) as pool:
        sent = []
        for frame, reset in zip(FRAMES, [True, True, False, True, True, False], strict=False):
            sent.append(pool.submit(go2, http, frame, reset))
            assert gate.reached.wait(60)
            time.sleep(0.1)  # for it to arrive
        gate.open()
    replies, carried = zip(*(request.result() for request in sent), strict=True)
    assert [reply.status_code for reply in replies] == [200] * 6
    walks = carried[:1], carried[1:3], carried[3:4], carried[4:]
    expected = [{"action": [decision.action]} for frames in walks for decision in alone(endless, frames)]
    assert [reply.json() for reply in replies] == expected
