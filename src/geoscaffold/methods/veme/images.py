"""The semantic and geometry encoders of Equations 2 and 3."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path
from typing import Any, ClassVar

import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors import SafetensorError, safe_open
from torch import Tensor
from torch.nn import functional as F

from geoscaffold.backbones.base import Size, resize
from geoscaffold.backbones.loading import SMALL
from geoscaffold.errors import InputError
from geoscaffold.methods.veme.encoders import Encoder

FRAMES_AT_ONCE = 16  # through a frozen encoder


class ImageEncoder(Encoder, ABC):
    mean, std = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
    capturable = True  # in a CUDA graph
    pixel_mean: Tensor
    pixel_std: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("pixel_mean", 255 * torch.tensor(self.mean).view(3, 1, 1), persistent=False)
        self.register_buffer("pixel_std", 255 * torch.tensor(self.std).view(3, 1, 1), persistent=False)

    def forward(self, frames: Tensor, grid: Size) -> Tensor:
        """uint8 frames to `(frames, rows * columns, width)`: the last layer's patches, averaged over each cell."""
        if self.frozen and self.training:
            self.eval()
        parts = []
        for part in frames.split(FRAMES_AT_ONCE) if self.frozen else [frames]:
            maps = self.maps((resize(part, self.size(grid)) - self.pixel_mean) / self.pixel_std)
            parts.append(F.adaptive_avg_pool2d(maps.permute(0, 3, 1, 2), grid).flatten(2).transpose(1, 2))
        return torch.cat(parts)

    @abstractmethod
    def size(self, grid: Size) -> Size:
        """To which frames are resized, for a backbone with this grid of tokens."""

    @abstractmethod
    def maps(self, pixels: Tensor) -> Tensor:
        """`(frames, rows, columns, width)`."""


class Dinov2(ImageEncoder):
    published = "facebook/dinov2-large"
    sketch: ClassVar = {"weights": 304_000_000, "width": 1024}
    # transformers' classes are looked up by name, since importing each takes time.
    model_type, whole_class, tower_class = "dinov2", "Dinov2Model", "Dinov2Model"
    config_part, model_part = "", ""  # where the tower is within the whole

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()
        tower = getattr(transformers, self.tower_class)
        self.model = tower(tower.config_class.from_dict(dict(config)))
        self.width, self.patch = self.model.config.hidden_size, self.model.config.patch_size

    @classmethod
    def configuration(cls, weights: str) -> dict[str, Any]:
        if weights == SMALL:
            sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 128}
            return sizes | {"patch_size": 8, "image_size": 64}
        try:
            whole = transformers.AutoConfig.from_pretrained(weights, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise InputError(f"{weights}: cannot load an encoder from this folder or hub name: {error}") from None
        if whole.model_type != cls.model_type:
            raise InputError(f"{weights}: holds a {whole.model_type} model, but this encoder is {cls.model_type}.")
        config = json.loads((getattr(whole, cls.config_part) if cls.config_part else whole).to_json_string(False))
        return {key: value for key, value in config.items() if key not in ("_name_or_path", "transformers_version")}

    def load(self, weights: str) -> None:
        try:
            whole, report = getattr(transformers, self.whole_class).from_pretrained(
                weights, use_safetensors=True, output_loading_info=True
            )
        except (OSError, SafetensorError) as error:
            raise InputError(f"{weights}: cannot load an encoder from this folder or hub name: {error}") from None
        if missing := sorted(report["missing_keys"]):
            raise InputError(f"{weights}: lacks {len(missing)} of the encoder's weights, such as {missing[0]}.")
        theirs = whole.get_submodule(self.model_part).state_dict()
        self.model.load_state_dict({name: theirs[name] for name in self.model.state_dict()})

    def size(self, grid: Size) -> Size:
        """Four patches for each of the backbone's tokens."""
        return 2 * self.patch * grid[0], 2 * self.patch * grid[1]

    def maps(self, pixels: Tensor) -> Tensor:
        rows, columns = (side // self.patch for side in pixels.shape[2:])
        states = self.model(pixels.to(self.model.dtype)).last_hidden_state
        return states[:, -rows * columns :].unflatten(1, (rows, columns))


class DepthAnything(Dinov2):
    """The light geometry encoder: a DINOv2 tower that has been fine-tuned to estimate depth."""

    published = "depth-anything/Depth-Anything-V2-Small-hf"
    sketch: ClassVar = {"weights": 22_000_000, "width": 384}
    model_type, whole_class = "depth_anything", "DepthAnythingForDepthEstimation"
    config_part, model_part = "backbone_config", "backbone"


class Siglip(Dinov2):
    published = "google/siglip-so400m-patch14-384"
    sketch: ClassVar = {"weights": 413_000_000, "width": 1152}
    model_type, whole_class, tower_class = "siglip", "SiglipModel", "SiglipVisionModel"
    config_part, model_part = "vision_config", "vision_model"
    mean = std = (0.5, 0.5, 0.5)

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__({**config, "vision_use_head": False})

    def size(self, grid: Size) -> Size:
        return self.model.config.image_size, self.model.config.image_size


class VGGT(ImageEncoder):
    """Its aggregator, on each frame alone: given a clip, it would attend to later frames."""

    published = "facebook/VGGT-1B"
    sketch: ClassVar = {"weights": 909_000_000, "width": 2048}
    working_bytes = FRAMES_AT_ONCE * 24 * 1041 * 2048 * 4  # it returns all 24 layers
    package = (
        "vggt.models.aggregator",
        "Install it with `pip install --no-deps git+https://github.com/facebookresearch/vggt`, "
        "or train with veme.geometry set to depth-anything.",
    )
    mean, std = (0.0, 0.0, 0.0), (1.0, 1.0, 1.0)  # it normalises for itself
    capturable = False  # its rotary embedding reads the largest position back to the host

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()
        self.aggregator = import_module("vggt.models.aggregator").Aggregator(**config["options"])
        self.width, self._size = 2 * self.aggregator.camera_token.shape[-1], tuple(config["size"])

    @classmethod
    def configuration(cls, weights: str) -> dict[str, Any]:
        if weights == SMALL:
            return {"size": [84, 112], "options": {"embed_dim": 32, "depth": 24, "num_heads": 2, "patch_embed": "conv"}}
        return {"size": [392, 518], "options": {}}  # the size to which VGGT's own loader takes 640x480

    def load(self, weights: str) -> None:
        name = "model.safetensors"
        try:
            with safe_open(
                Path(weights, name) if Path(weights).is_dir() else hf_hub_download(weights, name), "pt"
            ) as file:
                for key, values in self.state_dict().items():
                    values.copy_(file.get_tensor(key))
        except (OSError, ValueError, RuntimeError, SafetensorError) as error:
            raise InputError(f"{weights}: cannot load VGGT from this folder or hub name: {error}") from None

    def size(self, grid: Size) -> Size:
        return self._size

    def maps(self, pixels: Tensor) -> Tensor:
        dtype = self.aggregator.camera_token.dtype
        with nullcontext() if dtype == torch.float32 else torch.autocast(pixels.device.type, dtype):
            layers, start = self.aggregator(pixels[:, None].contiguous())
        return layers[-1][:, 0, start:].unflatten(1, [side // self.aggregator.patch_size for side in self._size])
