"""The export folder: a stock transformers model, the methods' few weights, and `geoscaffold.json`."""

import json
import re
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.errors import EntryNotFoundError
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from geoscaffold.backbones.base import Backbone
from geoscaffold.backbones.loading import family_of, pretrained, rebuild
from geoscaffold.errors import InputError
from geoscaffold.files import check_format, matching, read_json, read_text, sha256, write_json, write_text
from geoscaffold.policy import Policy, PolicySettings

KIND, VERSION = "export", 1
HEADER, METHOD_WEIGHTS = "geoscaffold.json", "methods.safetensors"
QUANTISED_WEIGHTS = "quantised.safetensors"  # in place of the model's own files
TRAINED_ON = "trained_on.safetensors"  # hashes of the episodes, scenes and questions in its training
CHECKSUMS = "sha256sums.txt"  # of the weight files, as `sha256sum` writes them
UNFINISHED = ".unfinished"  # there while an export's files are being replaced
FILES = (  # the header first; anything else in the folder but the card is its user's
    *(HEADER, CHECKSUMS, METHOD_WEIGHTS, QUANTISED_WEIGHTS, TRAINED_ON, "config.json", "generation_config.json"),
    *("model.safetensors", "model-?????-of-?????.safetensors", "model.safetensors.index.json"),
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json", "merges.txt"),
    *("added_tokens.json", "special_tokens_map.json", "chat_template.jinja", "additional_chat_templates"),
)
TEXT_SUFFIXES = (".json", ".txt", ".jinja")
# With these in its config, transformers would fetch kernels from the hub or load further weights and libraries.
CODE_KEYS = re.compile(r'"(\w*_implementation\w*|quantization_config|transformers_weights)": (?!true|false|null)')


def own_files(folder: Path, *suffixes: str) -> list[Path]:
    return sorted(path for path in matching(folder, FILES) if path.suffix in suffixes)


def save_policy(policy: Policy, folder: Path, provenance: dict[str, Any]) -> None:
    for method in policy.methods.values():
        method.fold_into(policy.backbone)
    policy.backbone.model.save_pretrained(folder)
    policy.backbone.tokenizer.save_pretrained(folder)
    if weights := policy.methods.state_dict():
        save_file(weights, folder / METHOD_WEIGHTS)
    write_checksums(folder)
    write_json(folder / HEADER, {"kind": KIND, "version": VERSION, **policy.settings.to_dict(), **provenance})


def write_checksums(folder: Path) -> None:
    write_text(folder / CHECKSUMS, "".join(f"{digest}  {name}\n" for name, digest in _checksums(folder).items()))


def damaged_weights(folder: Path) -> list[str]:
    """A sentence for each weight file that is not as it was exported, if the export has checksums."""
    if not (folder / CHECKSUMS).is_file():
        return []
    lines = (line.strip().partition("  ") for line in read_text(folder / CHECKSUMS).splitlines())
    stored, found = {name: digest for digest, _, name in lines if digest}, _checksums(folder)
    if not stored:
        return [f"{folder / CHECKSUMS}: is empty."]
    return [
        f"{folder / name}: {'differs from' if name in found else 'is missing, but has'} its checksum in {CHECKSUMS}. "
        "Copy or export it again."
        for name, digest in stored.items()
        if found.get(name) != digest
    ]


def _checksums(folder: Path) -> dict[str, str]:
    return {path.name: sha256(path) for path in own_files(folder, ".safetensors")}


def read_header(folder: Path) -> dict[str, Any]:
    if not (folder / HEADER).is_file():
        if (folder / UNFINISHED).exists():
            raise InputError(f"{folder}: is an unfinished export. Run the command that began it again.")
        cause = f"it has no {HEADER}" if folder.is_dir() else "`geoscaffold export` makes one from a checkpoint"
        raise InputError(f"{folder}: is not an export; {cause}.")
    header = read_json(folder / HEADER)
    check_format(folder, header, KIND, VERSION)
    return header


def read_settings(folder: Path) -> PolicySettings:
    try:
        settings = PolicySettings.from_dict(read_header(folder))
    except (KeyError, TypeError) as error:
        raise InputError(f"{folder / HEADER}: a setting is missing or unknown ({error}).") from None
    refuse_code(folder / "config.json", read_json(folder / "config.json"))
    return settings


def refuse_code(path: Path, config: Any) -> None:
    if found := CODE_KEYS.search(json.dumps(config)):
        raise InputError(f"{path}: sets {found[1]}, which could load code. No export does.")


def locate(export: str | Path) -> Path:
    """The folder itself, or for a hub name its download."""
    if Path(export).exists():
        return Path(export)
    if Path(export).is_absolute() or len(Path(export).parts) != 2 or Path(export).parent.is_dir():
        raise InputError(f"{export}: no such folder.")
    patterns = [f"*{suffix}" for suffix in (".safetensors", *TEXT_SUFFIXES)]
    try:
        return Path(snapshot_download(str(export), allow_patterns=patterns))
    except (OSError, ValueError) as error:
        raise InputError(f"{export}: is neither a folder nor a hub name that can be fetched: {error}") from None


def file_of(model: str, name: str) -> Path | None:
    """One file of a model's folder or hub name, if it has it."""
    try:
        path = Path(model, name) if Path(model).exists() else Path(hf_hub_download(model, name))
    except (OSError, ValueError, EntryNotFoundError):
        return None
    return path if path.is_file() else None


def load_policy(export: str | Path, device: torch.device) -> Policy:
    """In evaluation mode: in fp32 on a CPU, and elsewhere in the precision in which it was stored."""
    folder = locate(export)
    settings, dtype = read_settings(folder), torch.float32 if device.type == "cpu" else None
    if "quantisation" in read_header(folder):
        backbone = _quantised(folder, settings, dtype)
    else:
        backbone = pretrained(family_of(settings.backbone), str(folder), settings.frame_size, dtype or "auto")
    policy = Policy(backbone, settings)
    if policy.methods.state_dict():
        try:
            policy.methods.load_state_dict(load_file(folder / METHOD_WEIGHTS))
        except (OSError, SafetensorError, RuntimeError) as error:
            raise InputError(f"{folder / METHOD_WEIGHTS}: cannot be loaded ({error}).") from None
    return policy.to(device).eval().requires_grad_(False)


def _quantised(folder: Path, settings: PolicySettings, dtype: torch.dtype | None) -> Backbone:
    from geoscaffold import quantisation

    texts = {path.name: read_text(path) for path in folder.iterdir() if _is_text(path)}
    try:
        dtype = dtype or getattr(torch, read_json(folder / "config.json")["dtype"])
        backbone = rebuild(family_of(settings.backbone), texts, settings.frame_size, dtype)
        quantisation.load(backbone, folder / QUANTISED_WEIGHTS, dtype)
    except (OSError, SafetensorError, RuntimeError, ValueError, KeyError, AttributeError) as error:
        raise InputError(f"{folder}: the quantised model cannot be loaded ({error}).") from None
    return backbone


def _is_text(path: Path) -> bool:
    return path.suffix in TEXT_SUFFIXES and not path.name.startswith(".")
