"""SmolVLM (Idefics3) and SmolVLM2, with each frame as one unsplit image. Its smallest weights run on a CPU."""

from typing import Any

import torch
from torch import Tensor
from transformers import Idefics3ForConditionalGeneration, PreTrainedConfig, SmolVLMForConditionalGeneration

from geoscaffold.backbones.base import Backbone, Chat, Size, compact, grid_of_cells
from geoscaffold.errors import InputError


class SmolVLM(Backbone):
    model_class = Idefics3ForConditionalGeneration
    published = "HuggingFaceTB/SmolVLM-256M-Instruct"
    chat = Chat(
        begin="<|im_start|>User:",
        user="\nUser:",
        assistant="<end_of_utterance>\nAssistant:",
        end="<end_of_utterance>",
        frame_token="<image>",
        frame_open="<fake_token_around_image><global-img>",
        frame_close="<fake_token_around_image>",
        gap=" ",
    )
    special_tokens = ("<|im_start|>", "<end_of_utterance>", "<image>", "<fake_token_around_image>", "<global-img>")

    @classmethod
    def class_of(cls, model_type: str | None) -> Any:
        return SmolVLMForConditionalGeneration if model_type == "smolvlm" else cls.model_class

    @classmethod
    def small_config(cls, text: dict[str, Any], vision: dict[str, Any], ids: dict[str, int]) -> PreTrainedConfig:
        config_class: Any = cls.model_class.config_class
        return config_class(
            text_config=text | {"model_type": "llama"},
            vision_config=vision | {"image_size": 64},
            scale_factor=2,
            image_token_id=ids["<image>"],
            pad_token_id=None,
            tie_word_embeddings=False,
        )

    @property
    def decoder(self) -> Any:
        return self.model.model.text_model

    @property
    def vision_tower(self) -> Any:
        return self.model.model.vision_model

    def default_frame_size(self) -> Size:
        side = self.model.config.vision_config.image_size
        return side, side

    def grid_of(self, frame_size: Size) -> Size:
        if frame_size[0] != frame_size[1]:
            raise InputError(f"frame_size {list(frame_size)}: this backbone takes square frames.")
        return grid_of_cells(frame_size, self.vision_tower.patch_size * self.model.config.scale_factor)

    def encode(self, pixels: Tensor) -> Tensor:
        """Goes around the stock code for padding, which drops an all-zero frame and may wait on the GPU."""
        tower, embeddings = self.vision_tower, self.vision_tower.embeddings
        side, trained = pixels.shape[-1] // tower.patch_size, embeddings.num_patches_per_side
        edges = torch.arange(1 / trained, 1.0, 1 / trained, device=pixels.device)
        cells = torch.bucketize(torch.arange(side, device=pixels.device) * (1 / side), edges, right=True)
        places = embeddings.position_embedding((cells[:, None] * trained + cells).flatten())
        patches = compact(embeddings.patch_embedding(pixels.to(tower.dtype)).flatten(2).transpose(1, 2) + places)
        states = tower.post_layernorm(tower.encoder(inputs_embeds=patches).last_hidden_state)
        return self.model.model.connector(states)[:, :, None]
