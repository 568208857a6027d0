from io import BytesIO

import numpy as np
import pytest
from PIL import Image

from geoscaffold.data.episodes import read_episodes
from geoscaffold.evaluation.showcase import EPISODES
from geoscaffold.rig import RIGS
from geoscaffold.simulators.embedded import EmbeddedSimulator

MARKUP = "</blockquote><script>document.title='changed'</script><img src=x> {{ 7 * 7 }} ' \" बाएँ मुड़ें"


@pytest.fixture
def visit(browser):
    """Open a report, and check afterwards that it raised no error and asked for no other file."""
    page, faults = browser.new_page(), []
    page.on("pageerror", faults.append)
    page.on("console", faults.append)
    page.on("request", lambda request: request.url.endswith("report.html") or faults.append(request.url))

    def go(result):
        page.goto((result.folder / "report.html").as_uri())
        return page

    yield go
    page.close()
    assert not faults


def test_scores_controls_geometry_and_text_as_text(evaluate, scripted, edited, visit):
    def mark(records):
        records[0]["instruction"]["instruction_text"] = records[0]["episode_id"] = MARKUP

    result = evaluate(scripted.checkpoint, "--report", "--controls", "--max-steps", 15, episodes=edited(mark))
    page = visit(result)
    titles = page.locator("#scores tr:has(td) th").all_inner_texts()
    assert titles == ["last.ckpt", "shuffled instructions", "blank frames", "random", "forward"]
    low, high = result.summary["intervals"]["ne"]
    assert page.locator("#scores td").nth(2).inner_text() == f"{result.summary['ne']:.2f}\n{low:.2f} to {high:.2f}"
    assert MARKUP in page.locator("blockquote").all_inner_texts()
    assert (page.title(), page.locator("script").count()) == ("last.ckpt: evaluation", 1)
    assert page.locator("article").first.locator(".decoded img").count() == 3
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    page.set_viewport_size({"width": 380, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 380


def test_playback_shows_what_the_agent_saw_where_it_stood(evaluate, visit, unseen, world):
    result = evaluate("oracle", "--report", "--rig", "small", "--limit", 1)
    card = visit(result).locator("article")
    simulator = EmbeddedSimulator(world / "scenes", RIGS["small"])
    first = simulator.reset(read_episodes(unseen)[0])
    last = [simulator.step(action) for action in result.rows[0]["actions"]][-1]

    def error(observation):
        shown = Image.open(BytesIO(card.locator(".camera div").screenshot())).convert("RGB")
        return np.abs(np.asarray(shown.resize((64, 48), Image.Resampling.BOX), float) - observation.rgb).mean()

    assert error(first) < 5 < error(last)
    slider = card.locator("input")
    slider.fill(str(int(slider.get_attribute("max")) - 2))
    card.get_by_text("Play").click()
    card.get_by_text(": stop").wait_for()
    assert error(last) < 5 < error(first)
    marker = card.locator(".agent").evaluate("g => { const m = g.transform.baseVal[0].matrix; return [m.e, m.f] }")
    assert marker == pytest.approx(last.position[::2], abs=0.01)


def test_the_page_does_not_grow_with_the_episodes(evaluate, edited):
    def size(count):
        def multiply(records):
            records[:] = [{**records[0], "episode_id": number} for number in range(count)]

        flags = "--report", "--no-baselines", "--rig", "small", "--max-steps", 3
        result = evaluate("forward", *flags, episodes=edited(multiply), out=str(count))
        return (result.folder / "report.html").stat().st_size

    assert size(20 * EPISODES) < 1.02 * size(EPISODES)
