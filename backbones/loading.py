"""Building a backbone: from a hub name or folder, from scratch, or from the description kept in a checkpoint."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.resources import files
from json import JSONDecodeError
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import yaml
from safetensors import SafetensorError
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerFast
from transformers.initialization import no_init_weights

from geoscaffold.backbones.base import Backbone, Size
from geoscaffold.backbones.registry import DEFAULT_BACKBONE, lookup
from geoscaffold.errors import InputError, require_within

SMALL = "small"
HEAD_WIDTH = 32  # of the small models


@dataclass
class BackboneSettings:
    """Which Video-LLM to train.

    Args:
        name: A registered family, or a class path such as `package.module:Class`.
        weights: A hub name or folder; `small` for a small model from scratch; null for the family's published weights.
        frame_size: Height and width to which frames are resized; null for the family's own.
        width: Hidden width of a `small` model, a multiple of 64.
        layers: Decoder layers of a `small` model.
    """

    name: str = DEFAULT_BACKBONE
    weights: str | None = None
    frame_size: tuple[int, int] | None = None
    width: int | None = None
    layers: int | None = None

    def __post_init__(self) -> None:
        if self.weights != SMALL and (self.width or self.layers):
            raise InputError("backbone.width and backbone.layers apply only with `weights: small`.")
        if self.width is not None and (self.width < 64 or self.width % 64):
            raise InputError(f"backbone.width must be a multiple of 64, not {self.width}.")
        require_within("model.backbone", 1, math.inf, layers=self.layers)

    def build(self, dtype: torch.dtype = torch.float32) -> Backbone:
        family = family_of(self.name)
        if self.weights == SMALL:
            return _small(family, self.width or 128, self.layers or 3, self.frame_size, dtype)
        return pretrained(family, self.weights or family.published, self.frame_size, dtype)

    def outline(self, dtype: torch.dtype) -> Backbone:
        """The same layers on the meta device. It reads at most a config.json, and none for a published model."""
        family = family_of(self.name)
        with torch.device("meta"):
            if self.weights == SMALL:
                return self.build(dtype)
            return untrained(family, config_of(family, self.weights or family.published), self.frame_size, dtype)


def family_of(name: str) -> type[Backbone]:
    return lookup(name, Backbone)  # type: ignore[type-abstract]


def pretrained(family: type[Backbone], source: str, frame_size: Size | None, dtype: torch.dtype | str) -> Backbone:
    with _loading(source):
        options = family.loading_options(source, config := _stored_config(source))
        model, report = family.class_of(config.get("model_type")).from_pretrained(
            source, dtype=dtype, use_safetensors=True, output_loading_info=True, **options
        )
        tokenizer = AutoTokenizer.from_pretrained(source, config=model.config, trust_remote_code=False)
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"{source}: lacks {len(missing)} of the model's weights, such as {missing[0]}.")
    return family(model, tokenizer, frame_size)


def published_sizes() -> dict[str, Any]:
    """By hub name, what the family's config class takes to build a model of that size."""
    return yaml.safe_load(files(__package__).joinpath("published.yaml").read_text("utf-8"))


def config_of(family: type[Backbone], source: str) -> Any:
    sizes = published_sizes()
    if source in sizes and not Path(source).exists():
        config = sizes[source]
        family.loading_options(source, config)  # refuses another family's
        return _built(family, config)
    with _loading(source):
        config = _stored_config(source)
        return family.loading_options(source, config).get("config") or _built(family, config)


def _built(family: type[Backbone], config: dict[str, Any]) -> Any:
    return family.class_of(config.get("model_type")).config_class.from_dict(config)


def untrained(family: type[Backbone], config: Any, frame_size: Size | None, dtype: torch.dtype) -> Backbone:
    """With random weights, and the small models' tokenizer."""
    model = family.class_of(config.model_type)._from_config(config, dtype=dtype)
    return family(model, _small_tokenizer(family.special_tokens), frame_size)


def _stored_config(source: str) -> dict[str, Any]:
    config, _ = PreTrainedConfig.get_config_dict(source)
    if not config:
        raise OSError("it has no config.json")
    return config


@contextmanager
def _loading(source: str) -> Iterator[None]:
    try:
        yield
    except (OSError, JSONDecodeError, SafetensorError, RuntimeError) as error:
        raise InputError(f"{source}: cannot load a model from this folder or hub name: {error}") from None


def describe(backbone: Backbone) -> dict[str, str]:
    """The config and tokenizer files, so that a checkpoint opens without the folder that it was trained from."""
    with TemporaryDirectory() as folder:
        backbone.model.config.save_pretrained(folder)
        backbone.tokenizer.save_pretrained(folder)
        return {path.name: path.read_text("utf-8") for path in sorted(Path(folder).iterdir()) if path.is_file()}


def rebuild(family: type[Backbone], description: dict[str, str], frame_size: Size, dtype: torch.dtype) -> Backbone:
    """The backbone that `describe` saw, with weights still to be loaded."""
    with TemporaryDirectory() as folder:
        for name, text in description.items():
            Path(folder, Path(name).name).write_text(text, "utf-8")
        config = _built(family, _stored_config(folder))
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    with no_init_weights():
        model = family.class_of(config.model_type)._from_config(config, dtype=dtype)
    model.tie_weights()
    return family(model, tokenizer, frame_size)


def _small(family: type[Backbone], width: int, layers: int, frame_size: Size | None, dtype: torch.dtype) -> Backbone:
    tokenizer = _small_tokenizer(family.special_tokens)
    heads = width // HEAD_WIDTH
    text: dict[str, Any] = {
        "vocab_size": len(tokenizer),
        "hidden_size": width,
        "intermediate_size": 2 * width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": heads // 2,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1000.0},
        "initializer_range": 0.05,
        "bos_token_id": None,
        "pad_token_id": None,
        "eos_token_id": tokenizer.get_added_vocab()[family.chat.end],
    }
    vision = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    ids = tokenizer.get_added_vocab()
    config = family.small_config(text, vision | {"patch_size": 8, "initializer_range": 0.06}, ids)
    backbone = family(family.model_class._from_config(config, dtype=dtype), tokenizer, frame_size)
    _enlarge_embeddings(backbone)
    return backbone


def _enlarge_embeddings(backbone: Backbone) -> None:
    """At the stock scale the first blocks drown them, and sides and colour words take far longer to learn."""
    for module in backbone.vision_tower.modules():
        if isinstance(module, torch.nn.Embedding):
            torch.nn.init.normal_(module.weight)
    words = torch.nn.init.normal_(backbone.model.get_input_embeddings().weight, std=0.25)
    if words is backbone.model.get_output_embeddings().weight and hasattr(backbone.decoder, "norm"):
        torch.nn.init.constant_(backbone.decoder.norm.weight, 0.2)  # so that the logits start small


def _small_tokenizer(special_tokens: tuple[str, ...]) -> PreTrainedTokenizerFast:
    """One token for each word that the prompts and generated houses use; any other text is spelled in bytes."""
    lists = ["prompt_words.txt", "words.txt"]
    words = [word for name in lists for word in files(__package__).joinpath(name).read_text("utf-8").split()]
    forms = [form for word in words for form in (word, f"Ġ{word}", word.capitalize(), f"Ġ{word.capitalize()}")]
    vocabulary = dict.fromkeys(sorted(pre_tokenizers.ByteLevel.alphabet()) + forms)
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(vocabulary)}, [], ignore_merges=True))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(list(special_tokens))
    return PreTrainedTokenizerFast(tokenizer_object=backend)
