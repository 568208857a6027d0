"""Says which extra to install when a library is missing."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from geoscaffold.errors import InputError


@contextmanager
def naming_extras(what: str, houses_suffice: bool = False) -> Iterator[None]:
    """Turn a failed import of an optional dependency into advice. Most of what simulates needs all of `train`."""
    try:
        yield
    except ModuleNotFoundError as error:
        from importlib.metadata import requires

        library = (error.name or "").partition(".")[0]
        found = (re.match(r"([\w-]+).*extra == .(\w+)", line) for line in requires("geoscaffold") or [])
        owner = {match[1]: match[2] for match in found if match and match[1] != "geoscaffold"}.get(library)
        if owner in (None, "dev"):
            raise
        extra = "train" if owner == "houses" and not houses_suffice else owner
        raise InputError(
            f"{what} needs {library}, which the deployment install leaves out. "
            f"Install geoscaffold[{extra}]: in a clone, run `pip install '.[{extra}]'`."
        ) from None
