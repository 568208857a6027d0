"""The expert, which follows the route that the instruction describes. That is not always the shortest one."""

import math

from geoscaffold.data.episodes import Episode, Point
from geoscaffold.rig import Action
from geoscaffold.simulators.base import EpisodeError, Observation, Simulator

WAYPOINT_RADIUS, GOAL_RADIUS = 0.5, 0.25  # metres, as in StreamVLN's expert data
PASSING_RADIUS = 1.8  # its radius in DAgger


class RouteExpert:
    """Heads for each point of `reference_path` in turn. Ask it once per step, whoever chooses the action.

    Set `lenient` once the walk is no longer its own: it then does not go back for a waypoint that the agent has passed
    at a short distance.
    """

    def __init__(self, episode: Episode) -> None:
        if episode.goal is None:
            raise EpisodeError("the episode has no goal for the expert to go to")
        self.waypoints = list(episode.reference_path[1:])
        if self.waypoints and math.dist(self.waypoints[-1], episode.goal) < WAYPOINT_RADIUS:
            self.waypoints.pop()
        self.waypoints.append(episode.goal)
        self.reached = 0
        self.lenient = False

    def action(self, simulator: Simulator, observation: Observation) -> Action:
        while self.reached < len(self.waypoints) - 1:
            if not (self.lenient and self._passed(simulator, observation.position)):
                action = simulator.expert(self.waypoints[self.reached], WAYPOINT_RADIUS)
                if action != Action.STOP:
                    return action
            self.reached += 1
        return simulator.expert(self.waypoints[-1], GOAL_RADIUS)

    def _passed(self, simulator: Simulator, position: Point) -> bool:
        waypoint, following = self.waypoints[self.reached : self.reached + 2]
        return (
            math.dist(position, waypoint) < PASSING_RADIUS
            and math.dist(position, following) < math.dist(waypoint, following)
            and simulator.distance(position, following) < simulator.distance(waypoint, following)
        )
