"""The outside networks of Equations 2 to 4, each buildable from a stored description alone."""

from collections.abc import Mapping
from contextlib import nullcontext
from importlib import import_module
from pkgutil import resolve_name
from typing import Any, ClassVar

from torch import nn
from transformers.initialization import no_init_weights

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


def encoder_class(name: str) -> Any:
    return resolve_name(f"{__package__}.{choose('encoder', name, ENCODERS)}")


def build(description: Mapping[str, Any]) -> Any:
    kind = encoder_class(description["name"])
    kind.check_installed()
    with no_init_weights() if description["frozen"] else nullcontext():
        encoder = kind(description["config"])
    encoder.frozen = description["frozen"]
    return encoder.requires_grad_(not encoder.frozen)
