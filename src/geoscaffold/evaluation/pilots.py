"""Pilots that need no model: the expert, replay, and the blind agents that every score is shown beside."""

from collections.abc import Iterable
from random import Random

from geoscaffold.data.episodes import Episode, training_fault
from geoscaffold.evaluation.rollout import Pilot, Walk
from geoscaffold.rig import Action
from geoscaffold.simulators.base import EpisodeError
from geoscaffold.simulators.expert import RouteExpert


def episode_random(episode: Episode, seed: int) -> Random:
    """A generator of the episode's own, so that results do not depend on batching, sharding or order."""
    return Random(f"{seed} {episode.id}")


class Labelled:
    """Notes the expert's action in `walk.labels` at each step. The expert steers too, unless a `pilot` is given.

    Labels are for `training` unless that is false, so an episode whose instruction it could not take fails.
    """

    def __init__(self, episode: Episode, pilot: Pilot | None = None, training: bool = True) -> None:
        if training and (fault := training_fault(episode.instruction)):
            raise EpisodeError(fault)
        self.expert, self.pilot = RouteExpert(episode), pilot

    def __call__(self, walk: Walk) -> Action | None:
        label = self.expert.action(walk.simulator, walk.observation)
        walk.labels.append(label)
        action = self.pilot(walk) if self.pilot else label
        if action is None:
            walk.labels.pop()
        # Once the walk has left the expert's own, it may pass waypoints at a distance.
        self.expert.lenient |= action != label
        return action


class Replay:
    """Takes the given actions, and ends the walk when they run out."""

    def __init__(self, actions: Iterable[int]) -> None:
        self.actions = map(Action, actions)

    def __call__(self, walk: Walk) -> Action | None:
        return next(self.actions, None)


class Blind:
    """Takes `forward_steps` steps and stops, at the latest with its last allowed action.

    With `random` it turns on the way, to either side. Otherwise it walks straight on.
    """

    TURNING = 0.3  # the share of turns among the moves of VLN-CE's random agent

    def __init__(self, forward_steps: int, max_steps: int, random: Random | None = None) -> None:
        self.left, self.max_steps, self.random = forward_steps, max_steps, random

    def __call__(self, walk: Walk) -> Action:
        if not self.left or len(walk.actions) + 1 >= self.max_steps:
            return Action.STOP
        if self.random and self.random.random() < self.TURNING:
            return self.random.choice((Action.LEFT, Action.RIGHT))
        self.left -= 1
        return Action.FORWARD
