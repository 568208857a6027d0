"""A backbone, its dialogue and the deployed halves of its methods: all that an export holds."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import asdict, dataclass, field, fields, replace
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from geoscaffold import attention
from geoscaffold.backbones.base import Backbone, Size
from geoscaffold.dialogue import ANSWER, FRAME, HISTORY, VIDEO, Dialogue, Segment
from geoscaffold.errors import InputError, choose
from geoscaffold.layout import Layout, lay_out
from geoscaffold.methods.base import METHODS, Method, Past
from geoscaffold.rig import Rig
from geoscaffold.scans import PointSettings
from geoscaffold.schedule import DialogueSettings
from geoscaffold.window import Batch

# Given frames' digests, the frames, and what computes their frozen features, returns those features.
Recall = Callable[[Sequence[str], Tensor, Callable[[Tensor], dict[str, Tensor]]], dict[str, Tensor]]


@dataclass(frozen=True)
class PolicySettings:
    """Every setting that inference needs."""

    backbone: str
    frame_size: Size
    rig: Rig
    dialogue: DialogueSettings
    methods: dict[str, Any]  # name to the settings of its deployed half

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any], classes: Mapping[str, type] | None = None) -> "PolicySettings":
        """`classes` names the methods' settings where they are more than those of the deployed halves."""
        classes = classes or {name: method_class(name).settings_class for name in stored["methods"]}
        dialogue = {**stored["dialogue"], "action_words": tuple(stored["dialogue"]["action_words"])}
        height, width = stored["frame_size"]
        methods = {name: classes[name](**values) for name, values in stored["methods"].items()}
        return cls(stored["backbone"], (height, width), Rig(**stored["rig"]), DialogueSettings(**dialogue), methods)

    def to_dict(self) -> dict[str, Any]:
        """Leaves out what only a method's training half reads."""
        stored = asdict(self)
        for name, values in stored["methods"].items():
            stored["methods"][name] = {key.name: values[key.name] for key in fields(method_class(name).settings_class)}
        return stored


def method_class(name: str) -> type[Method]:
    return resolve_name(choose("method", name, METHODS))


@dataclass(frozen=True)
class Outputs:
    """The last-layer states of a pass, by span."""

    states: Tensor  # (rows, tokens, width)
    layout: Layout
    notes: Mapping[str, Tensor] = field(default_factory=dict)  # what the methods returned on the way in
    answers: Sequence[int] = ()  # how many tokens each sample has in the answer span

    def __getitem__(self, span: str) -> Tensor:
        return self.states.flatten(0, 1).index_select(0, self.layout.spans[span])


class Policy(nn.Module):
    def __init__(self, backbone: Backbone, settings: PolicySettings) -> None:
        super().__init__()
        if "sliding_attention" in (getattr(backbone.decoder.config, "layer_types", None) or ()):
            raise InputError("This backbone has sliding-window layers, which the dialogue's mask does not describe.")
        self.backbone, self.settings = backbone, settings
        backbone.decoder.config._attn_implementation = attention.ATTENTION
        chosen = [name for name in METHODS if name in settings.methods]
        self.methods: Any = nn.ModuleDict(
            {name: method_class(name)(settings.methods[name], backbone) for name in chosen}
        )
        self.dialogue = self._dialogue()
        self.uses_tower = not any(method.replaces_tower for method in self.methods.values())
        self.capturable = all(method.capturable for method in self.methods.values())
        sensing: list[Any] = [method.points for method in self.methods.values() if method.points]
        self.points: PointSettings | None = sensing[0] if sensing else None
        self.recall: Recall | None = None
        self.frozen_tower = False  # whether the backbone's own features count among the `frozen` ones

    def hiding(self, name: str) -> "Policy":
        """The same weights, with the tokens that a method adds to each turn hidden from every other token."""
        other = copy(self)
        other.dialogue = self._dialogue(self.methods[name].turn)
        return other

    def _dialogue(self, hidden: Sequence[Segment] = ()) -> Dialogue:
        opening = [segment for method in self.methods.values() for segment in method.opening]
        turn = [segment for method in self.methods.values() for segment in method.turn]
        turn = [replace(segment, private=True) if segment in hidden else segment for segment in turn]
        return Dialogue(self.backbone, self.settings.dialogue, opening, turn)

    @property
    def device(self) -> torch.device:
        return self.backbone.pixel_mean.device

    def forward(self, batch: Batch, flex: bool = False) -> Outputs:
        """Whole samples in one pass: padded, or with `flex` packed into one row for a block-sparse kernel."""
        dialogue, windows = self.dialogue, batch.windows
        scripts = [dialogue.window(w.instruction, len(w.history_steps), w.actions[w.start :]) for w in windows]
        scripts += [dialogue.exchange(len(exchange.steps), exchange.turns) for exchange in batch.exchanges]
        layout = lay_out(scripts, dialogue.spans, self.device, packed=flex)
        seen = self._see_batch(batch)
        parts = seen[FRAME].tensor_split([batch.history_count, len(batch.frames)])
        named = zip((HISTORY, FRAME, VIDEO), parts, strict=True)
        pasts = [Past(w.actions[:step], w.scanned(n)) for w in windows for n, step in enumerate(w.turn_steps, start=1)]
        added = self.embeddings(len(scripts), pasts)
        embeds = self.embed(layout, {name: self.pool(part, name) for name, part in named if len(part)}, added)
        if flex:
            mask: Any = attention.block_mask(layout.first, layout.last, layout.private)
        else:
            mask = attention.dense_mask(
                self.backbone.decoder, layout.first, layout.last, layout.private, layout.private
            )
        answers = [int((script.spans == dialogue.spans.index(ANSWER)).sum()) for script in scripts]
        states = self.backbone.decode(embeds, layout.positions, attention_mask=mask)
        return Outputs(states, layout, added | seen, answers)

    def encode(self, frames: Tensor) -> Tensor:
        """`(frames, height, width, 3)` uint8 to `(frames, tokens, levels, width)`."""
        return self.see(frames, self.frozen(frames))[FRAME]

    def frozen(self, frames: Tensor) -> dict[str, Tensor]:
        found = {name: values for method in self.methods.values() for name, values in method.frozen(frames).items()}
        return found | {FRAME: self._through_tower(frames)} if self.frozen_tower else found

    def _through_tower(self, frames: Tensor) -> Tensor:
        return self.backbone.encode(self.backbone.preprocess(frames))

    def see(self, frames: Tensor, frozen: Mapping[str, Tensor]) -> dict[str, Tensor]:
        found = dict(frozen)
        if self.uses_tower and FRAME not in found:
            found[FRAME] = self._through_tower(frames)
        for method in self.methods.values():
            found |= method.see(frames, found)
        return found

    def _see_batch(self, batch: Batch) -> dict[str, Tensor]:
        """Frozen encoders see frames without augmentation, or no feature of theirs would ever be used twice."""
        frames = plain = batch.frames if batch.videos is None else torch.cat([batch.frames, batch.videos])
        if batch.plain is not None:
            plain = batch.plain if batch.videos is None else torch.cat([batch.plain, batch.videos])
        if self.recall and batch.digests:
            return self.see(frames, self.recall(batch.digests, plain, self.frozen))
        return self.see(frames, self.frozen(plain))

    def pool(self, features: Tensor, span: str = HISTORY) -> Tensor:
        """Frame features as that span shows them."""
        if self.dialogue.grids[span] == self.backbone.grid:
            return features
        maps = features.flatten(2).transpose(1, 2).unflatten(2, self.backbone.grid)
        pooled = F.adaptive_avg_pool2d(maps, self.dialogue.grids[span])
        return pooled.flatten(2).transpose(1, 2).unflatten(2, features.shape[2:])

    def embeddings(self, openings: int, pasts: Sequence[Past]) -> dict[str, Tensor]:
        methods = self.methods.values()
        return {name: values for method in methods for name, values in method.embeddings(openings, pasts).items()}

    def embed(self, layout: Layout, visual: Mapping[str, Tensor], added: Mapping[str, Tensor]) -> Tensor:
        """The decoder's input, `(rows, tokens, levels, width)`: token embeddings with the spans filled in."""
        words = self.backbone.model.get_input_embeddings()(layout.ids.flatten())
        for name, values in added.items():
            if name in layout.spans:
                words = words.index_copy(0, layout.spans[name], values.to(words.dtype))
        levels = max((features.shape[2] for features in visual.values()), default=1)
        embeds = F.pad(words[:, None], (0, 0, 0, levels - 1))
        for name, features in visual.items():
            embeds = embeds.index_copy(0, layout.spans[name], features.flatten(0, 1).to(words.dtype))
        return embeds.unflatten(0, layout.ids.shape)

    def vocabulary_logits(self, outputs: Outputs) -> Tensor:
        """`(answers, vocabulary)`: only labelled positions reach the output layer."""
        return self.backbone.model.get_output_embeddings()(outputs[ANSWER]).float()

    def action_logits(self, outputs: Outputs) -> Tensor:
        """`(answers, 4)`, from the four action rows of the output layer where that is a plain matrix."""
        head, ids = self.backbone.model.get_output_embeddings(), self.dialogue.action_ids
        if type(head) is not nn.Linear or head.bias is not None:
            return self.vocabulary_logits(outputs)[:, ids]
        return (outputs[ANSWER].float()[:, None] * head.weight[ids].float()).sum(2)  # autocast would round a product
