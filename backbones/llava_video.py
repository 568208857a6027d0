"""LLaVA-Video, as transformers' LLaVA-OneVision. Frames are pooled bilinearly and have no newline tokens."""

import math
from typing import Any

from torch import Tensor, nn
from transformers import (
    LlavaOnevisionConfig,
    LlavaOnevisionForConditionalGeneration,
    PreTrainedConfig,
    Qwen2Config,
    SiglipVisionConfig,
)

from geoscaffold.backbones.base import Backbone, Chat, Size
from geoscaffold.backbones.qwen import CHATML, WITH_SYSTEM_LINE
from geoscaffold.errors import InputError

ORIGINAL_KEYS = {
    r"^model\.vision_tower\.vision_tower\.vision_model\.": "model.vision_tower.",
    r"^model\.mm_projector\.0\.": "model.multi_modal_projector.linear_1.",
    r"^model\.mm_projector\.2\.": "model.multi_modal_projector.linear_2.",
    r"^model\.embed_tokens\.": "model.language_model.embed_tokens.",
    r"^model\.layers\.": "model.language_model.layers.",
    r"^model\.norm\.": "model.language_model.norm.",
}


class LlavaVideo(Backbone):
    model_class = LlavaOnevisionForConditionalGeneration
    published = "lmms-lab/LLaVA-Video-7B-Qwen2"
    chat = Chat(WITH_SYSTEM_LINE, **CHATML, frame_token="<video>")
    special_tokens = ("<|im_start|>", "<|im_end|>", "<image>", "<video>")

    def __init__(self, model: Any, tokenizer: Any, frame_size: Size | None = None) -> None:
        super().__init__(model, tokenizer, frame_size)
        if (model.config.vision_feature_layer, model.config.vision_feature_select_strategy) != (-1, "full"):
            raise InputError("This is not LLaVA-Video, which reads every patch of its tower's last layer.")
        # The original tokenizer has neither marker.
        model.config.image_token_id, model.config.video_token_id = self.add_tokens(["<image>", "<video>"])
        for unused in (model.model.image_newline, model.model.vision_tower.post_layernorm):
            unused.requires_grad_(False)  # DDP would wait for their gradients

    @classmethod
    def small_config(cls, text: dict[str, Any], vision: dict[str, Any], ids: dict[str, int]) -> PreTrainedConfig:
        return _config(text, vision | {"image_size": 64})

    @classmethod
    def loading_options(cls, source: str, config: dict[str, Any]) -> dict[str, Any]:
        if "mm_vision_tower" not in config:
            return super().loading_options(source, config)
        # The lmms-lab layout: a Qwen2 config that names its SigLIP tower, of which it keeps all but the last layer.
        text = {key: value for key, value in config.items() if key in Qwen2Config().to_dict() or key == "rope_theta"}
        vision = SiglipVisionConfig.from_pretrained(config["mm_vision_tower"]).to_dict()
        vision["num_hidden_layers"] -= 1
        return {"config": _config(text | {"architectures": None}, vision), "key_mapping": ORIGINAL_KEYS}

    @property
    def vision_tower(self) -> nn.Module:
        return self.model.model.vision_tower

    def default_frame_size(self) -> Size:
        side = self.model.config.vision_config.image_size
        return side, side

    def grid_of(self, frame_size: Size) -> Size:
        if frame_size != self.default_frame_size():
            raise InputError(f"frame_size {list(frame_size)}: this tower takes only {list(self.default_frame_size())}.")
        side = math.ceil(frame_size[0] // self.model.config.vision_config.patch_size / 2)
        return side, side

    def encode(self, pixels: Tensor) -> Tensor:
        """The video path, less its closing newline and the hooks that collect layers, which break compiled blocks."""
        inner = self.model.model
        patches = inner.vision_tower.embeddings(pixels.to(inner.dtype))
        states = inner.vision_tower.encoder(inputs_embeds=patches).last_hidden_state
        return inner.apply_pooling(inner.multi_modal_projector(states))[:, :, None]


def _config(text: dict[str, Any], vision: dict[str, Any]) -> LlavaOnevisionConfig:
    return LlavaOnevisionConfig(
        text_config=text | {"model_type": "qwen2"},
        vision_config=vision | {"model_type": "siglip_vision_model", "vision_use_head": False},
        vision_feature_layer=-1,
        vision_feature_select_strategy="full",
        tie_word_embeddings=text.get("tie_word_embeddings", False),
    )
