"""All that decides a result, and the one comparison that says whether an earlier result is the same."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, is_dataclass
from typing import Any

from geoscaffold.digests import Content

SAME_TIME = 1.0  # seconds; archives round dates, and copies give them in any order
NAMED = 5  # differences in one message


@dataclass(frozen=True)
class Provenance:
    """`inputs` are named as users should read them. `defaults` may be nested as the `settings` are."""

    settings: Mapping[str, Any] = field(default_factory=dict)
    inputs: Mapping[str, Content] = field(default_factory=dict)
    defaults: Mapping[str, Any] = field(default_factory=dict)

    def record(self) -> dict[str, Any]:
        digests = {name: content.digest for name, content in self.inputs.items()}
        return {"settings": _plain(self.settings), "inputs": digests}

    def differences(self, record: Mapping[str, Any], made: float | None = None) -> list[str]:
        """The settings, by dotted name, and the inputs in which this differs from an earlier `record`.

        A setting that the record lacks is newer than it, and counts unless it is at its default. An input that the
        record lacks counts only if it was modified after the time at which that result was `made`, if that is given.
        """
        changed = list(_differences(record.get("settings", {}), _plain(self.settings), _plain(self.defaults), ()))
        for name, content in self.inputs.items():
            if digest := record.get("inputs", {}).get(name):
                changed += [name] * (digest != content.digest)
            elif made is not None and is_later(content.modified, made):
                changed.append(name)
        return changed


def is_later(modified: float, made: float) -> bool:
    """All that a result without a digest of an input can tell of it."""
    return modified > made + SAME_TIME


def named(differences: list[str]) -> str:
    more = len(differences) - NAMED
    return ", ".join(differences[:NAMED]) + f" and {more:,} more" * (more > 0)


def _differences(earlier: Any, now: Any, default: Any, name: tuple[str, ...]) -> Iterator[str]:
    if isinstance(earlier, dict) and isinstance(now, dict):
        for key in sorted(earlier | now):
            usual = default.get(key) if isinstance(default, dict) else None
            yield from _differences(earlier.get(key, usual), now.get(key), usual, (*name, key))
    elif isinstance(earlier, list) and isinstance(now, list) and len(earlier) == len(now):
        if any(any(_differences(*pair, default, name)) for pair in zip(earlier, now, strict=True)):
            yield ".".join(name)
    elif earlier != now:
        yield ".".join(name)


def _plain(value: Any) -> Any:
    """As it reads back from JSON."""
    return json.loads(json.dumps(value, default=lambda other: asdict(other) if is_dataclass(other) else str(other)))  # type: ignore[arg-type]
