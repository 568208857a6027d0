"""The one loop behind collection, DAgger, validation, evaluation and replay.

A navigator, if there is one, proposes actions for a batch of walks. Each walk's pilot then has the last word. To replay
stored actions, with the labels of the expert and what was seen before each action (see `pilots.py`):

    pilots = lambda episode: Labelled(episode, Replay(actions[episode.id]))
    for walk in rollout(episodes, [simulator], pilots, record=lambda walk: walk.observation):
        walk.error, walk.records, walk.labels
"""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from geoscaffold.data.episodes import Episode, Point
from geoscaffold.errors import InputError
from geoscaffold.rig import Action
from geoscaffold.scans import NOTHING, Sensors
from geoscaffold.simulators.base import EpisodeError, Observation, Simulator, SimulatorCrash

if TYPE_CHECKING:
    from geoscaffold.navigator import Navigator

E = TypeVar("E", bound=Episode)

MAX_STEPS = 500
ATTEMPTS = 3  # of an episode whose simulator crashes

# Chooses the next action of one walk. None ends the walk without a STOP.
Pilot = Callable[["Walk"], Action | None]


@dataclass(eq=False)
class Walk:
    """One attempt at an episode. The states begin with the start, so there is one more of them than of actions."""

    episode: Episode
    simulator: Simulator  # stays in this walk's scene until the next walk is asked for
    stream: int
    attempt: int = 1
    positions: list[Point] = field(default_factory=list)
    yaws: list[float] = field(default_factory=list)
    distances: list[float] = field(default_factory=list)  # to the goal
    collisions: list[bool] = field(default_factory=list)
    actions: list[Action] = field(default_factory=list)
    labels: list[Action] = field(default_factory=list)  # the expert's actions, from pilots that ask it
    records: list[Any] = field(default_factory=list)  # what `record` returned before each action
    decision: Any = None  # the navigator's latest
    error: str | None = None
    crashed: bool = False  # the error is the simulator's, not the episode's
    finished: bool = False
    observation: Observation = field(init=False, repr=False)  # the latest
    pilot: Pilot = field(init=False, repr=False)

    @property
    def stopped(self) -> bool:
        return self.actions[-1:] == [Action.STOP]

    def see(self, observation: Observation) -> None:
        self.observation = observation
        self.positions.append(observation.position)
        self.yaws.append(observation.yaw)
        self.distances.append(observation.distance)

    def fail(self, error: Exception) -> None:
        self.error, self.crashed, self.finished = str(error), isinstance(error, SimulatorCrash), True


def obey(episode: Episode) -> Pilot:
    """The pilot that does what the navigator proposes."""
    return lambda walk: walk.decision.action


def camera(walk: Walk) -> np.ndarray:
    return walk.observation.rgb


def by_scene(episodes: Iterable[E]) -> list[E]:
    """The order that loads each scene once."""
    return sorted(episodes, key=lambda episode: episode.scene)


def rollout(
    episodes: Iterable[Episode],
    simulators: Sequence[Simulator],
    pilots: Callable[[Episode], Pilot] = obey,
    navigator: "Navigator | None" = None,
    max_steps: int = MAX_STEPS,
    record: Callable[[Walk], Any] | None = None,
    view: Callable[[Walk], np.ndarray] = camera,
) -> Iterator[Walk]:
    """Walk every episode, one per simulator at a time, and yield each walk once as it ends, failed ones included.

    Episodes start in the order given; see `by_scene`. Simulator `i` feeds the navigator's stream `i` with the frames
    that `view` gives. Concurrent simulators each keep to a scene. They run in threads, with their pilots and `record`,
    and half of them step while the navigator decides for the other half.
    """
    threaded = len(simulators) > 1 and simulators[0].concurrent
    waiting = _Waiting(episodes, own_scenes=threaded)
    batch_size = 1 if navigator is None else (len(simulators) + 1) // 2 if threaded else len(simulators)
    ready: SimpleQueue[Walk | Future[Walk]] = SimpleQueue()

    def advance(walk: Walk) -> Walk:
        try:
            if not walk.positions:
                walk.see(walk.simulator.reset(walk.episode))
                walk.pilot = pilots(walk.episode)
            elif (action := walk.pilot(walk)) is None:
                walk.finished = True
            else:
                if record:
                    walk.records.append(record(walk))
                moves = action != Action.STOP
                walk.see(walk.simulator.step(action) if moves else walk.observation)
                walk.actions.append(action)
                walk.collisions.append(moves and walk.observation.collided)
                walk.finished = not moves or len(walk.actions) >= max_steps
        except EpisodeError as error:
            walk.fail(error)
        return walk

    def submit(walk: Walk) -> None:
        if walk.finished:
            ready.put(walk)
        elif threaded:
            threads.submit(advance, walk).add_done_callback(ready.put)
        else:
            ready.put(advance(walk))

    def refill(stream: int) -> bool:
        episode = waiting.take(stream)
        if episode is not None:
            submit(Walk(episode, simulators[stream], stream))
        return episode is not None

    with ThreadPoolExecutor(max(1, len(simulators))) as threads:
        running = sum(refill(stream) for stream in range(len(simulators)))
        while running:
            batch: list[Walk] = []
            while len(batch) < min(batch_size, running):
                item = ready.get()
                walk = item if isinstance(item, Walk) else item.result()
                if not walk.finished:
                    batch.append(walk)
                elif walk.crashed and walk.attempt < ATTEMPTS:
                    submit(Walk(walk.episode, walk.simulator, walk.stream, walk.attempt + 1))
                else:
                    yield walk
                    running -= not refill(walk.stream)
            if navigator is not None:
                _consult(navigator, batch, view)
            for walk in batch:
                submit(walk)


class _Waiting:
    """The episodes not yet started. `own_scenes` is for simulators that each load a scene for themselves."""

    def __init__(self, episodes: Iterable[Episode], own_scenes: bool) -> None:
        self.queues: dict[str, deque[Episode]] = defaultdict(deque)
        self.places: dict[int, str] = {}  # the queue that each stream last took from
        for episode in episodes:
            self.queues[episode.scene if own_scenes else ""].append(episode)

    def take(self, stream: int) -> Episode | None:
        if not self.queues:
            return None
        if self.places.get(stream) not in self.queues:
            takers = Counter(self.places.values())
            self.places[stream] = max(self.queues, key=lambda name: len(self.queues[name]) / (1 + takers[name]))
        queue = self.queues[self.places[stream]]
        if len(queue) == 1:
            del self.queues[self.places[stream]]
        return queue.popleft()


def _sensors(seen: Observation) -> Sensors:
    return Sensors(seen.targets.get("depth", NOTHING.depth), (*seen.position, seen.yaw))


def _consult(navigator: "Navigator", walks: Sequence[Walk], view: Callable[[Walk], np.ndarray]) -> None:
    for walk in walks:
        if not walk.actions:
            try:
                navigator.reset(walk.episode.instruction, walk.stream)
            except InputError as error:  # one refused instruction must not end the run
                walk.fail(error)
        elif walk.actions[-1] != walk.decision.action:
            navigator.override(walk.actions[-1], walk.stream)
    if asking := [walk for walk in walks if not walk.finished]:
        sensors = {walk.stream: _sensors(walk.observation) for walk in asking if navigator.senses}
        decisions = navigator.decide({walk.stream: view(walk) for walk in asking}, sensors)
        for walk in asking:
            walk.decision = decisions[walk.stream]
