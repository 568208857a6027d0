"""Which episodes a command runs, and the record of that choice."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from geoscaffold.data.episodes import Episode, read_episodes, split_of
from geoscaffold.digests import Content
from geoscaffold.errors import InputError, require_positive
from geoscaffold.files import sha256
from geoscaffold.simulators.options import SimulatorOptions
from geoscaffold.simulators.scenes import scene_contents


@dataclass(frozen=True)
class Selection:
    path: Path
    episodes: list[Episode]  # those chosen, in the file's order
    pool: list[Episode]  # those in the chosen languages, before `--limit`
    settings: dict[str, Any]

    def provenance(self) -> dict[str, Any]:
        return {"episodes_file": str(self.path), "episodes_available": len(self.pool)}


def select(path: Path, languages: Sequence[str] = (), limit: int | None = None) -> Selection:
    """A `limit` takes episodes evenly spread over the file, since the first ones often share a scene."""
    require_positive(limit=limit)
    tags = sorted({tag.strip() for entry in languages for tag in entry.split(",")})
    pool = read_episodes(path, tags)
    count = min(limit or len(pool), len(pool))
    settings = {"episodes_sha256": sha256(path), "split": split_of(path), "languages": tags, "limit": limit}
    return Selection(path, [pool[index * len(pool) // count] for index in range(count)], pool, settings)


def find_scenes(scenes: Path, episodes: Sequence[Episode]) -> list[str]:
    """The names of the episodes' scenes. Refuses missing ones."""
    names = sorted({episode.scene for episode in episodes})
    if missing := [name for name in names if not (scenes / name).is_file()]:
        raise InputError(
            f"{scenes / missing[0]}: no such scene ({len(missing)} of {len(names)} are missing). "
            f"--scenes is the folder that holds {missing[0]}."
        )
    return names


def scene_inputs(scenes: Path, episodes: Sequence[Episode], options: SimulatorOptions) -> dict[str, Content]:
    return scene_contents(scenes, find_scenes(scenes, episodes), navmeshes=options.simulator == "habitat")


def world_settings(scenes: Path, episodes: Sequence[Episode], options: SimulatorOptions) -> dict[str, Any]:
    """The simulator, and the names and sizes of its scenes, which are all that results without digests know of them."""
    names = find_scenes(scenes, episodes)
    settings: dict[str, Any] = dict(options.settings())
    if options.simulator == "habitat":
        navmeshes = [Path(name).with_suffix(".navmesh").as_posix() for name in names]
        present = [name for name in navmeshes if (scenes / name).exists()]
        settings["scenes_without_navmesh"] = len(names) - len(present)
        names += present
    sizes = [(name, (scenes / name).stat().st_size) for name in names]
    return settings | {"scenes": hashlib.sha256(repr(sizes).encode()).hexdigest()}
