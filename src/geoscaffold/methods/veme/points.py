"""The 3D backbones of Equation 4. Each maps clouds, as `scans` describes them, to the mean of their features."""

import math
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from importlib import import_module
from io import StringIO
from pickle import UnpicklingError
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from geoscaffold.errors import InputError
from geoscaffold.methods.veme.encoders import Encoder
from geoscaffold.scans import CHANNELS, COLOUR, NORMAL, PLACE, voxel_sample


class PointTransformer(Encoder):
    """Runs of neighbouring points become one token each, as in PointNet, and the tokens attend to each other."""

    WAVELENGTHS = (16.0, 4.0, 1.0)  # metres

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()
        self.width, self.tokens = config["width"], config["tokens"]
        inputs = CHANNELS + 6 * len(self.WAVELENGTHS)
        self.embed = nn.Sequential(nn.Linear(inputs, self.width), nn.GELU(), nn.Linear(self.width, self.width))
        self.layers = nn.Sequential(*(transformer_layer(self.width, 4) for _ in range(config["layers"])))
        self.norm = nn.LayerNorm(self.width)

    @classmethod
    def configuration(cls, weights: str) -> dict[str, Any]:
        return {"width": 64, "layers": 2, "tokens": 32}

    def forward(self, clouds: Sequence[np.ndarray], limit: int) -> Tensor:
        count = limit + -limit % self.tokens  # smaller clouds repeat points evenly, so none is padding
        even = np.stack([cloud[np.arange(count) * len(cloud) // count] for cloud in clouds])
        points = torch.from_numpy(even).to(self.norm.weight.device, non_blocking=True)
        angles = torch.cat([points[..., PLACE] * (2 * math.pi / length) for length in self.WAVELENGTHS], -1)
        parts = points[..., PLACE] / 4, 8 * (points[..., COLOUR] - 0.5), points[..., NORMAL], angles.sin(), angles.cos()
        features = self.embed(torch.cat(parts, -1).to(self.norm.weight.dtype))
        return self.norm(self.layers(features.unflatten(1, (self.tokens, -1)).amax(2))).mean(1)


class Sonata(Encoder):
    """Frozen, in float32, and on one cloud at a time: without FlashAttention, clouds in a batch affect each other."""

    published = "sonata"
    sketch: ClassVar = {"weights": 108_000_000, "width": 512}
    working_bytes = 2 * 3 * 65536 * 1024 * 4  # the first stage's scores, twice: 3 heads, in patches of 1,024 points
    package = (
        "sonata.model",
        "It needs CUDA; install it as https://github.com/facebookresearch/sonata says, or set veme.points to plain.",
    )
    GRID = 0.02  # metres, as it was trained

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()
        self.model = import_module("sonata.model").PointTransformerV3(**config)
        self.width, self._transform = config["enc_channels"][-1], import_module("sonata.transform").default()
        for module in self.model.modules():
            if hasattr(module, "shuffle_orders"):  # otherwise random, even in evaluation mode
                module.shuffle_orders = False

    @classmethod
    def configuration(cls, weights: str) -> dict[str, Any]:
        config = dict(cls._checkpoint(weights)["config"]) | {"enable_flash": False, "enc_mode": True}
        return {key: list(value) if isinstance(value, tuple) else value for key, value in config.items()}

    def load(self, weights: str) -> None:
        self.model.load_state_dict(self._checkpoint(weights)["state_dict"])

    @torch.no_grad()
    def forward(self, clouds: Sequence[np.ndarray], limit: int) -> Tensor:
        device, means = next(self.eval().parameters()).device, []
        for cloud in clouds:
            # Its transform centres a cloud, then keeps a random point of each cell. We leave it only one to choose.
            low, high = cloud[:, PLACE].min(0), cloud[:, PLACE].max(0)
            cloud = np.hstack([cloud[:, PLACE] - (*(low + high)[:2] / 2, low[2]), cloud[:, COLOUR], cloud[:, NORMAL]])
            cloud = voxel_sample(cloud, self.GRID, limit)
            given = self._transform(
                {"coord": cloud[:, PLACE], "color": 255 * cloud[:, COLOUR], "normal": cloud[:, NORMAL]}
            )
            with torch.autocast(device.type, enabled=False):
                means.append(self.model({name: values.to(device) for name, values in given.items()}).feat.mean(0))
        return torch.stack(means)

    @staticmethod
    def _checkpoint(weights: str) -> dict[str, Any]:
        try:
            with redirect_stdout(StringIO()):
                return import_module("sonata.model").load(weights, ckpt_only=True)
        except (OSError, RuntimeError, UnpicklingError) as error:
            raise InputError(f"{weights}: cannot load Sonata from this name or file: {error}") from None


def transformer_layer(width: int, heads: int) -> nn.Module:
    return nn.TransformerEncoderLayer(width, heads, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True)
