"""Scenes, known by the content of every file that a simulator reads for them."""

import json
import mmap
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

from geoscaffold.digests import Content, Files, combined, of_groups, remembered

URI = rb'"uri"\s*:\s*("(?!data:)(?:[^"\\]|\\.){1,4096}")'
# How each format names further files.
MENTIONS = {
    ".gltf": URI,
    ".glb": URI,
    ".obj": rb"mtllib[ \t]+([^\r\n]{1,4096})",
    ".mtl": rb"(?i)map_\w+[ \t]+([^\r\n]{1,4096})",
    ".ply": rb"(?i)comment[ \t]+texturefile[ \t]+([^\r\n]{1,4096})",
    ".dae": rb"<init_from>\s*(?:file://)?([^<]{1,4096})<",
}


def scene_contents(scenes: Path, names: Iterable[str], navmeshes: bool) -> dict[str, Content]:
    """Each scene with its buffers, materials and textures, and with `navmeshes` the one beside it."""
    paths = {name: scenes / name for name in names}
    files = {name: [path] for name, path in paths.items()}
    for name, mentioned in zip(paths, _mentioned(list(paths.values())), strict=True):
        materials = [path for path in mentioned if path.suffix.lower() == ".mtl"]
        files[name] += mentioned + [path for found in _mentioned(materials, paths[name].parent) for path in found]
        if navmeshes and (navmesh := paths[name].with_suffix(".navmesh")).is_file():
            files[name].append(navmesh)
    distinct = list(dict.fromkeys(path for group in files.values() for path in group))
    found = dict(zip(distinct, of_groups([path] for path in distinct), strict=True))
    return {f"scene {name}": combined(map(found.__getitem__, group)) for name, group in files.items()}


def _mentioned(files: Sequence[Path], *others: Path) -> list[list[Path]]:
    """For each file, those that it names. Loaders look beside it, in `others`, and for the last part of a name."""
    found = []
    for file, (text, _) in zip(files, remembered(([file] for file in files), "mentions", _mentions), strict=True):
        names = [form for name in json.loads(text) for form in (name, name.lstrip("/"), name.rpartition("/")[2])]
        paths = dict.fromkeys(folder / name for name in names for folder in (file.parent, *others))
        found.append(list(filter(os.path.isfile, paths)))
    return found


def _mentions(files: Files) -> str:
    """Each name in every form in which it may be meant: a line may hold several, or options before one."""
    path, names = Path(files[0]), []
    if (pattern := MENTIONS.get(suffix := path.suffix.lower())) and path.stat().st_size:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            end = data.find(b"end_header") if suffix == ".ply" else len(data)
            end = 20 + int.from_bytes(data[12:16], "little") if suffix == ".glb" else end  # of its JSON
            mentions = re.compile(pattern).findall(data, 0, end)
        for text in (mention.decode(errors="surrogateescape").strip() for mention in mentions):
            with suppress(ValueError):  # the simulator says what is wrong with such a file
                name = json.loads(text) if pattern == URI else text
                names += [name, unquote(name), name.replace("\\", "/"), *name.split()]
    return json.dumps(list(dict.fromkeys(names)))
