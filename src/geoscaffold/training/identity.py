"""Which of `fit`'s settings make a run the run that it is. Studies ask too, so this imports no torch.

Settings go by their dotted names, without `init_args`. A name in these lists also stands for all that is under it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from geoscaffold.digests import Content
from geoscaffold.outputs import Kind, exactly

# Where and how fast the weights are computed.
EXECUTION = (
    *("out", "overwrite", "gpu_gib", "data.workers", "checkpoint.every_minutes", "trainer.enable_progress_bar"),
    *("model.attention", "model.compile", "model.checkpointing", "model.feature_cache"),
    "data.allow_held_out",
)
# A run may go on with other values of these, but then ends with another result.
ADJUSTABLE = (
    *("trainer", "checkpoint", "closed_loop", "ckpt_path"),
    *("data.global_batch", "data.batch_size", "data.val_sources", "data.val_questions", "data.val_samples"),
)

_CHECKPOINT = r"checkpoints/(step-\d+|last)"
RUN = Kind(
    "run",
    1,
    exactly(
        *(r"config\.yaml", r"episodic\.(png|json)", r"features/[0-9a-f]{16}/[0-9a-f]{32}\.safetensors"),
        r"tensorboard/(hparams\.yaml|events\.out\.tfevents\.\d+\..+\.\d+\.\d+)",
        *(rf"{_CHECKPOINT}\.shards/[0-9a-f]{{32}}/\d+\.pt", rf"{_CHECKPOINT}\.ckpt"),
    ),
)


@dataclass
class Origin:
    """What a run is trained from, in terms that still hold when its inputs have moved."""

    settings: Mapping[str, Any] = field(default_factory=dict)  # that bind it, and are no paths
    inputs: dict[str, Content] = field(default_factory=dict)  # by their paths
    roles: dict[str, str] = field(default_factory=dict)  # to those paths, from the settings that name them

    def add(self, inputs: Mapping[str, Content], role: str) -> None:
        self.inputs |= inputs
        self.roles |= {f"{role}[{number}]": name for number, name in enumerate(inputs)}

    def record(self) -> dict[str, Any]:
        digests = {role: self.inputs[name].digest for role, name in self.roles.items()}
        return {"settings": dict(self.settings), "inputs": digests}


def decides_result(name: str) -> bool:
    """Whether another value gives another result, which a study trains and keeps apart."""
    return not _among(name, EXECUTION)


def binds_run(name: str) -> bool:
    """Whether a run that was begun with one value must be resumed with the same."""
    return not _among(name, EXECUTION + ADJUSTABLE)


def _among(name: str, names: tuple[str, ...]) -> bool:
    return any(name == listed or name.startswith(f"{listed}.") for listed in names)
