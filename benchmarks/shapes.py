"""The published models' sizes, with random weights: speed does not depend on their values."""

from copy import deepcopy
from typing import Any

import torch

from benchmarks.bench import DEVICE, GPU, Bench
from geoscaffold.backbones.base import Backbone
from geoscaffold.backbones.loading import BackboneSettings, family_of

_BUILD = BackboneSettings.build  # training cases replace it


def _text(width: int, inner: int, layers: int, heads: int, shared: int, words: int, **more: Any) -> dict[str, Any]:
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers, "vocab_size": words}
    return sizes | {"num_attention_heads": heads, "num_key_value_heads": shared} | more


def _siglip(width: int, inner: int, layers: int, heads: int, **more: Any) -> dict[str, Any]:
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers}
    return sizes | {"num_attention_heads": heads} | more


def _qwen(width: int, inner: int, layers: int, out: int, **more: Any) -> dict[str, Any]:
    sizes = {"hidden_size": width, "intermediate_size": inner, "depth": layers}
    return sizes | {"num_heads": 16, "out_hidden_size": out} | more


def _rope(*sections: int, **more: Any) -> dict[str, Any]:
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": list(sections), **more}}


CONFIGS: dict[str, dict[str, Any]] = {
    "qwen3-vl": {
        "text_config": _text(2560, 9728, 36, 32, 8, 151936, head_dim=128, **_rope(24, 20, 20, mrope_interleaved=True)),
        "vision_config": _qwen(1024, 4096, 24, 2560, patch_size=16, deepstack_visual_indexes=[5, 11, 17]),
        "tie_word_embeddings": True,
    },
    "qwen2.5-vl": {
        "text_config": _text(2048, 11008, 36, 16, 2, 151936, **_rope(16, 24, 24)),
        "vision_config": _qwen(1280, 3420, 32, 2048, patch_size=14, fullatt_block_indexes=[7, 15, 23, 31]),
        "tie_word_embeddings": True,
    },
    "llava-video": {
        "text_config": _text(3584, 18944, 28, 28, 4, 152064, model_type="qwen2"),
        "vision_config": _siglip(1152, 4304, 26, 16, image_size=384, patch_size=14, vision_use_head=False)
        | {"model_type": "siglip_vision_model"},
        "vision_feature_layer": -1,
        "vision_feature_select_strategy": "full",
        "tie_word_embeddings": False,
    },
    "smolvlm": {
        "text_config": _text(576, 1536, 30, 9, 3, 49280, model_type="llama", head_dim=64),
        "vision_config": _siglip(768, 3072, 12, 12, image_size=512, patch_size=16),
        "scale_factor": 4,
        "pad_token_id": None,
        "tie_word_embeddings": False,
    },
}


def config_of(name: str, bench: Bench) -> Any:
    config = deepcopy(CONFIGS[name])
    text, vision = config["text_config"], config["vision_config"]
    qwen = "depth" in vision
    if bench.narrow or bench.shallow:
        text["num_hidden_layers"] = vision["depth" if qwen else "num_hidden_layers"] = 2
        vision |= {key: [1] for key in vision if key.endswith("_indexes")}
    if bench.narrow:  # frames and windows keep their tokens
        text |= _text(64, 128, 2, 2, 1, 4096) | ({"head_dim": 32} if "head_dim" in text else {})
        vision |= {"hidden_size": 32, "intermediate_size": 64, "num_heads" if qwen else "num_attention_heads": 2}
        if qwen:
            text["rope_parameters"]["mrope_section"], vision["out_hidden_size"] = [6, 5, 5], 64
    for number, marker in enumerate(("image", "video", "vision_start", "vision_end")[: 4 if qwen else 2]):
        config[f"{marker}_token_id"] = number + 10
    return family_of(name).model_class.config_class(**config)


def random_model(name: str, bench: Bench) -> Any:
    with DEVICE:
        dtype = torch.bfloat16 if GPU else torch.float32
        return family_of(name).model_class._from_config(config_of(name, bench), dtype=dtype)


def random_backbone(name: str, bench: Bench) -> Backbone:
    tokenizer = _BUILD(BackboneSettings(name, "small")).tokenizer
    return family_of(name)(random_model(name, bench), tokenizer)
