"""Qwen2.5-VL. Most layers of its tower attend within windows."""

from typing import Any

from torch import Tensor
from transformers import PreTrainedConfig, Qwen2_5_VLForConditionalGeneration, vision_utils

from geoscaffold.backbones.qwen import WITH_SYSTEM_LINE, QwenVL, qwen_chat


class Qwen25VL(QwenVL):
    model_class = Qwen2_5_VLForConditionalGeneration
    published = "Qwen/Qwen2.5-VL-3B-Instruct"
    chat = qwen_chat(WITH_SYSTEM_LINE)
    mean = (0.48145466, 0.4578275, 0.40821073)
    std = (0.26862954, 0.26130258, 0.27577711)

    @classmethod
    def small_config(cls, text: dict[str, Any], vision: dict[str, Any], ids: dict[str, int]) -> PreTrainedConfig:
        vision = vision | {"window_size": 32, "fullatt_block_indexes": [1]}
        return cls._small_config(text, vision, ids, mrope_section=[6, 5, 5])

    def _family_layout(self, grid: Tensor) -> dict[str, Any]:
        tower = self.vision_tower
        order, edges = vision_utils.get_vision_window_index(
            grid,
            spatial_merge_size=tower.spatial_merge_size,
            window_size=tower.window_size,
            patch_size=tower.patch_size,
        )
        return {"window_index": order, "cu_window_seqlens": edges, "max_window_seqlen": int(edges.diff().max())}
