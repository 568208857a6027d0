"""The published models' sizes, with random weights: speed does not depend on their values."""

from typing import Any

import torch

from benchmarks.bench import DEVICE, GPU, Bench
from geoscaffold.backbones.base import Backbone
from geoscaffold.backbones.loading import family_of, published_sizes, untrained

FAMILIES = ("qwen3-vl", "qwen2.5-vl", "llava-video", "smolvlm")
NARROW = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}


def config_of(name: str, bench: Bench) -> Any:
    config = published_sizes()[family_of(name).published]
    text, vision = config["text_config"], config["vision_config"]
    qwen = "depth" in vision
    if bench.narrow or bench.shallow:
        text["num_hidden_layers"] = vision["depth" if qwen else "num_hidden_layers"] = 2
        vision |= {key: [1] for key in vision if key.endswith("_indexes")}
    if bench.narrow:  # frames and windows keep their tokens
        text |= NARROW | {"vocab_size": 4096} | ({"head_dim": 32} if "head_dim" in text else {})
        vision |= {"hidden_size": 32, "intermediate_size": 64, "num_heads" if qwen else "num_attention_heads": 2}
        if qwen:
            text["rope_parameters"]["mrope_section"], vision["out_hidden_size"] = [6, 5, 5], 64
    for number, marker in enumerate(("image", "video", "vision_start", "vision_end")[: 4 if qwen else 2]):
        config[f"{marker}_token_id"] = number + 10
    return family_of(name).model_class.config_class.from_dict(config)


def random_model(name: str, bench: Bench) -> Any:
    with DEVICE:
        dtype = torch.bfloat16 if GPU else torch.float32
        return family_of(name).model_class._from_config(config_of(name, bench), dtype=dtype)


def random_backbone(name: str, bench: Bench) -> Backbone:
    with DEVICE:
        return untrained(family_of(name), config_of(name, bench), None, torch.bfloat16 if GPU else torch.float32)
