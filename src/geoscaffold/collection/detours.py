"""Pilots that leave the expert's route, so that the data shows the way back. They run inside `Labelled`."""

import math
from itertools import pairwise
from random import Random

from geoscaffold.data.episodes import Episode
from geoscaffold.evaluation.measures import path_length, without_repeats
from geoscaffold.evaluation.rollout import Walk
from geoscaffold.rig import Action, Rig
from geoscaffold.simulators.expert import RouteExpert

MOVES = (Action.FORWARD, Action.LEFT, Action.RIGHT)
# StreamVLN's values.
CHUNK = 4  # steps for which one draw decides who steers
MOST_DISAGREEMENTS = 12
MOST_PER_SEGMENT_STEP = 0.8


class Noise:
    """With probability `chance` at each step, starts repeating a wrong move for 1 to `longest` steps."""

    def __init__(self, random: Random, chance: float, longest: int) -> None:
        self.random, self.chance, self.longest = random, chance, longest
        self.planned: list[Action] = []

    def __call__(self, walk: Walk) -> Action:
        label = walk.labels[-1]
        if label == Action.STOP:
            return label
        if not self.planned and self.random.random() < self.chance:
            wrong = self.random.choice([move for move in MOVES if move != label])
            self.planned = [wrong] * self.random.randint(1, self.longest)
        return self.planned.pop() if self.planned else label


class Dagger:
    """The navigator steers, except for a share `beta` of the time and during rescues. Only the expert may stop.

    A rescue lasts until the next waypoint. It starts when the navigator would stop outside the success radius, or has
    disagreed with the expert more than `patience` times since the last one.
    """

    def __init__(self, random: Random, expert: RouteExpert, beta: float, patience: float) -> None:
        self.random, self.expert, self.beta, self.patience = random, expert, beta, patience
        self.disagreements = 0
        self.rescuing_to = -1  # the waypoint's index
        self.experts_turn = False

    def __call__(self, walk: Walk) -> Action:
        label, proposal = walk.labels[-1], walk.decision.action
        if len(walk.actions) % CHUNK == 0:
            self.experts_turn = self.random.random() < self.beta
        if self.experts_turn or self.expert.reached == self.rescuing_to or label in (Action.STOP, proposal):
            return label
        self.disagreements += 1
        gives_up = proposal == Action.STOP and walk.observation.distance >= walk.episode.radius
        if gives_up or self.disagreements > self.patience:
            self.rescuing_to, self.disagreements = self.expert.reached, 0
            return label
        return label if proposal == Action.STOP else proposal


def patience(episode: Episode, rig: Rig) -> float:
    """The disagreements allowed before a rescue, from the steps and turns that a mean segment of the route takes."""
    route = without_repeats(episode.reference_path)
    if len(route) < 2:
        return MOST_DISAGREEMENTS
    yaws = [episode.yaw, *(math.atan2(a[0] - b[0], a[2] - b[2]) for a, b in pairwise(route))]
    turning = sum(abs(math.remainder(after - before, math.tau)) for before, after in pairwise(yaws))
    steps = path_length(route) / rig.forward_step + math.degrees(turning) / rig.turn_angle
    return min(MOST_DISAGREEMENTS, MOST_PER_SEGMENT_STEP * max(1, steps / (len(route) - 1)))
