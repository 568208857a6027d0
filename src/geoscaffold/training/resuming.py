"""What a checkpoint knows of its run, so that it resumes only that run, in whichever folder it lies."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from geoscaffold.digests import Content
from geoscaffold.errors import InputError
from geoscaffold.provenance import Provenance, named
from geoscaffold.training.checkpoints import HEADER

INPUTS = "inputs"  # the key under which a checkpoint keeps their digests


def refuse_another_run(path: str | Path, stored: Mapping[str, Any], ours: Mapping[str, Any], data: Any) -> None:
    """`ours` is what this run would store. Its data may have moved since, and so goes by its order."""
    now, earlier = _described(ours, data), _described(stored, data)
    if changed := now.differences(earlier.record()):
        changed = ["stage"] if "stage" in changed else changed
        raise InputError(
            f"{path}: was trained with different {named(changed)}, so it cannot be resumed with these. "
            "To start a new run from its weights, use model.init_from."
        )


def _described(checkpoint: Mapping[str, Any], data: Any) -> Provenance:
    header, place = checkpoint[HEADER], checkpoint.get(type(data).__qualname__, {})
    settings = {"stage": header["kind"], **header["structure"], "optimizer": header["optimizer"]}
    texts = zip(data.sources, place.get("contents", []), strict=False)
    digests = {f"text, actions or labels in {source.path}": digest for source, digest in texts}
    digests |= checkpoint.get(INPUTS, {})
    inputs = {name: Content(digest, 0) for name, digest in digests.items()}
    return Provenance(settings | {"samples in an epoch": place.get("shares")}, inputs)
