"""YAML files that build on one another, with `a.b: 1` and `a: {b: 1}` meaning the same."""

from collections.abc import Iterable, Iterator, Mapping
from difflib import get_close_matches
from importlib.resources import files
from itertools import count
from pathlib import Path
from typing import Any

import yaml

from geoscaffold.errors import InputError
from geoscaffold.files import read_text

MAX_BYTES = 2**20
MAX_VALUES = 100_000  # once aliases are expanded

Tree = dict[str, Any]


def locate(path: str | Path) -> Path:
    """`configs/NAME.yaml` means the installed copy wherever there is no such file."""
    path = Path(path)
    installed = _holder() / path
    return installed if path.parts[:1] == ("configs",) and not path.exists() and installed.is_file() else path


def existing(path: str | Path) -> Path:
    """`locate`, or else an error with the nearest name in that folder or among the installed configs."""
    if (found := locate(path)).exists():
        return found
    package = _holder()
    installed = [config.relative_to(package) for config in (package / "configs").rglob("*.yaml")]
    near = get_close_matches(str(found), map(str, [*installed, *found.parent.glob("*.y*ml")]), n=1, cutoff=0.75)
    raise InputError(f"{path}: no such file.{''.join(f' Did you mean {name}?' for name in near)}")


def _holder() -> Path:
    """The folder in which the installed `configs` lies."""
    return Path(str(files("geoscaffold.configs"))).parent


def read_yaml(path: Path) -> Tree:
    tree = _parse(read_text(path, MAX_BYTES), str(path))
    if not isinstance(tree, dict):
        raise InputError(f"{path}: expected a YAML mapping of settings.")
    return tree


def read_extended(path: Path, inside: tuple[Path, ...] = ()) -> Tree:
    """A file merged over those that it `extends`, which are named from its own folder or as `configs/...`."""
    if path.resolve() in inside:
        raise InputError(f"{path}: extends itself.")
    tree = read_yaml(path)
    names = map(str, listed(tree.pop("extends", None)))
    bases = [path.parent / name if (path.parent / name).exists() else locate(name) for name in names]
    return merge(*(read_extended(base, (*inside, path.resolve())) for base in bases), tree)


def assignment(text: str) -> Tree:
    """`a.b=VALUE` from the command line, where the value is YAML."""
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise InputError(f"--set takes KEY=VALUE, such as train.trainer.max_steps=500, not {text!r}.")
    return _nested(key, _parse(value, f"--set {key}"))


def merge(*trees: Mapping[str, Any]) -> Tree:
    """Later trees win. Mappings merge key by key; anything else is replaced whole."""
    merged: Tree = {}
    for tree in trees:
        for key, value in tree.items():
            both = isinstance(value, dict) and isinstance(merged.get(key), dict)
            merged[key] = merge(merged[key], value) if both else value
    return merged


def flatten(tree: Mapping[str, Any]) -> Tree:
    """Dotted names as `fit` takes them, which need no `init_args`."""
    flat: Tree = {}
    for key, value in tree.items():
        if isinstance(value, dict) and value:
            prefix = "" if key == "init_args" else f"{key}."
            flat |= {prefix + name: leaf for name, leaf in flatten(value).items()}
        else:
            flat[key] = value
    return flat


def listed(value: Any) -> list[Any]:
    return [] if value is None else value if isinstance(value, list) else [value]


class _Loader(yaml.SafeLoader):
    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode) and key.value != "<<"):
            if key.value in seen:  # YAML would drop all that the first one sets
                raise ValueError(f"{key.value!r} is given a second time, on line {key.start_mark.line + 1}")
            seen.add(key.value)
            key.tag = "tag:yaml.org,2002:str"  # a variant may be called `off` or `010`
        return node


def _parse(text: str, where: str) -> Any:
    try:
        return _expand(yaml.load(text, _Loader), count())
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        cause = " ".join(str(error).replace('in "<unicode string>", ', "on ").split())
        raise InputError(f"{where}: cannot be read as YAML ({cause}).") from None


def _expand(value: Any, seen: Iterator[int]) -> Any:
    if next(seen) > MAX_VALUES:
        raise ValueError(f"it holds more than the limit of {MAX_VALUES:,} values")
    if isinstance(value, dict):
        parts: Iterable[Tree] = (_nested(str(key), _expand(inner, seen)) for key, inner in value.items())
        return merge(*parts)
    if isinstance(value, list):
        return [_expand(inner, seen) for inner in value]
    if isinstance(value, bool | int | float | None):
        return value
    # Text, or what YAML takes for a date. An emoji that is escaped as in JSON arrives as two halves.
    return str(value).encode("utf-16", "surrogatepass").decode("utf-16")


def _nested(key: str, value: Any) -> Tree:
    for part in reversed(key.split(".")):
        value = {part: value}
    return value
