"""The agent's actions, body and camera, in Habitat's conventions.

The world is right-handed with +Y up, in metres. At yaw `a` the agent faces `(-sin a, 0, -cos a)`, and turning left
increases `a`. Depth is measured along the optical axis.
"""

import math
from dataclasses import asdict, dataclass, fields, replace
from enum import IntEnum
from typing import Any

from geoscaffold.errors import InputError, choose

MAX_PIXELS = 64_000_000  # of any frame
ANGLES = "hfov", "turn_angle"
# What a typed value must lie within. Beyond these it is in centimetres or radians.
PLAUSIBLE = {
    "hfov": (5, 180, "degrees"),
    "turn_angle": (1, 180, "degrees"),
    "camera_height": (0.01, 8, "metres"),
    "agent_height": (0.01, 8, "metres"),
    "agent_radius": (0.001, 3, "metres"),
    "forward_step": (0.001, 3, "metres"),
}


class Action(IntEnum):
    STOP = 0
    FORWARD = 1
    LEFT = 2
    RIGHT = 3


@dataclass(frozen=True)
class Rig:
    """What a policy assumes of the robot. It travels from the trajectories to the export."""

    width: int = 640
    height: int = 480
    hfov: float = 79
    camera_height: float = 1.25
    forward_step: float = 0.25
    turn_angle: float = 15
    agent_radius: float = 0.1
    agent_height: float = 1.5
    sliding: bool = True

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if name != "sliding" and not 0 < value < math.inf:
                raise InputError(f"The rig's {name} must be positive and finite, not {value}.")
        if self.width * self.height > MAX_PIXELS:
            raise InputError(f"The rig's {self.width}x{self.height} is over the limit of {MAX_PIXELS:,} pixels.")
        if self.hfov >= 180:
            raise InputError(f"The rig's hfov must be under 180 degrees, not {self.hfov}.")
        for name in ANGLES:  # so that 90 and 90.0 are stored, hashed and printed alike
            if (angle := getattr(self, name)) == int(angle):
                object.__setattr__(self, name, int(angle))

    @property
    def focal(self) -> float:
        """Focal length in pixels."""
        return self.width / 2 / math.tan(math.radians(self.hfov) / 2)

    def differences(self, other: "Rig") -> list[str]:
        theirs = asdict(other)
        return [
            f"{name} {value} against {theirs[name]}" for name, value in asdict(self).items() if value != theirs[name]
        ]


RIGS = {
    "paper": Rig(),
    "r2r": Rig(width=224, height=224, hfov=90),
    "rxr": Rig(camera_height=0.88, agent_height=0.88, agent_radius=0.18, turn_angle=30, sliding=False),
    "small": Rig(width=64, height=48),
}


def named_rig(text: str) -> Rig:
    """A preset with optional changes: `paper`, or `paper,width=320,height=240`."""
    name, *changes = (part.strip() for part in text.split(","))
    rig = choose("rig", name, RIGS)
    for change in changes:
        field, _, value = (part.strip() for part in change.partition("="))
        kind: Any = choose("rig setting", field, {setting.name: setting.type for setting in fields(Rig)})
        try:
            parsed = {"true": True, "false": False}[value.lower()] if kind is bool else kind(value)
        except (KeyError, ValueError):
            raise InputError(f"The rig's {field} takes a value of type {kind.__name__}, not {value!r}.") from None
        rig = replace(rig, **{field: parsed})
    for field, (low, high, unit) in PLAUSIBLE.items():
        if not low <= (found := getattr(rig, field)) <= high:
            raise InputError(f"The rig's {field} is in {unit}, from {low} to {high}, so it cannot be {found:g}.")
    return rig
