"""The export folder: a stock transformers model, the methods' few weights, and `geoscaffold.json`."""

from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from geoscaffold.backbones.loading import family_of, pretrained
from geoscaffold.errors import InputError
from geoscaffold.files import check_format, read_json, write_json
from geoscaffold.policy import Policy, PolicySettings

KIND, VERSION = "export", 1
HEADER, METHOD_WEIGHTS = "geoscaffold.json", "methods.safetensors"


def save_policy(policy: Policy, folder: Path, provenance: dict[str, Any]) -> None:
    for method in policy.methods.values():
        method.fold_into(policy.backbone)
    policy.backbone.model.save_pretrained(folder)
    policy.backbone.tokenizer.save_pretrained(folder)
    if weights := policy.methods.state_dict():
        save_file(weights, folder / METHOD_WEIGHTS)
    write_json(folder / HEADER, {"kind": KIND, "version": VERSION, **policy.settings.to_dict(), **provenance})


def read_header(folder: Path) -> dict[str, Any]:
    if not (folder / HEADER).is_file():
        cause = f"it has no {HEADER}" if folder.is_dir() else "`geoscaffold export` makes one from a checkpoint"
        raise InputError(f"{folder}: is not an export; {cause}.")
    header = read_json(folder / HEADER)
    check_format(folder, header, KIND, VERSION)
    return header


def locate(export: str | Path) -> Path:
    """The folder itself, or for a hub name its download."""
    if Path(export).exists():
        return Path(export)
    if Path(export).is_absolute() or len(Path(export).parts) != 2 or Path(export).parent.is_dir():
        raise InputError(f"{export}: no such folder.")
    try:
        return Path(snapshot_download(str(export), allow_patterns=["*.json", "*.safetensors", "*.txt", "*.jinja"]))
    except (OSError, ValueError) as error:
        raise InputError(f"{export}: is neither a folder nor a hub name that can be fetched: {error}") from None


def load_policy(export: str | Path, device: torch.device) -> Policy:
    """In evaluation mode: in fp32 on a CPU, and elsewhere in the precision in which it was stored."""
    folder = locate(export)
    try:
        settings = PolicySettings.from_dict(read_header(folder))
    except (KeyError, TypeError) as error:
        raise InputError(f"{folder / HEADER}: a setting is missing or unknown ({error}).") from None
    dtype = torch.float32 if device.type == "cpu" else "auto"
    policy = Policy(pretrained(family_of(settings.backbone), str(folder), settings.frame_size, dtype), settings)
    if policy.methods.state_dict():
        try:
            policy.methods.load_state_dict(load_file(folder / METHOD_WEIGHTS))
        except (OSError, SafetensorError, RuntimeError) as error:
            raise InputError(f"{folder / METHOD_WEIGHTS}: cannot be loaded ({error}).") from None
    return policy.to(device).eval().requires_grad_(False)
