"""The flags shared by every command that simulates."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from cyclopts import Parameter

from geoscaffold.errors import InputError
from geoscaffold.rig import Rig
from geoscaffold.simulators.base import Simulator
from geoscaffold.workers import Worker


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class SimulatorOptions:
    """Which simulator to use, and how.

    Args:
        simulator: `embedded` needs only pip and handles one floor; `habitat` runs the real benchmarks.
        up: The vertical axis of the scene files, for the embedded simulator. Habitat assumes z.
        habitat_python: The interpreter that has Habitat, if not this one.
        habitat_gpu: The GPU that Habitat renders on; -1 for none. By default, workers spread over those present.
        habitat_timeout: Seconds after which a silent Habitat process is restarted.
    """

    simulator: Literal["embedded", "habitat"] = "embedded"
    up: Literal["z", "y"] = "z"
    habitat_python: Path | None = None
    habitat_gpu: int | None = None
    habitat_timeout: float | None = None

    def __post_init__(self) -> None:
        if self.simulator == "habitat" and self.up != "z":
            raise InputError("Habitat reads every .glb scene as Z up; --up applies to the embedded simulator only.")
        if self.simulator != "habitat" and (given := self._habitat_arguments()):
            raise InputError(f"--habitat-{next(iter(given))} needs --simulator habitat.")

    def _habitat_arguments(self) -> dict[str, Any]:
        arguments = {"python": self.habitat_python, "gpu": self.habitat_gpu, "timeout": self.habitat_timeout}
        return {name: value for name, value in arguments.items() if value is not None}

    def settings(self) -> dict[str, str]:
        """The options that decide results, as opposed to where they are computed."""
        return {"simulator": self.simulator, "up": self.up}

    def placed(self, worker: Worker) -> "SimulatorOptions":
        """These options, with Habitat rendering on the worker's GPU."""
        if self.simulator != "habitat" or self.habitat_gpu is not None:
            return self
        return replace(self, habitat_gpu=worker.gpu())

    def open(self, scenes: Path, rig: Rig, targets: bool = False) -> Simulator:
        if self.simulator == "habitat":
            from geoscaffold.simulators.habitat import HabitatSimulator

            return HabitatSimulator(scenes, rig, targets, **self._habitat_arguments())
        from geoscaffold.simulators.embedded import EmbeddedSimulator

        return EmbeddedSimulator(scenes, rig, targets, up=self.up)

    @contextmanager
    def several(self, count: int, scenes: Path, rig: Rig, targets: bool = False) -> Iterator[list[Simulator]]:
        """`count` simulators, closed when the block ends."""
        with ExitStack() as stack:
            yield [stack.enter_context(closing(self.open(scenes, rig, targets))) for _ in range(count)]


EMBEDDED = SimulatorOptions()
