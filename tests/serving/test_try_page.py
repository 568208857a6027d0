"""The server's page, in Chromium."""

import json

import numpy as np
import pytest
from building import INSTRUCTION
from PIL import Image

from geoscaffold.frames import write_video
from geoscaffold.rig import RIGS
from geoscaffold.simulators.houses.trial import TrialHouse

MARKUP = "</blockquote><script>document.title='changed'</script><img src=x> &amp; बाएँ मुड़ें"


@pytest.fixture
def page(browser):
    page, faults = browser.new_page(), []
    page.set_default_timeout(90_000)
    page.on("pageerror", faults.append)
    page.on("request", lambda request: request.url.startswith(("http://127.0.0.1", "blob:")) or faults.append(request))
    yield page
    page.close()
    assert not faults


def wait_for(page, status):
    page.locator("#status", has_text=status).wait_for()


def run_a_while(page):
    page.click("#start")
    page.locator("#actions li").nth(2).wait_for()
    page.click("#stop")
    wait_for(page, "Stopped by you")
    return page.locator("#actions li").all_inner_texts()


def test_the_agent_walks_a_house_and_markup_stays_text(page, served, endless, alone):
    http = served(endless)
    page.goto(http.url)
    wait_for(page, "Ready")
    house = TrialHouse(1, "short", RIGS["small"])
    assert page.input_value("#instruction") == house.route.episode.instruction
    page.fill("#instruction", MARKUP)
    names = run_a_while(page)
    actions = [["stop", "forward", "left", "right"].index(name) for name in names]
    frames = [house.after(actions[:step]).rgb for step in range(len(actions))]
    assert actions == [decision.action for decision in alone(endless, frames, MARKUP)]
    assert page.inner_text("#following") == MARKUP
    assert (page.title(), page.locator("#following *, img").count()) == ("geoscaffold", 0)
    assert http.get("/health").json()["episodes"] == 0


def test_a_video_and_a_webcam_behind_a_token(page, served, endless, tmp_path):
    with write_video(tmp_path / "walk.mp4", 160, 120, 2) as add:
        for level in (40, 120, 200):
            add(np.full((120, 160, 3), level, np.uint8))
    page.goto(served(endless, "--token", "secret", "--record", tmp_path / "record").url)
    wait_for(page, "token")
    page.select_option("#source", "video")
    page.fill("#token", "secret")
    page.fill("#instruction", INSTRUCTION)
    wait_for(page, "Ready")
    page.set_input_files("#file", tmp_path / "walk.mp4")
    page.click("#start")
    wait_for(page, "Ended after 3 frames")
    first = tmp_path / "record/episodes/000001"
    assert json.loads((first / "episode.json").read_text())["instruction"] == INSTRUCTION
    levels = [np.mean(Image.open(path)) for path in sorted(first.glob("rgb/*.png"))]
    assert levels == pytest.approx([40, 120, 200], abs=4)

    page.select_option("#source", "webcam")
    page.fill("#interval", "0.05")
    wait_for(page, "Ready")
    page.evaluate("document.getElementById('actions').replaceChildren()")
    assert len(run_a_while(page)) == len(list(tmp_path.glob("record/episodes/000002/rgb/*.png")))
