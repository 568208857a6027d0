"""Navigation episodes in the VLN-CE formats."""

from dataclasses import dataclass

Point = tuple[float, float, float]


@dataclass(frozen=True, slots=True)
class Episode:
    """One instruction and where it starts. Test splits have no `goal` and no `reference_path`."""

    id: str
    scene: str  # relative to the scenes folder
    instruction: str
    start: Point
    yaw: float  # radians
    goal: Point | None = None
    radius: float = 3.0  # of success
    reference_path: tuple[Point, ...] = ()
    language: str | None = None
    instruction_id: str | None = None
