"""The deployed half: Equations 2, 3, 5, 6 and 11, with Equations 4, 8 and 9 where the episodic feature is appended."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from geoscaffold.backbones.base import Backbone
from geoscaffold.dialogue import FRAME, Segment
from geoscaffold.methods.base import Method, Past
from geoscaffold.methods.veme.encoders import build
from geoscaffold.methods.veme.points import transformer_layer
from geoscaffold.methods.veme.settings import GEOMETRY, HEADS, LAYERS, POINTS, SEMANTIC, MemorySettings
from geoscaffold.rig import Action
from geoscaffold.scans import PointSettings, fuse

WORLD, TRAJECTORY, EPISODIC = "world", "trajectory", "episodic"  # spans
# Notes for the losses: each frame's mean F_sem and F'_vis, the size of their difference, and each turn's mean F_traj.
UNGROUNDED, GROUNDED, GROUNDING_NORM, ROUTE = "ungrounded", "grounded", "grounding_norm", "route"


class Memory(Method):
    settings_class = MemorySettings

    def __init__(self, settings: MemorySettings, backbone: Backbone) -> None:
        super().__init__(settings, backbone)
        width, table = backbone.width, backbone.model.get_input_embeddings().weight.detach()
        images = {role: build(settings.encoders[role]) for role in (SEMANTIC, GEOMETRY) if role in settings.encoders}
        self.encoders: Any = nn.ModuleDict(images)
        self.projectors = nn.ModuleDict({role: projector(encoder.width, width) for role, encoder in images.items()})
        self.grounding = CrossAttention(width) if settings.grounding else None
        self.trajectory = TrajectoryEncoder(settings, width) if settings.trajectory else None
        scale = table[:: max(1, len(table) // 4096)].float().std()
        self.world = nn.Parameter(scale * torch.randn(settings.world, width)) if settings.world else None
        for parameter in self.parameters():
            parameter.data = parameter.data.to(table.dtype)
        self.episodic = Episodic(settings, settings.encoders[POINTS], width) if settings.append_episodic else None

        self.grid, self.replaces_tower = backbone.grid, SEMANTIC in images
        self.capturable = all(encoder.capturable for encoder in images.values())
        self.points = self.episodic.cloud if self.episodic else None
        # Equation 11, in the order of streaming. These segments' token ids only hold places.
        self.opening = [Segment(WORLD, (0,) * settings.world)] if settings.world else []
        self.turn = [Segment(name, (0,)) for name in (TRAJECTORY, EPISODIC) if getattr(self, name)]

    def frozen(self, frames: Tensor) -> dict[str, Tensor]:
        return {role: encoder(frames, self.grid) for role, encoder in self.encoders.items() if encoder.frozen}

    def see(self, frames: Tensor, found: dict[str, Tensor]) -> dict[str, Tensor]:
        def projected(role: str) -> Tensor:  # Equations 2 and 3
            features = found[role] if role in found else self.encoders[role](frames, self.grid)
            return self.projectors[role](like(features, self.projectors[role]))

        levels = projected(SEMANTIC)[:, :, None] if self.replaces_tower else found[FRAME]
        semantic = grounded = levels[:, :, 0]
        if self.grounding:  # Equation 6
            grounded = semantic + self.grounding(
                semantic, projected(GEOMETRY) if GEOMETRY in self.encoders else semantic
            )
        return {
            FRAME: torch.cat([grounded[:, :, None], levels[:, :, 1:]], dim=2),
            UNGROUNDED: semantic.float().mean(1),
            GROUNDED: grounded.float().mean(1),
            GROUNDING_NORM: (grounded - semantic).detach().float().norm(dim=2).mean(1),
        }

    def embeddings(self, openings: int, pasts: Sequence[Past]) -> dict[str, Tensor]:
        added = {} if self.world is None else {WORLD: self.world.repeat(openings, 1)}
        if self.trajectory and pasts:
            added[TRAJECTORY], added[ROUTE] = self.trajectory([past.actions for past in pasts])
        if self.episodic and pasts:
            clouds = [self.episodic.fuse(past.scans) for past in pasts]
            added[EPISODIC] = self.episodic(clouds, added.get(ROUTE), self.world)
        return added


class TrajectoryEncoder(nn.Module):
    """Equation 5, made causal, after a start token that stands for no action yet."""

    START = len(Action)
    places: Tensor

    def __init__(self, settings: MemorySettings, outputs: int) -> None:
        super().__init__()
        width, self.length = settings.trajectory_width or outputs, settings.trajectory_length
        self.embedding = nn.Embedding(self.START + 1, width)
        self.layers = nn.ModuleList(transformer_layer(width, HEADS) for _ in range(LAYERS))
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, outputs))
        angles = torch.arange(self.length + 1)[:, None] * 1000 ** -(torch.arange(0, width, 2) / width)
        self.register_buffer("places", torch.cat([angles.sin(), angles.cos()], dim=1), persistent=False)

    def forward(self, pasts: Sequence[Sequence[int]]) -> tuple[Tensor, Tensor]:
        """For each of `pasts`, its last state and the mean of its states."""
        rows: list[bytes] = []
        ends = []
        for past in reversed(pasts):  # one that begins the next shares its row, so a window costs one
            recent = bytes([self.START, *past[-self.length :]])
            if not rows or not rows[-1].startswith(recent):
                rows.append(recent)
            ends.append((len(rows) - 1, len(recent) - 1))
        count, device = max(map(len, rows)), self.places.device
        actions = torch.tensor([list(row.ljust(count, b"\0")) for row in rows]).to(device, non_blocking=True)
        row, end = torch.tensor(ends[::-1]).to(device, non_blocking=True).T

        states = like(self.embedding(actions) + self.places[:count], self)
        later = torch.ones(count, count, dtype=torch.bool, device=device).triu(1)
        for layer in self.layers:
            states = layer(states, later, is_causal=True)
        states = self.project(states)
        return states[row, end], states.float().cumsum(1)[row, end] / (end[:, None] + 1)


class Episodic(nn.Module):
    """Equations 4, 8 and 9. The projection of Equation 4 is linear, so it may follow the pooling."""

    def __init__(self, settings: MemorySettings, encoder: Mapping[str, Any], width: int) -> None:
        super().__init__()
        self.cloud: PointSettings = settings.cloud(encoder["name"])
        self.encoder = build(encoder)
        self.project = nn.Linear(self.encoder.width, width)
        self.query = nn.Linear(width * (1 + settings.trajectory), width)
        self.recall = CrossAttention(width) if settings.world else None

    def fuse(self, scans: Sequence[Any]) -> np.ndarray:
        return fuse(scans, self.cloud.voxel, self.cloud.limit)

    def forward(self, clouds: Sequence[np.ndarray], routes: Tensor | None, world: Tensor | None) -> Tensor:
        """`(clouds, width)`. An empty cloud has zero features. Without a world embedding, the query is the result."""
        pooled = self.project.weight.new_zeros(len(clouds), self.encoder.width)
        if filled := [index for index, cloud in enumerate(clouds) if len(cloud)]:
            pooled[filled] = like(self.encoder([clouds[index] for index in filled], self.cloud.limit), self.project)
        parts = [self.project(pooled)] + ([] if routes is None else [routes])
        query = self.query(like(torch.cat(parts, dim=1), self.query))
        return query if self.recall is None or world is None else self.recall(query[None], world[None])[0]


class CrossAttention(nn.Module):
    """The paper's `CrossAttn(a, b)`, with both normalised first."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.query_norm, self.key_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attention = nn.MultiheadAttention(width, HEADS, batch_first=True)

    def forward(self, queries: Tensor, keys: Tensor) -> Tensor:
        keys = self.key_norm(like(keys, self))
        return self.attention(self.query_norm(like(queries, self)), keys, keys, need_weights=False)[0]


def projector(inputs: int, width: int) -> nn.Module:
    return nn.Sequential(nn.LayerNorm(inputs), nn.Linear(inputs, width), nn.GELU(), nn.Linear(width, width))


def like(values: Tensor, module: nn.Module) -> Tensor:
    """Trained weights may be float32 beside frozen ones in bf16."""
    return values.to(next(module.parameters()).dtype)
