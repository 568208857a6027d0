"""The `check` command. To add a kind of input, write its describer and name it in one of the tables here."""

import json as jsonlib
import mimetypes
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from geoscaffold.cli import reports
from geoscaffold.cli.reports import Report, Request
from geoscaffold.data.episodes import read_document
from geoscaffold.data.foreign import first_bytes, foreign_document, foreign_file
from geoscaffold.data.questions.records import is_question
from geoscaffold.data.questions.rows import read_rows
from geoscaffold.data.sources import holds_trajectories
from geoscaffold.errors import InputError
from geoscaffold.files import MANIFEST, check_format, read_json, read_jsonl, read_manifest, taking_paths
from geoscaffold.frames import VIDEO_SUFFIXES, is_image
from geoscaffold.questions import reports as question_reports
from geoscaffold.rig import named_rig
from geoscaffold.text import counted, printable

EXPORT, UNFINISHED = "geoscaffold.json", ".unfinished"  # as in `bundle`, which takes seconds to import
NOTES_SHOWN = 20
MESH_SUFFIXES = ".glb", ".gltf", ".obj", ".ply", ".stl", ".off", ".dae"
BEFORE_JSON = b" \t\r\n\0\xef\xbb\xbf\xfe\xff"  # white space and byte-order marks, in UTF-8 or UTF-16
UNKNOWN = (
    "`check` does not know what this is. It reads episodes, ground truth, trajectories, scenes, images, videos, "
    "questions, answers, results, checkpoints and exports."
)


@taking_paths
def check(
    path: Path,
    /,
    *,
    json: bool = False,
    episodes: Path | None = None,
    gt: Path | None = None,
    rig: str | None = None,
    videos: Path | None = None,
    quick: bool = False,
) -> None:
    """Validate and describe any input. The exit status is 1 if it has faults.

    Args:
        path: Episodes, ground truth, trajectories in any layout, a scene, images, a video, questions, answers,
            results, a checkpoint or an export.
        json: Print one JSON object, with `kind`, `faults` and `notes` among its keys.
        episodes: The episode file of a folder of trajectories. JanusVLN's need it.
        gt: The ground truth of an episode file. By default `NAME_gt.json.gz` beside it.
        rig: The camera and steps of a folder of trajectories, as in `paper,hfov=90`.
        videos: The folder of a question file's videos, to find missing and broken ones.
        quick: Find missing frames of trajectories or missing videos, without decoding each to find broken ones.
    """
    report = describe(Request(path, episodes, named_rig(rig) if rig else None, quick, videos, gt))
    print(jsonlib.dumps(report, indent=2, default=str) if json else "\n".join(_lines(report)))
    if count := len(report["faults"]):
        raise InputError(f"{path}: {counted(count, 'fault')}. The first: {report['faults'][0]}")


def describe(request: Request) -> Report:
    if not request.path.exists():
        raise InputError(f"{request.path}: no such file or folder.")
    report = _folder(request) if request.path.is_dir() else _file(request)
    if request.videos and report["kind"] != "questions":
        raise InputError(f"--videos is for questions, not for {report['kind']}.")
    if request.gt and report["kind"] != "episodes":
        raise InputError(f"--gt is for episodes, not for {report['kind']}.")
    if "trajectories" not in report and (request.episodes or request.rig or (request.quick and not request.videos)):
        raise InputError(f"--episodes, --rig and --quick are for trajectories, not for {report['kind']} alone.")
    return {**report, "notes": report.get("notes", []), "faults": report.get("faults", [])}


def _model(request: Request) -> Report:
    from geoscaffold.training.agents import describe

    return describe(request.path)


def _results(request: Request) -> Report:
    from geoscaffold.evaluation import results

    settings = read_manifest(request.path, results.KIND, results.VERSION)
    if not (request.path / "summary.json").is_file():
        fault = f"{request.path}: unfinished. Run the command that began it again."
        return {**settings, "kind": results.KIND, "faults": [fault]}
    summary = read_json(request.path / "summary.json")
    check_format(request.path / "summary.json", summary, "summary", results.VERSION)
    rows = request.path / "episodes.jsonl"
    count = len(read_jsonl(rows)) if rows.is_file() else 0
    faults = [] if count == summary["episodes"] else [f"{rows}: holds {count:,} of {summary['episodes']:,} episodes."]
    return {**summary, "kind": results.KIND, "faults": faults}


def _houses(request: Request) -> Report:
    from geoscaffold.simulators.houses import command, dataset

    settings = read_manifest(request.path, command.KIND, command.VERSION)
    files = [path for path in sorted(request.path.glob("*/*.json.gz")) if path.name == f"{path.parent.name}.json.gz"]
    splits = {path.parent.name: describe(Request(path)) for path in files}
    lists = sorted(request.path.glob("*/[!.]*.jsonl"))
    asked = {path.stem: question_reports.questions(path, request.path / "videos", quick=True) for path in lists}
    finished = splits.keys() >= set(dataset.SPLITS)
    return {
        "kind": command.KIND,
        "episodes": sum(split["episodes"] for split in splits.values()),
        "splits": {name: split["episodes"] for name, split in splits.items()},
        "questions": sum(report["questions"] for report in asked.values()),
        "question_files": {name: report["questions"] for name, report in asked.items()},
        "settings": settings,
        "faults": [fault for report in (*splits.values(), *asked.values()) for fault in report["faults"]]
        + ([] if finished else [f"{request.path}: unfinished. Run the same `houses` to finish it."]),
    }


# Our own folders, by the kind in their manifest.
MANIFESTS: dict[str, Callable[[Request], Report]] = {
    "store": reports.trajectories,
    "targets": reports.trajectories,
    "run": _model,
    "results": _results,
    "houses": _houses,
    "answers": lambda request: question_reports.folder(request.path),
}

# JSON files, by a key that their top-level object or their first record has.
DOCUMENTS: dict[str, Callable[[Request, Any], Report]] = {
    "locations": reports.ground_truth,
    "answer": lambda request, _: question_reports.answers(request.path),
    "video": lambda request, _: reports.trajectories(request),
    "episodes": reports.episodes,
}


def _folder(request: Request) -> Report:
    if describer := _ours(request.path):
        return describer(request)
    return reports.trajectories(request) if holds_trajectories(request.path) else reports.images(request)


def _ours(folder: Path) -> Callable[[Request], Report] | None:
    if (folder / EXPORT).is_file() or (folder / UNFINISHED).is_file():
        return _model
    header = read_json(folder / MANIFEST) if (folder / MANIFEST).is_file() else None
    return MANIFESTS.get(str(header.get("kind"))) if isinstance(header, dict) else None


def _file(request: Request) -> Report:
    path = request.path
    if path.suffix.lower() == ".ckpt":
        return _model(request)
    if is_image(path.name):
        return reports.images(request)
    if path.suffix.lower() in VIDEO_SUFFIXES or str(mimetypes.guess_type(path.name)[0]).startswith("video/"):
        return reports.video(request)
    if path.suffix.lower() in MESH_SUFFIXES:
        return reports.scene(request)
    if other := foreign_file(path):
        raise InputError(f"{path}: {other}")
    if path.suffix.lower() in (".yaml", ".yml"):
        raise InputError(f"{path}: check a config with `fit --print_config`, and a study with `study --commands`.")
    if path.name in (EXPORT, MANIFEST, "summary.json", "episodes.jsonl") and _ours(path.parent):
        return _folder(replace(request, path=path.parent))
    document = _document(path)
    if other := foreign_document(document):
        raise InputError(f"{path}: {other}")
    records = list(document.values()) if isinstance(document, dict) else document if isinstance(document, list) else []
    for record in (document, *records[:1]):
        if is_question(record):
            return question_reports.questions(path, request.videos, request.quick)
        for key, describer in DOCUMENTS.items():
            if isinstance(record, dict) and key in record:
                return describer(request, document)
    raise InputError(f"{path}: {UNKNOWN} To check a submission of paths, `score` it.")


def _document(path: Path) -> Any:
    suffixes = {suffix.lower() for suffix in path.suffixes}
    if {".jsonl", ".parquet"} & suffixes:
        return read_rows(path, "questions or answers")
    if ".json" not in suffixes and not first_bytes(path).lstrip(BEFORE_JSON).startswith((b"{", b"[")):
        raise InputError(f"{path}: {UNKNOWN}")
    try:
        return read_document(path)
    except InputError:
        with suppress(InputError):  # JSON Lines under another name
            return read_rows(path, "questions or answers")
        raise


def _lines(report: Report) -> Iterator[str]:
    notes, faults = report["notes"], report["faults"]
    yield from _outline({key: value for key, value in report.items() if key not in ("notes", "faults")})
    yield from (f"note: {_plain(note)}" for note in notes[:NOTES_SHOWN])
    if len(notes) > NOTES_SHOWN:
        yield f"note: --json lists {len(notes) - NOTES_SHOWN:,} more."
    verdict = "Every image is readable." if report["kind"] == "images" else "No faults found."
    yield from (f"fault: {_plain(fault)}" for fault in faults) if faults else [verdict]


def _outline(mapping: Report, indent: str = "") -> Iterator[str]:
    for key, value in mapping.items():
        if isinstance(value, dict) and any(isinstance(inner, dict | list) for inner in value.values()):
            yield f"{indent}{key}:"
            yield from _outline(value, f"{indent}  ")
        elif isinstance(value, list) and value and isinstance(value[0], dict):
            yield f"{indent}{key}:"
            yield from (f"{indent}  {_plain(row)}" for row in value)
        else:
            yield f"{indent}{key}: {_plain(value)}"


def _plain(value: Any) -> str:
    """One line, on which users' text cannot steer the terminal."""
    if isinstance(value, dict):
        return ", ".join(f"{_plain(key)} {_plain(inner)}" for key, inner in value.items()) or "none"
    if isinstance(value, list | tuple):
        return " ".join(map(_plain, value)) or "none"
    if isinstance(value, bool) or value is None:
        return {True: "yes", False: "no", None: "none"}[value]
    if isinstance(value, int | float):
        return f"{round(value, 4):,}"
    return printable(str(value))
