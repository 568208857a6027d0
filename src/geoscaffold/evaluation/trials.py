"""What `evaluate` runs: the agent, the blind agents and the controls, each on every episode."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from statistics import fmean
from typing import Any, cast

import numpy as np

from geoscaffold.data.episodes import Episode, read_ground_truth
from geoscaffold.errors import InputError
from geoscaffold.evaluation.measures import measure_walk, path_length, require_own_truth
from geoscaffold.evaluation.pilots import Blind, Labelled, Replay, episode_random
from geoscaffold.evaluation.policies import NamedPolicy
from geoscaffold.evaluation.rollout import Pilot, Walk, obey, rollout
from geoscaffold.rig import Action, Rig
from geoscaffold.simulators.base import EpisodeError
from geoscaffold.simulators.options import SimulatorOptions
from geoscaffold.workers import Worker

AGENT = "agent"
BLIND = ("random", "forward")
SHUFFLED, BLANK = CONTROLS = ("shuffled", "blank")
GREY = 128  # not black, which some backbones take for padding
TYPICAL_ROUTE = 9.0  # metres: R2R's mean, for splits that hide their routes


@dataclass(frozen=True, slots=True)
class Trial(Episode):
    """An episode as one run sees it. All runs share one rollout, so that each scene is loaded once."""

    run: str = AGENT
    steering: str = "policy"  # or "oracle", "replay", or one of `BLIND`
    blank: bool = False
    actions: tuple[int, ...] = ()  # to replay
    reference: np.ndarray | None = None

    @classmethod
    def of(cls, episode: Episode, **changes: Any) -> "Trial":
        return cls(**{field.name: getattr(episode, field.name) for field in fields(episode)} | changes)


def trial_of(walk: Walk) -> Trial:
    return cast(Trial, walk.episode)


def view(walk: Walk) -> np.ndarray:
    return np.full_like(walk.observation.rgb, GREY) if trial_of(walk).blank else walk.observation.rgb


def sightless(rig: Rig) -> Rig:
    """The same body with a camera that costs nothing, for when no one looks."""
    return replace(rig, width=16, height=16)


def wrong_instructions(episodes: Sequence[Episode], pool: Sequence[Episode], seed: int) -> dict[str, str]:
    """For each episode, the instruction of another route in the same language. R2R words each route three times."""
    by_language = defaultdict(list)
    for episode in pool:
        by_language[episode.language].append(episode)
    wrong = {}
    for episode in episodes:
        others, random = by_language[episode.language], episode_random(episode, seed)
        first = random.randrange(len(others))
        for offset in range(len(others)):
            other = others[(first + offset) % len(others)]
            same_route = (other.scene, other.start, other.goal) == (episode.scene, episode.start, episode.goal)
            if not (same_route or other.fault) and other.instruction != episode.instruction:
                wrong[episode.id] = other.instruction
                break
        else:
            raise InputError(f"Instructions cannot be shuffled: episode {episode.id} has no other route to swap with.")
    return wrong


def recorded_actions(path: Path, episodes_path: Path, episodes: Sequence[Episode]) -> dict[str, tuple[int, ...]]:
    """The actions of a ground-truth file, without RxR's looking up and down, which does not move the agent."""
    truth = read_ground_truth(path)
    for episode in episodes:
        if episode.id not in truth or not truth[episode.id].actions:
            raise InputError(f"{path}: has no actions for episode {episode.id}.")
    require_own_truth(path, truth, episodes_path, episodes)
    return {episode.id: tuple(a for a in truth[episode.id].actions if a < len(Action)) for episode in episodes}


def typical_steps(pool: Sequence[Episode], rig: Rig) -> int:
    """The forward steps of the mean route: all that the blind agents know of the task."""
    lengths = [path_length(episode.reference_path) for episode in pool if len(episode.reference_path) > 1]
    return round((fmean(lengths) if lengths else TYPICAL_ROUTE) / rig.forward_step)


@dataclass(frozen=True)
class Runner:
    """All that a worker needs."""

    scenes: Path
    options: SimulatorOptions
    rig: Rig
    policy: NamedPolicy | None
    max_steps: int
    seed: int
    blind_steps: int

    def run(self, trials: Sequence[Trial], worker: Worker) -> Iterator[dict[str, Any]]:
        """One result per trial. Either the policy steers them all, or none."""
        navigator = self.policy.navigator(worker) if self.policy and trials[0].steering == "policy" else None
        count = min(navigator.streams, len(trials)) if navigator else 1
        rig, senses = (self.rig, navigator.senses) if navigator else (sightless(self.rig), False)
        with self.options.placed(worker).several(count, self.scenes, rig, senses) as simulators:
            for walk in rollout(trials, simulators, self._pilot, navigator, self.max_steps, view=view):
                yield _result(walk)

    def _pilot(self, episode: Episode) -> Pilot:
        trial = cast(Trial, episode)
        if trial.fault:  # for every agent, so that all are scored on the same episodes
            raise EpisodeError(trial.fault)
        if trial.steering in BLIND:
            random = episode_random(trial, self.seed) if trial.steering == "random" else None
            return Blind(self.blind_steps, self.max_steps, random)
        if trial.steering == "replay":
            return Replay(trial.actions)
        return Labelled(trial, training=False) if trial.steering == "oracle" else obey(trial)


def _result(walk: Walk) -> dict[str, Any]:
    trial = trial_of(walk)
    result = {
        "run": trial.run,
        **identify(trial),
        **measure_walk(walk, trial.reference),
        "steps": len(walk.actions),
        "collisions": int(sum(walk.collisions)),
        "stopped": walk.stopped,
        "error": walk.error,
    }
    if trial.run == AGENT:
        states = zip(walk.positions or [trial.start], walk.yaws or [trial.yaw], strict=True)
        result["actions"] = list(map(int, walk.actions))
        result["poses"] = [[*map(float, position), float(yaw)] for position, yaw in states]
    return result


def identify(episode: Episode) -> Mapping[str, Any]:
    return {"episode_id": episode.id, "scene": episode.scene, "language": episode.language}
