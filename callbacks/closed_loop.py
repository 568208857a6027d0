"""Closed-loop scores at each validation."""

import math
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer

from geoscaffold.data import trained_on
from geoscaffold.data.held_out import Part, refuse_shared
from geoscaffold.data.identities import of_episodes
from geoscaffold.data.splits import named_split
from geoscaffold.errors import InputError, require_within
from geoscaffold.evaluation.metrics import NavigationMetrics
from geoscaffold.evaluation.selection import select
from geoscaffold.evaluation.validation import closed_loop
from geoscaffold.navigator import Navigator
from geoscaffold.rig import Action
from geoscaffold.simulators.base import EpisodeError, SimulatorCrash
from geoscaffold.simulators.options import EMBEDDED, SimulatorOptions
from geoscaffold.training.execution import aside
from geoscaffold.workers import Worker


class ClosedLoop(Callback):
    """Walks some episodes with the policy as it is, and logs SR, SPL, NE and OS under `closed_loop/`.

    Args:
        episodes: An episode file, usually val_seen; null for no closed-loop validation.
        scenes: The folder of its scenes.
        limit: Episodes to take, evenly spread over the file.
        max_steps: Actions after which an episode fails.
        streams: Episodes that each device runs at once.
        options: The simulator.
    """

    def __init__(
        self,
        episodes: Path | None = None,
        scenes: Path | None = None,
        limit: int = 64,
        max_steps: int = 200,
        streams: int = 4,
        options: SimulatorOptions = EMBEDDED,
    ) -> None:
        if (episodes is None) != (scenes is None):
            raise InputError("closed_loop.episodes and closed_loop.scenes go together.")
        require_within("closed_loop", 1, math.inf, limit=limit, max_steps=max_steps, streams=streams)
        self.scenes, self.max_steps, self.streams, self.options = scenes, max_steps, streams, options
        selection = select(episodes, limit=limit) if episodes else None
        self.episodes = selection.episodes if selection else []
        self._held_out = selection and Part(selection.path, [named_split(selection.path)], of_episodes(selection.pool))
        self._split = episodes and episodes.name
        self._latest: dict[str, Any] = {}

    def state_dict(self) -> dict[str, Any]:
        """The latest scores, which an export's model card quotes."""
        return self._latest

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._latest = state

    def setup(self, trainer: Trainer, module: Any, stage: str) -> None:
        """A missing scene or simulator shows now, not hours later."""
        if self.scenes and self._held_out:
            if not hasattr(module, "dialogue"):
                raise InputError("closed_loop applies to a policy, not to the depth tokenizer.")
            if not module.data.allow_held_out:
                refuse_shared(module.data.parts, self._held_out, "closed_loop.episodes")
            self.options = self.options.placed(_renderer(trainer))
            with self.options.several(1, self.scenes, module.data.rig) as (simulator,):
                try:
                    simulator.reset(self.episodes[0])
                    simulator.step(Action.FORWARD)
                except SimulatorCrash as error:
                    raise InputError(f"closed_loop: {error}") from None
                except EpisodeError:  # validation counts that one episode as failed
                    pass

    def on_validation_epoch_end(self, trainer: Trainer, module: Any) -> None:
        if not self.scenes or trainer.sanity_checking:
            return
        metrics = NavigationMetrics().to(module.device)
        share = self.episodes[trainer.global_rank :: trainer.world_size]
        # Blocks compiled for training would be compiled again for streaming, which takes longer than these walks.
        with aside(module), torch.compiler.set_stance("force_eager"):
            navigator = Navigator(module.learner.policy, self.streams)
            metrics.update(closed_loop(navigator, share, self.scenes, self.options, self.max_steps))
        scores = {name: float(value) for name, value in metrics.compute().items()}
        for name, value in scores.items():
            module.log(f"closed_loop/{name}", value, prog_bar=name == "sr", sync_dist=True)
        protocol = {"split": self._split, "episodes": len(self.episodes), "max_steps": self.max_steps}
        self._latest = {"step": trainer.global_step, **protocol, "scores": scores}
        self._latest[trained_on.KEY] = module.record.overlap(of_episodes(self.episodes))


def _renderer(trainer: Trainer) -> Worker:
    """Each process renders on the GPU that it trains on. Processes on the CPU spread over those present."""
    device = trainer.strategy.root_device
    return Worker(device.index if device.type == "cuda" else trainer.local_rank, trainer.num_devices)
