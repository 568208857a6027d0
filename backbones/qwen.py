"""What Qwen2.5-VL and Qwen3-VL share: ChatML, merged patches and M-RoPE."""

from abc import abstractmethod
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AttentionInterface, vision_utils

from geoscaffold.backbones.base import Backbone, Chat, Size, grid_of_cells

CHATML = {"user": "\n<|im_start|>user\n", "assistant": "<|im_end|>\n<|im_start|>assistant\n", "end": "<|im_end|>"}
WITH_SYSTEM_LINE = "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n<|im_start|>user\n"
MARKERS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
# The towers hand all frames to one attention call only if its name holds "flash". Otherwise they loop over frames.
FRAME_ATTENTION = "geoscaffold_frames_as_flash"


def qwen_chat(begin: str) -> Chat:
    return Chat(
        begin, **CHATML, frame_token="<|image_pad|>", frame_open="<|vision_start|>", frame_close="<|vision_end|>"
    )


class QwenVL(Backbone):
    special_tokens = ("<|im_start|>", "<|im_end|>", *MARKERS.values())

    def __init__(self, model: Any, tokenizer: Any, frame_size: Size | None = None) -> None:
        super().__init__(model, tokenizer, frame_size)
        self._layouts: dict[tuple[int, torch.device], dict[str, Any]] = {}
        tower = model.model.visual
        tower.config._attn_implementation = FRAME_ATTENTION
        tower.patch_embed.forward = MethodType(_embed_patches, tower.patch_embed)

    @classmethod
    def _small_config(cls, text: dict[str, Any], vision: dict[str, Any], ids: dict[str, int], **rope: Any) -> Any:
        vision = dict(vision, out_hidden_size=text["hidden_size"])
        vision["depth"], vision["num_heads"] = vision.pop("num_hidden_layers"), vision.pop("num_attention_heads")
        return cls.model_class.config_class(
            text_config=text | {"rope_parameters": text["rope_parameters"] | rope},
            vision_config=vision,
            tie_word_embeddings=True,
            **{name: ids[token] for name, token in MARKERS.items()},
        )

    @property
    def vision_tower(self) -> Any:
        return self.model.model.visual

    @property
    def projectors(self) -> list[nn.Module]:
        return [module for name, module in self.vision_tower.named_children() if "merger" in name]

    def default_frame_size(self) -> Size:
        """196 tokens for the published models, and 12 for the small ones."""
        cell = self.vision_tower.patch_size * self.vision_tower.spatial_merge_size
        return (14 * cell, 14 * cell) if cell > 16 else (3 * cell, 4 * cell)

    def grid_of(self, frame_size: Size) -> Size:
        return grid_of_cells(frame_size, self.vision_tower.patch_size * self.vision_tower.spatial_merge_size)

    def positions(self, grid: Size) -> np.ndarray:
        return np.indices((1, *grid)).reshape(3, -1)

    def preprocess(self, frames: Tensor) -> Tensor:
        """`(frames, patches, values)`, with the patches of each merged cell side by side."""
        config = self.vision_tower.config
        side, merge, (rows, columns) = config.patch_size, config.spatial_merge_size, self.grid
        cells = super().preprocess(frames).reshape(len(frames), 3, 1, rows, merge, side, columns, merge, side)
        cells = cells.expand(-1, -1, config.temporal_patch_size, -1, -1, -1, -1, -1, -1)
        return cells.permute(0, 3, 6, 4, 7, 1, 2, 5, 8).reshape(len(frames), rows * columns * merge**2, -1)

    def encode(self, pixels: Tensor) -> Tensor:
        output = self.vision_tower(pixels.flatten(0, 1), **self._layout(len(pixels), pixels.device))
        levels = [output.pooler_output, *getattr(output, "deepstack_features", [])]
        return torch.stack(levels, dim=1).unflatten(0, (len(pixels), -1))

    def _layout(self, frames: int, device: torch.device) -> dict[str, Any]:
        """The index tensors that the tower would otherwise rebuild on the host at every call."""
        key, merge = (frames, device), self.vision_tower.spatial_merge_size
        if key not in self._layouts:
            rows, columns = (side * merge for side in self.grid)
            with torch.inference_mode(False):  # training reuses what validation has cached
                grid = torch.tensor([[frames, rows, columns]])
                layout = {
                    "grid_thw": grid,
                    "position_ids": vision_utils.get_vision_position_ids(grid, merge),
                    "cu_seqlens": vision_utils.get_vision_cu_seqlens(grid),
                    "max_seqlen": rows * columns,
                    "patches": rows * columns,
                } | self._family_layout(grid)
                self._layouts[key] = {k: v.to(device) if isinstance(v, Tensor) else v for k, v in layout.items()}
        return self._layouts[key]

    @abstractmethod
    def _family_layout(self, grid: Tensor) -> dict[str, Any]: ...


def _embed_patches(module: Any, patches: Tensor) -> Tensor:
    """The tower's convolution covers a whole patch, so it is a matrix product, which is much faster."""
    return F.linear(patches.to(module.proj.weight.dtype), module.proj.weight.flatten(1), module.proj.bias)


def _attend_within_frames(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    cu_seq_lens_q: Tensor,
    max_length_q: int,
    patches: int,
    **_: Any,
) -> tuple[Tensor, None]:
    """Frames have one size, so they form a batch. Qwen2.5-VL's windows inside a frame become a mask."""
    query, key, value = (part[0].unflatten(1, (-1, patches)).transpose(0, 1) for part in (query, key, value))
    mask = None
    if max_length_q < patches:
        window = (torch.arange(patches, device=query.device)[:, None] >= cu_seq_lens_q).sum(1)
        mask = window[:, None] == window
    return F.scaled_dot_product_attention(query, key, value, mask).transpose(1, 2), None


AttentionInterface.register(FRAME_ATTENTION, _attend_within_frames)
