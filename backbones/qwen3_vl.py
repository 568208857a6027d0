"""Qwen3-VL. DeepStack adds features from inner layers of the tower to the decoder's first layers."""

from typing import Any

from torch import Tensor
from transformers import PreTrainedConfig, Qwen3VLForConditionalGeneration, vision_utils

from geoscaffold.backbones.base import Size
from geoscaffold.backbones.qwen import QwenVL, qwen_chat


class Qwen3VL(QwenVL):
    model_class = Qwen3VLForConditionalGeneration
    published = "Qwen/Qwen3-VL-4B-Instruct"
    chat = qwen_chat("<|im_start|>user\n")

    def __init__(self, model: Any, tokenizer: Any, frame_size: Size | None = None) -> None:
        super().__init__(model, tokenizer, frame_size)
        self.decoder._deepstack_process = _add_level

    @classmethod
    def small_config(cls, text: dict[str, Any], vision: dict[str, Any], ids: dict[str, int]) -> PreTrainedConfig:
        text = text | {"head_dim": text["hidden_size"] // text["num_attention_heads"]}
        vision = vision | {"deepstack_visual_indexes": [0], "num_position_embeddings": 64}
        return cls._small_config(text, vision, ids, mrope_section=[6, 5, 5], mrope_interleaved=True)

    def decode(self, embeds: Tensor, positions: Tensor, **options: Any) -> Tensor:
        return super().decode(embeds, positions, deepstack_visual_embeds=embeds.unbind(2)[1:], **options)

    def _family_layout(self, grid: Tensor) -> dict[str, Any]:
        tower = self.vision_tower
        indices, weights = vision_utils.get_vision_interpolation_indices_and_weights(
            grid,
            num_grid_per_side=tower.num_grid_per_side,
            mode=tower.interpolation_mode,
            align_corners=tower.interpolation_align_corners,
            spatial_merge_size=tower.spatial_merge_size,
        )
        return {"interp_indices": indices, "interp_weights": weights}


def _add_level(states: Tensor, _: None, level: Tensor) -> Tensor:
    """Our levels are zero outside frames, so a plain sum replaces a masked one, whose shape depends on the data."""
    return states + level
