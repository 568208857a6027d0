"""The mark of a finished job, which holds the digests of all that the job and those before it read."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from shlex import quote
from typing import Any

from geoscaffold.cli.yamlfiles import Tree
from geoscaffold.digests import Content, combined, of_files, of_path
from geoscaffold.errors import InputError
from geoscaffold.evaluation.evaluate import BUILT_IN
from geoscaffold.files import check_format, read_json, write_text
from geoscaffold.provenance import Provenance, named

KIND, VERSION = "finished job", 1
FINISHED = ".finished"
MODELS = "policy", "depth_model", "detector", "segmenter"  # the options that name one
AGAIN = re.compile(r"(?<=-[0-9a-f]{10})_[0-9a-f]{6}$")  # ends the name of a job that was made again for other inputs

Inputs = dict[str, Content]
Reading = str  # a kind of input and its arguments, as JSON


def readings(command: list[str], settings: Tree) -> list[Reading]:
    """What a command reads with these settings."""
    from geoscaffold.training.inputs import fit_sources

    if command[0] == "fit":
        return [json.dumps(["fit", *source]) for source in fit_sources(settings)]
    given = {key: str(value) for key, value in settings.items()}
    models = [*command[1:], *(given[key] for key in MODELS if key in given)]  # or, for `annotate`, its trajectories
    found: list[Any] = [["model", name] for name in models if name not in BUILT_IN]
    found += [["file", given[key]] for key in ("episodes", "questions", "gt") if key in given]
    if {"episodes", "scenes"} <= given.keys():
        found.append(["scenes", given["episodes"], given["scenes"], given.get("simulator") == "habitat"])
        found += [["truth", given["episodes"]]] * (command[0] == "evaluate" and "gt" not in given)
    if {"questions", "videos"} <= given.keys():
        found.append(["videos", given["questions"], given["videos"]])
    return list(map(json.dumps, found))


def read(reading: Reading, root: Path) -> Inputs:
    """Nothing if it is missing, since results outlast their inputs. Names leave out the study's folder."""
    from geoscaffold.training import inputs

    readers: dict[str, Callable[..., Inputs]] = {
        "fit": inputs.read_source,
        "model": inputs.model_inputs,
        "file": lambda name: {name: of_path(Path(name))},
        "videos": lambda name, folder: {f"videos of {name} in {folder}": inputs.of_videos(Path(name), Path(folder))},
        "scenes": _scenes,
        "truth": _truth,
    }
    kind, *arguments = json.loads(reading)
    with suppress(InputError, OSError):
        return {name.replace(f"{root}/", ""): content for name, content in readers[kind](*arguments).items()}
    return {}


def _scenes(episodes: str, scenes: str, navmeshes: bool) -> Inputs:
    from geoscaffold.data.episodes import read_episodes
    from geoscaffold.simulators.scenes import scene_contents

    names = sorted({episode.scene for episode in read_episodes(Path(episodes))})
    found = scene_contents(Path(scenes), [name for name in names if Path(scenes, name).is_file()], navmeshes)
    label = f"scenes{' and navmeshes' * navmeshes} of {episodes} in {scenes}"
    return {label: combined(found.values())} if found else {}


def _truth(episodes: str) -> Inputs:
    from geoscaffold.data.episodes import find_ground_truth

    found = of_files(filter(None, [find_ground_truth(Path(episodes))]))
    return {f"ground truth of {episodes}": found} if Path(episodes).is_file() else {}


def mark_text(inputs: Inputs, earlier: Mapping[str, str] | None = None) -> str:
    digests = Provenance(inputs=inputs).record()["inputs"] | dict(earlier or {})
    return json.dumps({"kind": KIND, "version": VERSION, "inputs": digests})


def mark(folder: Path, inputs: Inputs) -> None:
    """Mark a job as finished, or add to its mark the inputs that it does not know yet, and keep the mark's date."""
    if not (marker := folder / FINISHED).exists():
        write_text(marker, mark_text(inputs))
    elif inputs.keys() - (earlier := _record(folder).get("inputs", {})).keys():
        status = marker.stat()
        write_text(marker, mark_text(inputs, earlier))
        os.utime(marker, ns=(status.st_atime_ns, status.st_mtime_ns))


class Folders:
    """Those that a study's folder holds already. With `overwrite`, one whose inputs are in doubt is passed over."""

    def __init__(self, root: Path, overwrite: bool) -> None:
        self.root, self.overwrite = root, overwrite
        self._by_name: dict[str, list[Path]] = defaultdict(list)
        for folder in sorted(path for group in ("data", "models", "scores") for path in root.glob(f"{group}/*")):
            self._by_name[AGAIN.sub("", f"{folder.parent.name}/{folder.name}")].append(folder)

    def choose(self, names: Sequence[str], inputs: Inputs) -> tuple[Path, list[str]]:
        """The folder of a job that may have any of these `names`, and the inputs that rule out finished ones.

        Where inputs are missing and several folders could be meant, it is the one with the latest mark.
        """
        found = [folder for name in dict.fromkeys(names) for folder in self._by_name.get(name, [])]
        dates = {folder: (folder / FINISHED).stat().st_mtime for folder in found if (folder / FINISHED).exists()}
        now, doubts = Provenance(inputs=inputs), []
        changed: list[str] = []
        for folder in sorted(dates, key=dates.__getitem__, reverse=True):
            if not (differences := now.differences(record := _record(folder), dates[folder])):
                return folder, changed
            changed += differences
            doubts += [] if now.differences(record) else [(folder, differences)]
        changed = [*dict.fromkeys(changed)]
        if begun := [folder for folder in found if folder not in dates]:
            return begun[0], changed
        if doubts and not self.overwrite:
            folder, newer = doubts[0]
            raise InputError(
                f"{folder} is older than {named(newer)}, which it knows only by date. If that has changed, pass "
                "--overwrite to make it again in a new folder. If it was merely copied, run: "
                f"touch {quote(str(self.root))}/*/*/{FINISHED}"
            )
        again = f"_{combined(inputs.values()).digest[:6]}" if found else ""
        return self.root / f"{names[0]}{again}", changed


def _record(folder: Path) -> dict[str, Any]:
    """The first release left the mark empty, as `touch` does."""
    if not (folder / FINISHED).stat().st_size:
        return {}
    record = read_json(folder / FINISHED)
    check_format(folder / FINISHED, record, KIND, VERSION)
    return record
