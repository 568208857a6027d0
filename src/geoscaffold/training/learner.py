"""A policy with the training-only halves of its methods, and the objective: GeoScaffold's Equation 9, VEME's 12."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from geoscaffold.backbones.base import Backbone
from geoscaffold.backbones.loading import describe, family_of, rebuild
from geoscaffold.dialogue import ANSWER
from geoscaffold.methods.scaffold.heads import Heads, ScaffoldSettings
from geoscaffold.methods.supervision import Term
from geoscaffold.methods.veme.losses import Alignment
from geoscaffold.methods.veme.settings import TrainedSettings
from geoscaffold.policy import Policy, PolicySettings
from geoscaffold.training.checkpoints import HEADER, POLICY, read_checkpoint
from geoscaffold.training.lora import LoraSettings
from geoscaffold.training.tokenizer import build_tokenizer
from geoscaffold.window import IGNORED, Batch

NEXT_TOKEN = -1  # the label of a token that is to predict the one after it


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

    @property
    def veme(self) -> TrainedSettings | None:
        return self.policy.methods.get("veme")

    def to_dict(self) -> dict[str, Any]:
        stored = asdict(self)
        if self.scaffold:  # its weights are in the checkpoint, so the file may move or go
            stored["policy"]["methods"]["scaffold"]["tokenizer"] = None
        return stored

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Structure":
        policy = PolicySettings.from_dict(stored["policy"], {"scaffold": ScaffoldSettings, "veme": TrainedSettings})
        return cls(policy, stored["lora"] and LoraSettings(**stored["lora"]), stored["tokenizer"], stored["dtype"])


class Losses(NamedTuple):
    windows: Tensor  # (samples,) the objective, summed over the labels of each window, then of each exchange
    terms: dict[str, Term]
    labels: int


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
        if structure.veme:  # last, because it exchanges gradients between ranks
            self.supervision["veme"] = Alignment(structure.veme, self.policy.methods["veme"], backbone.width)
        for parameter in self.policy.methods.parameters():
            if parameter.requires_grad:  # what starts from scratch keeps full precision over bf16 weights
                parameter.data = parameter.data.float()
        if not self.policy.uses_tower:
            reading = {*backbone.decoder.parameters(), *backbone.model.get_output_embeddings().parameters()}
            for parameter in set(backbone.parameters()) - reading:
                parameter.requires_grad_(False)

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
        # A batch may leave parts of a method unused, and ranks would wait for those gradients for ever.
        added = (p for part in (self.policy.methods, self.supervision) for p in part.parameters() if p.requires_grad)
        corners = [parameter.flatten()[:1].float() for parameter in added]
        zero = 0 * torch.cat(corners).sum() if corners else 0

        outputs = self.policy(batch, flex)
        rows = self._label_table(batch, outputs.answers)
        sample_of, labels, opens_turn = torch.tensor(rows).to(self.policy.device, non_blocking=True).T
        turn_of, labelled, asked = opens_turn.cumsum(0) - 1, labels != IGNORED, sample_of >= len(batch.windows)
        if batch.exchanges:
            following = outputs.layout.ids.flatten().roll(-1)[outputs.layout.spans[ANSWER]]
            labels = torch.where(labels == NEXT_TOKEN, following, labels)

        logits = self.policy.vocabulary_logits(outputs)
        losses = F.cross_entropy(logits, labels, reduction="none", ignore_index=IGNORED)
        with torch.no_grad():  # as the navigator chooses: one action, from logits that bf16 has not rounded into ties
            taken = labels.new_tensor(self.policy.dialogue.action_ids)[self.policy.action_logits(outputs).argmax(1)]
        terms = {
            "policy": Term(1, losses, labelled & ~asked),
            "accuracy": Term(0, (taken == labels).float(), labelled & ~asked),
            "answer": Term(1, losses, labelled & asked),
            "answer_accuracy": Term(0, (logits.argmax(1) == labels).float(), labelled & asked),
        }
        turns = sum(opens for _, _, opens in rows)
        for supervision in self.supervision.values():
            if self.training and not (batch.windows or supervision.reads_questions):
                continue
            for name, term in supervision(outputs, batch).items():
                # A turn's loss counts once for each of its labels, so that one count normalises every term.
                values, known = (F.pad(part, (0, turns - len(part)))[turn_of] for part in (term.values, term.known))
                terms[name] = term = Term(term.weight, values, known & labelled)
                if term.weight:
                    losses = losses + term.weight * torch.where(term.known, term.values, 0)
        totals = losses.new_zeros(len(outputs.answers)).index_add(0, sample_of, losses) + zero
        return Losses(totals, terms, sum(label != IGNORED for _, label, _ in rows))

    def _label_table(self, batch: Batch, answers: Sequence[int]) -> list[tuple[int, int, bool]]:
        """For each token in the answer span: its sample, its label, and whether it opens a turn or exchange."""
        stride, ids = self.policy.settings.dialogue.actions_per_turn, self.policy.dialogue.action_ids
        return [
            (index, IGNORED if label == IGNORED else ids[label], step % stride == 0)
            for index, window in enumerate(batch.windows)
            for step, label in enumerate(window.labels)
        ] + [
            (index, NEXT_TOKEN if exchange.counted else IGNORED, token == 0)
            for index, exchange in enumerate(batch.exchanges, start=len(batch.windows))
            for token in range(answers[index])
        ]


def weights_of(checkpoint: Mapping[str, Any]) -> dict[str, Tensor]:
    return {name.removeprefix("learner."): values for name, values in checkpoint["state_dict"].items()}
