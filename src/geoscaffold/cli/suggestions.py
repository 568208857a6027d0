"""The option that a user of `lightning fit` probably meant."""

import inspect
import re
from collections.abc import Iterable, Iterator
from dataclasses import is_dataclass
from difflib import get_close_matches
from typing import Any, get_args

# How jsonargparse reports an unknown option, on the command line and in a file.
REFUSAL = re.compile(r"unrecognized arguments: --([\w.-]+)|[Oo]ption '([\w.-]+)'")


def suggestion(message: str, options: Iterable[str], parts: dict[str, type]) -> str:
    """`options` are the parser's own. It learns those of the subclasses in `parts` only as it meets them."""
    if not (refused := REFUSAL.search(message)):
        return ""
    known = [*options, *(name for part, base in parts.items() for name in _options(part, base.__subclasses__()))]
    typed = (refused[1] or refused[2]).replace("init_args.", "").replace("-", "_")
    endings: dict[str, list[str]] = {}
    for name in dict.fromkeys(known):
        endings.setdefault(".".join(name.split(".")[-1 - typed.count(".") :]), []).append(f"--{name}")
    return "".join(f". Did you mean {' or '.join(endings[near])}?" for near in get_close_matches(typed, endings, n=1))


def _options(prefix: str, classes: Iterable[Any]) -> Iterator[str]:
    for parameter in (parameter for kind in classes for parameter in inspect.signature(kind).parameters.values()):
        yield f"{prefix}.{parameter.name}"
        yield from _options(f"{prefix}.{parameter.name}", _groups(parameter.annotation))


def _groups(annotation: Any) -> list[Any]:
    return [annotation] if is_dataclass(annotation) else [g for inner in get_args(annotation) for g in _groups(inner)]
