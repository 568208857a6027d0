"""A trained policy as commands name it: loaded late, once per process, and run with the rig it was trained for."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from geoscaffold.data.trained_on import TrainedOn
from geoscaffold.errors import InputError
from geoscaffold.rig import Rig, named_rig
from geoscaffold.workers import Worker

if TYPE_CHECKING:
    from geoscaffold.navigator import Navigator

STREAMS = 16


@dataclass
class NamedPolicy:
    path: Path  # an export or a checkpoint
    device: str | None = None
    streams: int | None = None  # None for as many as fit, up to STREAMS
    episodes: int = STREAMS  # the most that it will be given
    blocked_latents: bool = False
    compile: bool | None = None
    _navigator: "Navigator | None" = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if not self.path.exists():
            raise InputError(f"{self.path}: no such export or checkpoint.")

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_navigator": None}

    @property
    def is_checkpoint(self) -> bool:
        from geoscaffold.training.agents import is_checkpoint

        return is_checkpoint(self.path)

    def navigator(self, worker: Worker | None = None) -> "Navigator":
        if self._navigator is None:
            from geoscaffold.memory import streams_that_fit
            from geoscaffold.training.agents import ScaffoldedNavigator, load_with_heads

            worker = worker or Worker()
            policy, heads = load_with_heads(self.path, worker.device(self.device))
            streams = self.streams or streams_that_fit(policy, STREAMS, processes=worker.sharing(self.device))
            streams = min(streams, self.episodes)
            self._navigator = ScaffoldedNavigator(policy, heads, streams, self.blocked_latents, self.compile)
        return self._navigator

    def fingerprint(self) -> str:
        from geoscaffold.training.agents import fingerprint

        return fingerprint(self.path)

    def trained_on(self) -> TrainedOn:
        from geoscaffold.bundle import TRAINED_ON
        from geoscaffold.training.checkpoints import open_checkpoint

        if self.is_checkpoint:
            return TrainedOn.in_checkpoint(open_checkpoint(self.path))
        return TrainedOn.read(self.path / TRAINED_ON)

    def steps(self) -> int | None:
        from geoscaffold.training.agents import trained_steps

        return trained_steps(self.path)

    def rig(self) -> Rig:
        """An export's is read without its weights, which the workers load for themselves."""
        from geoscaffold.bundle import read_header

        if not self.is_checkpoint:
            with suppress(KeyError, TypeError):  # loading it says what is wrong with it
                return Rig(**read_header(self.path)["rig"])
        return self.navigator().rig


def choose_rig(policy: NamedPolicy | None, text: str | None, allow_mismatch: bool) -> Rig:
    """The rig that `--rig` names, or else the policy's own, or else the paper's."""
    if policy is None:
        return named_rig(text or "paper")
    if text is None:
        return policy.rig()
    rig = named_rig(text)
    if (differences := rig.differences(policy.rig())) and not allow_mismatch:
        raise InputError(
            f"--rig differs from the rig that {policy.path} was trained with: {', '.join(differences)}. "
            "Leave --rig out, or pass --allow-rig-mismatch."
        )
    return rig
