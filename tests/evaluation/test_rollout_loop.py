import threading
from dataclasses import replace

import numpy as np
import pytest

from geoscaffold.data.episodes import read_episodes
from geoscaffold.errors import InputError
from geoscaffold.evaluation.pilots import Labelled, Replay
from geoscaffold.evaluation.rollout import ATTEMPTS, rollout
from geoscaffold.evaluation.validation import closed_loop
from geoscaffold.rig import RIGS, Action
from geoscaffold.simulators.base import SimulatorCrash
from geoscaffold.simulators.embedded import EmbeddedSimulator


@pytest.fixture
def episodes(unseen):
    return read_episodes(unseen)


@pytest.fixture
def simulators(world):
    return lambda count, kind=EmbeddedSimulator: [kind(world / "scenes", RIGS["small"]) for _ in range(count)]


class Threaded(EmbeddedSimulator):
    concurrent = True
    lock = threading.Lock()  # the embedded simulator is not meant for threads

    def reset(self, episode):
        with self.lock:
            return super().reset(episode)

    def step(self, action):
        with self.lock:
            return super().step(action)


def test_walks_do_not_depend_on_batching_threads_or_order(episodes, simulators, scripted):
    def paths(order, count, kind):
        walks = list(rollout(order, simulators(count, kind), navigator=scripted.Navigator(count), max_steps=25))
        assert len(walks) == len(order)
        return {walk.episode.id: (walk.actions, walk.positions) for walk in walks}

    alone = paths(episodes, 1, EmbeddedSimulator)
    assert len({len(actions) for actions, _ in alone.values()}) > 2
    assert paths(episodes[::-1], 3, EmbeddedSimulator) == alone
    assert paths(episodes, 5, Threaded) == alone


def test_finished_slots_are_refilled_at_once(episodes, simulators, scripted):
    navigator = scripted.Navigator(3)
    list(rollout(episodes, simulators(3), navigator=navigator, max_steps=25))
    assert navigator.batches[0] == 3
    assert navigator.batches == sorted(navigator.batches, reverse=True)


def test_concurrent_simulators_keep_to_their_scenes(episodes, simulators):
    walks = list(rollout(episodes, simulators(2, Threaded), lambda episode: Replay([Action.STOP])))
    assert len(walks) == len(episodes)
    assert len({(walk.stream, walk.episode.scene) for walk in walks}) <= 3  # one may help the other to finish


def test_a_simulator_steps_while_the_navigator_decides(episodes, simulators, scripted):
    stepping, deciding = threading.Event(), threading.Event()

    class Slow(Threaded):
        def step(self, action):
            stepping.set()
            assert deciding.wait(20)
            return super().step(action)

    class Watching(scripted.Navigator):
        def decide(self, frames, sensors):
            if self.batches:
                assert stepping.wait(20)
                deciding.set()
            decisions = super().decide(frames, sensors)
            for decision in decisions.values():
                decision.action = Action.LEFT
            return decisions

    walks = list(rollout(episodes[:2], simulators(2, Slow), navigator=Watching(2), max_steps=2))
    assert [walk.actions for walk in walks] == [[Action.LEFT] * 2] * 2


def test_a_crash_is_retried_from_the_start_and_then_reported(episodes, simulators):
    crashes = {episodes[0].id: 1, episodes[1].id: 99}

    class Crashing(EmbeddedSimulator):
        def reset(self, episode):
            self.id, self.steps = episode.id, 0
            return super().reset(episode)

        def step(self, action):
            self.steps += 1
            if self.steps == 3 and crashes.get(self.id):
                crashes[self.id] -= 1
                raise SimulatorCrash("it died")
            return super().step(action)

    once, always, never = rollout(episodes[:3], simulators(1, Crashing), Labelled)
    (plain,) = rollout(episodes[:1], simulators(1), Labelled)
    assert (once.error, once.attempt, once.positions) == (None, 2, plain.positions)
    assert (always.error, always.attempt) == ("it died", ATTEMPTS)
    assert never.stopped


def test_replay_gives_the_frame_before_each_action_and_the_experts_label(episodes, simulators):
    (expert,) = rollout(episodes[:1], simulators(1), Labelled)
    actions = expert.actions[:5]
    (walk,) = rollout(
        episodes[:1], simulators(1), lambda episode: Labelled(episode, Replay(actions)), record=lambda w: w.observation
    )
    assert walk.labels == walk.actions == actions
    assert not walk.stopped
    (simulator,) = simulators(1)
    frames = [simulator.reset(episodes[0]).rgb, *(simulator.step(action).rgb for action in actions[:-1])]
    assert np.array_equal([seen.rgb for seen in walk.records], frames)


def test_validation_scores_as_evaluate_does_and_survives_a_refused_instruction(episodes, world, scripted, evaluate):
    class Picky(scripted.Navigator):
        def reset(self, instruction, stream=0):
            if instruction == "refused":
                raise InputError("too long")
            super().reset(instruction, stream)

    rows = evaluate(scripted.export, "--max-steps", 20, "--no-baselines").rows
    with pytest.warns(UserWarning, match="too long"):
        measures = closed_loop(
            Picky(3), [replace(episodes[0], instruction="refused"), *episodes[1:]], world / "scenes", max_steps=20
        )
    assert measures[0] == {"success": 0, "spl": 0, "os": 0}
    names = ("success", "spl", "ne", "os", "path_length")
    assert measures[1:] == [{name: row[name] for name in names} for row in rows[1:]]
