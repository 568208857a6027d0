"""The interface of a model family. It holds what differs between families; the rest is the model's own decoder."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import PreTrainedConfig

from geoscaffold.errors import InputError

Size = tuple[int, int]  # height and width, or rows and columns


@dataclass(frozen=True)
class Chat:
    """A chat template, cut into the strings between which the dialogue puts its content."""

    begin: str  # opens the conversation and its first user turn
    user: str  # opens a later user turn
    assistant: str  # closes a user turn and opens the reply
    end: str  # one token that closes a reply
    frame_token: str  # holds the place of one visual feature
    frame_open: str = ""
    frame_close: str = ""
    gap: str = ""  # between a role's name and text that follows it


class Backbone(nn.Module, ABC):
    """A transformers vision-language model with its tokenizer, at one frame size."""

    model_class: ClassVar[Any]
    published: ClassVar[str]  # the hub name of the default weights
    chat: ClassVar[Chat]
    special_tokens: ClassVar[tuple[str, ...]]  # those that the small tokenizer needs
    mean: ClassVar[tuple[float, float, float]] = (0.5, 0.5, 0.5)
    std: ClassVar[tuple[float, float, float]] = (0.5, 0.5, 0.5)

    pixel_mean: Tensor
    pixel_std: Tensor

    def __init__(self, model: Any, tokenizer: Any, frame_size: Size | None = None) -> None:
        super().__init__()
        self.model, self.tokenizer = model, tokenizer
        height, width = frame_size or self.default_frame_size()
        self.frame_size = (height, width)
        self.grid = self.grid_of(self.frame_size)
        self.register_buffer("pixel_mean", 255 * torch.tensor(self.mean).view(3, 1, 1), persistent=False)
        self.register_buffer("pixel_std", 255 * torch.tensor(self.std).view(3, 1, 1), persistent=False)

    @classmethod
    @abstractmethod
    def small_config(cls, text: dict[str, Any], vision: dict[str, Any], ids: dict[str, int]) -> PreTrainedConfig:
        """A config to train from scratch, given sizes for both towers and the ids of `special_tokens`."""

    @classmethod
    def class_of(cls, model_type: str | None) -> Any:
        """The transformers class for a config of that type, in a family that has more than one."""
        return cls.model_class

    @classmethod
    def loading_options(cls, source: str, config: dict[str, Any]) -> dict[str, Any]:
        """What `from_pretrained` needs to open `source`, whose `config.json` is given."""
        expected = cls.class_of(config.get("model_type")).config_class.model_type
        if config.get("model_type") != expected:
            raise InputError(f"{source}: holds a {config.get('model_type')} model, but this backbone is {expected}.")
        return {}

    @abstractmethod
    def default_frame_size(self) -> Size: ...

    @abstractmethod
    def grid_of(self, frame_size: Size) -> Size:
        """Rows and columns of visual tokens. Raises `InputError` for a size that the tower cannot take."""

    @property
    @abstractmethod
    def vision_tower(self) -> nn.Module:
        """The part that is frozen or separately rated, less its `projectors`."""

    @property
    def projectors(self) -> list[nn.Module]:
        """Those parts of `vision_tower` that map into the decoder's space, and so train with the decoder."""
        return []

    @abstractmethod
    def encode(self, pixels: Tensor) -> Tensor:
        """Preprocessed frames to `(frames, rows * columns, levels, width)`. Level 0 is the decoder's input."""

    def positions(self, grid: Size) -> np.ndarray:
        """`(axes, tokens)` rotary positions of a grid that starts at 0. Text goes on from the largest, plus 1."""
        return np.arange(grid[0] * grid[1])[None]

    def decode(self, embeds: Tensor, positions: Tensor, **options: Any) -> Tensor:
        """Last-layer states for `embeds`, `(rows, tokens, levels, width)`, at `positions`, `(axes, rows, tokens)`."""
        inputs = compact(embeds[:, :, 0])
        return self.decoder(
            inputs_embeds=inputs, position_ids=positions.squeeze(0), use_cache=False, **options
        ).last_hidden_state

    @property
    def decoder(self) -> Any:
        return self.model.get_decoder()

    @property
    def width(self) -> int:
        return self.decoder.config.hidden_size

    def preprocess(self, frames: Tensor) -> Tensor:
        """`(frames, height, width, 3)` uint8 to normalised `(frames, 3, *frame_size)`, on the frames' device."""
        return (resize(frames, self.frame_size) - self.pixel_mean) / self.pixel_std

    def add_tokens(self, tokens: list[str]) -> list[int]:
        """Add control tokens. The table only ever grows, since some are padded beyond their tokenizer."""
        self.tokenizer.add_tokens(tokens, special_tokens=True)
        if len(self.tokenizer) > self.model.get_input_embeddings().num_embeddings:
            self.model.resize_token_embeddings(len(self.tokenizer), mean_resizing=False)
        return self.tokenizer.convert_tokens_to_ids(tokens)


def compact(states: Tensor) -> Tensor:
    """The first block's input, laid out as every later one's is, so that one compiled block serves them all."""
    return states.clone(memory_format=torch.contiguous_format)


def resize(frames: Tensor, size: Size) -> Tensor:
    """`(frames, height, width, 3)` uint8 to `(frames, 3, *size)` in 0 to 255, bicubic as in the stock processors."""
    images = frames.permute(0, 3, 1, 2)
    if images.shape[2:] == size:
        return images
    if images.device.type == "cpu":
        return F.interpolate(images, size, mode="bicubic", antialias=True)
    return F.interpolate(images.float(), size, mode="bicubic", antialias=True).round().clamp(0, 255)


def grid_of_cells(frame_size: Size, cell: int) -> Size:
    if any(side < cell or side % cell for side in frame_size):
        raise InputError(f"frame_size {list(frame_size)}: this backbone takes multiples of {cell} pixels.")
    return frame_size[0] // cell, frame_size[1] // cell
