"""A policy with the training-only halves of its methods, and the objective of Equation 9."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from geoscaffold.backbones.base import Backbone
from geoscaffold.backbones.loading import describe, family_of, rebuild
from geoscaffold.methods.scaffold.heads import Heads, ScaffoldSettings
from geoscaffold.methods.supervision import Term
from geoscaffold.policy import Policy, PolicySettings
from geoscaffold.training.checkpoints import HEADER, POLICY, read_checkpoint
from geoscaffold.training.lora import LoraSettings
from geoscaffold.training.tokenizer import build_tokenizer
from geoscaffold.window import IGNORED, Batch


@dataclass(frozen=True)
class Structure:
    """With the backbone's own files, all that it takes to build a learner for a checkpoint's weights."""

    policy: PolicySettings
    lora: LoraSettings | None
    tokenizer: dict[str, Any] | None  # as Stage I stored it
    dtype: str

    @property
    def scaffold(self) -> ScaffoldSettings | None:
        return self.policy.methods.get("scaffold")

    def to_dict(self) -> dict[str, Any]:
        stored = asdict(self)
        if self.scaffold:  # its weights are in the checkpoint, so the file may move or go
            stored["policy"]["methods"]["scaffold"]["tokenizer"] = None
        return stored

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Structure":
        policy = PolicySettings.from_dict(stored["policy"], {"scaffold": ScaffoldSettings})
        return cls(policy, stored["lora"] and LoraSettings(**stored["lora"]), stored["tokenizer"], stored["dtype"])


class Losses(NamedTuple):
    windows: Tensor  # (windows,) the objective, summed over each one's labels
    terms: dict[str, Term]


class Learner(nn.Module):
    def __init__(self, backbone: Backbone, structure: Structure) -> None:
        super().__init__()
        self.structure = structure
        self.policy = Policy(backbone, structure.policy)
        if structure.lora:
            structure.lora.apply(backbone)
        self.backbone_files = describe(backbone)
        self.supervision: Any = nn.ModuleDict()
        if structure.scaffold and structure.scaffold.reconstruct:
            tokenizer = build_tokenizer(structure.tokenizer) if structure.tokenizer else None
            self.supervision["scaffold"] = Heads(structure.scaffold, backbone, tokenizer)

    @classmethod
    def load(cls, path: Path) -> tuple["Learner", dict[str, Any]]:
        """The learner in a checkpoint, in evaluation mode, and the checkpoint."""
        checkpoint = read_checkpoint(path, POLICY)
        structure = Structure.from_dict(checkpoint[HEADER]["structure"])
        family, dtype = family_of(structure.policy.backbone), getattr(torch, structure.dtype)
        learner = cls(
            rebuild(family, checkpoint[HEADER]["backbone_files"], structure.policy.frame_size, dtype), structure
        )
        learner.load_state_dict(weights_of(checkpoint))
        return learner.eval(), checkpoint

    def forward(self, batch: Batch, flex: bool = False) -> Losses:
        outputs = self.policy(batch, flex)
        stride, ids = self.policy.settings.dialogue.actions_per_turn, self.policy.dialogue.action_ids
        table = [
            (index, IGNORED if label == IGNORED else ids[label], step % stride == 0)
            for index, window in enumerate(batch.windows)
            for step, label in enumerate(window.labels)
        ]
        window_of, labels, opens_turn = torch.tensor(table).to(self.policy.device, non_blocking=True).T
        turn_of, labelled = opens_turn.cumsum(0) - 1, labels != IGNORED

        logits = self.policy.vocabulary_logits(outputs)
        losses = F.cross_entropy(logits, labels, reduction="none", ignore_index=IGNORED)
        right = logits[:, ids].amax(1) == logits.gather(1, labels.clamp(min=0)[:, None])[:, 0]
        terms = {"policy": Term(1, losses, labelled), "accuracy": Term(0, right.float(), labelled)}
        for supervision in self.supervision.values():
            for name, term in supervision(outputs, batch).items():
                # A turn's loss counts once for each of its labels, so that one count normalises every term.
                terms[name] = term = Term(term.weight, term.values[turn_of], term.known[turn_of] & labelled)
                if term.weight:
                    losses = losses + term.weight * torch.where(term.known, term.values, 0)
        return Losses(losses.new_zeros(len(batch.windows)).index_add(0, window_of, losses), terms)


def weights_of(checkpoint: Mapping[str, Any]) -> dict[str, Tensor]:
    return {name.removeprefix("learner."): values for name, values in checkpoint["state_dict"].items()}
