"""What a checkpoint knows of its run, so that it resumes only that run, in whichever folder it lies."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from geoscaffold.digests import Content
from geoscaffold.errors import InputError
from geoscaffold.provenance import Provenance, named
from geoscaffold.training.checkpoints import HEADER
from geoscaffold.training.identity import Origin

ORIGIN = "origin"  # the key under which a checkpoint keeps its run's


def refuse_another_run(
    path: str | Path, stored: Mapping[str, Any], ours: Mapping[str, Any], data: Any, origin: Origin
) -> None:
    """`ours` is what this run would store. What only one of the two knows of its origin does not count."""
    known = origin.settings.keys() & stored.get(ORIGIN, {}).get("settings", {}).keys()

    def described(checkpoint: Mapping[str, Any]) -> Provenance:
        header, place = checkpoint[HEADER], checkpoint.get(type(data).__qualname__, {})
        settings = {"stage": header["kind"], **header["structure"], "optimizer": header["optimizer"]}
        settings |= {name: checkpoint[ORIGIN]["settings"][name] for name in known}
        texts = zip(data.sources, place.get("contents", []), strict=False)
        digests = {f"text, actions or labels in {source.path}": digest for source, digest in texts}
        roles = checkpoint.get(ORIGIN, {}).get("inputs", {})
        digests |= {name: roles[role] for role, name in origin.roles.items() if role in roles}
        inputs = {name: Content(digest, 0) for name, digest in digests.items()}
        return Provenance(settings | {"samples in an epoch": place.get("shares")}, inputs)

    if changed := described(ours).differences(described(stored).record()):
        typed = [name for name in changed if name in known]  # the rest mostly follows from these
        changed = ["stage"] if "stage" in changed else typed or changed
        raise InputError(
            f"{path}: was trained with different {named(changed)}, so it cannot be resumed with these. "
            "To start a new run from its weights, use model.init_from."
        )
