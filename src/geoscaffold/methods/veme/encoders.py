"""The outside networks of Equations 2 to 4, each buildable from a stored description alone."""

from collections.abc import Mapping
from contextlib import nullcontext
from importlib import import_module
from pkgutil import resolve_name
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers.initialization import no_init_weights

from geoscaffold.backbones.base import Size
from geoscaffold.backbones.loading import SMALL
from geoscaffold.errors import InputError, choose

ENCODERS = {
    "dinov2": "images:Dinov2",
    "siglip": "images:Siglip",
    "depth-anything": "images:DepthAnything",
    "vggt": "images:VGGT",
    "plain": "points:PointTransformer",
    "sonata": "points:Sonata",
}


class Encoder(nn.Module):
    """Built as `Encoder(config)`, with weights still to be loaded."""

    published: ClassVar[str] = SMALL  # the default weights
    package: ClassVar[tuple[str, str] | None] = None  # a module that it needs, and how to get it
    sketch: ClassVar[dict[str, int]] = {}  # the published encoder's `weights` and `width`, by which a run is planned
    working_bytes = 0  # that a pass takes, where its layers do not show it
    width: int
    frozen: bool

    @classmethod
    def check_installed(cls) -> None:
        try:
            if cls.package:
                import_module(cls.package[0])
        except ImportError as error:
            raise InputError(f"{cls.__name__} cannot be imported ({error}). {cls.package and cls.package[1]}") from None

    @classmethod
    def configuration(cls, weights: str) -> dict[str, Any]:
        return {}

    def load(self, weights: str) -> None:
        raise NotImplementedError


class Sketch(Encoder):
    """Stands for an encoder in a plan, which may be made where its package and its files are not."""

    capturable = True

    def __init__(self, kind: type[Encoder]) -> None:
        super().__init__()
        self.width, self.working_bytes = kind.sketch["width"], kind.working_bytes
        self.weights = nn.Parameter(torch.empty(kind.sketch["weights"], device="meta"))

    def forward(self, frames: Tensor, grid: Size) -> Tensor:
        return self.weights.new_empty(len(frames), grid[0] * grid[1], self.width)


def encoder_class(name: str) -> Any:
    return resolve_name(f"{__package__}.{choose('encoder', name, ENCODERS)}")


def build(description: Mapping[str, Any]) -> Any:
    kind = encoder_class(description["name"])
    if description["config"] is None:
        encoder = Sketch(kind)
    else:
        kind.check_installed()
        with no_init_weights() if description["frozen"] else nullcontext():
            encoder = kind(description["config"])
    encoder.frozen = description["frozen"]
    return encoder.requires_grad_(not encoder.frozen)
