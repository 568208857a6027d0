"""The `annotate` command."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from geoscaffold.annotation import estimates, replay
from geoscaffold.annotation.contact import write_sheet
from geoscaffold.annotation.estimates import DepthJob, MaskJob
from geoscaffold.annotation.jobs import Job, run_job
from geoscaffold.annotation.replay import ReplayJob
from geoscaffold.data import layers
from geoscaffold.data.layers import SHEET, Layered, Origin
from geoscaffold.data.layout import Layout
from geoscaffold.data.sources import locate, open_source
from geoscaffold.errors import InputError, refuse_without, require_positive, unknown
from geoscaffold.files import sha256, taking_paths
from geoscaffold.outputs import claim
from geoscaffold.provenance import Provenance
from geoscaffold.rig import named_rig
from geoscaffold.simulators.options import EMBEDDED, SimulatorOptions
from geoscaffold.targets import TARGETS
from geoscaffold.text import printable

Words = Annotated[Sequence[str], Parameter(consume_multiple=True)]


@taking_paths
def annotate(
    data: Path,
    /,
    *,
    targets: Words = TARGETS,
    out: Path | None = None,
    episodes: Path | None = None,
    scenes: Path | None = None,
    rig: str | None = None,
    relabel: bool = False,
    tolerance: float | None = None,
    depth_model: str | None = None,
    detector: str | None = None,
    segmenter: str | None = None,
    connectivity_prompts: Words = (),
    traversability_prompts: Words = (),
    box_threshold: float | None = None,
    batch_size: int = 4,
    device: str | None = None,
    workers: int | None = None,
    overwrite: bool = False,
    options: SimulatorOptions = EMBEDDED,
) -> None:
    """Add missing targets to existing trajectories, whose own files are never changed. Run it again to resume.

    With --scenes, a simulator replays the actions and gives depth, poses and any masks that it knows. Without, a
    metric depth model estimates depth. Grounding-DINO and SAM make the masks that are still missing.

    Args:
        data: A trajectory store, a StreamVLN folder or annotation file, or a JanusVLN folder.
        targets: Which of depth, connectivity and traversability to add.
        out: Where to put them, if not in `DATA/targets`. Train on this folder in place of DATA.
        episodes: The episode file that the trajectories walked. JanusVLN's folders need it, and so does replay.
        scenes: The folder that the episodes' scene paths start from. It turns replay on.
        rig: The camera and steps of a folder, as in `paper,hfov=90`. By default `paper`, at the frames' size.
        relabel: Label each step with the expert's action. The context keeps the action that was taken.
        tolerance: How far a replayed frame may be from the stored one, in mean levels out of 255. By default 3.
        depth_model: Hub name or folder of a metric Depth Anything or a ZoeDepth. By default Depth Anything V2 Small.
        detector: Hub name or folder of Grounding-DINO. By default IDEA-Research/grounding-dino-tiny.
        segmenter: Hub name or folder of SAM. By default facebook/sam-vit-base.
        connectivity_prompts: Phrases for passages. By default door, doorway, corridor, hallway and opening.
        traversability_prompts: Phrases for free ground. By default floor, carpet, rug and stairs.
        box_threshold: The detector's least score for a box. By default 0.3.
        batch_size: Frames in one pass of a model.
        device: Where the models run, such as `cpu` or `cuda:1`.
        workers: Processes. By default one per GPU for models, and one per core up to 8 for replay.
        overwrite: Make again what an earlier `annotate` made of these targets, and accept other inputs or another rig.
    """
    require_positive(batch_size=batch_size, workers=workers)
    if tolerance is not None and not tolerance > 0:
        raise InputError(f"--tolerance must be above 0, not {tolerance}.")
    for name in set(targets) - set(TARGETS):
        raise unknown("target", name, TARGETS)
    wanted = tuple(name for name in TARGETS if name in targets)
    given = {"connectivity": connectivity_prompts, "traversability": traversability_prompts}
    prompts = {name: tuple(given[name] or estimates.PROMPTS[name]) for name in given if name in wanted}
    for name in given.keys() - prompts:
        refuse_without(f"{name} in --targets", **{f"{name}_prompts": given[name] or None})
    if not prompts:
        refuse_without("a mask in --targets", detector=detector, segmenter=segmenter, box_threshold=box_threshold)
    if box_threshold is not None and not 0 < box_threshold < 1:
        raise InputError(f"--box-threshold is a score between 0 and 1, not {box_threshold}.")
    if scenes is None:
        refuse_without("--scenes", relabel=relabel, tolerance=tolerance, simulator=options != EMBEDDED)
    if scenes or "depth" not in wanted:
        refuse_without("depth in --targets, and no --scenes", depth_model=depth_model)

    origin, folder = locate(data, episodes, named_rig(rig) if rig else None, out)
    if relabel and origin.episodes is None:
        raise InputError("--relabel needs --episodes, whose routes the expert follows.")
    source = open_source(origin)
    source.verify()
    if not overwrite:
        _refuse_changes(origin, source, folder)
    jobs: list[Job] = []
    if scenes:
        limit = tolerance or replay.TOLERANCE
        replayed = replay.shared_targets(wanted, source, folder)
        jobs.append(ReplayJob(replayed, relabel, origin.episodes, scenes, source.rig, options, limit))
    elif "depth" in wanted:
        jobs.append(DepthJob(device, batch_size, depth_model or estimates.DEPTH_MODEL))
    if prompts:
        models = detector or estimates.DETECTOR, segmenter or estimates.SEGMENTER
        jobs.append(MaskJob(device, batch_size, *models, prompts, box_threshold or estimates.BOX_THRESHOLD))

    if not os.access(next(place for place in (folder, *folder.absolute().parents) if place.exists()), os.W_OK):
        raise InputError(
            f"{folder}: cannot be written. Put the targets elsewhere with --out, and train on that folder."
        )
    failures: dict[int, str] = {}
    with claim(folder, layers.FOLDER, Provenance()) as output:
        if Origin.read(folder) is None:
            Origin(origin.source, None, None).write(folder)
        for job in jobs:
            failures |= run_job(job, source, folder, workers, overwrite, without=list(failures))
            origin.write(folder)  # only now, so that a rig which replay refuted is not remembered
        annotated = Layered(source, folder, out or data)
        output.write(folder / SHEET, write_sheet, annotated)
    _describe(annotated, [*wanted, *["labels"] * relabel], folder, failures)


def _refuse_changes(origin: Origin, source: Layout, folder: Path) -> None:
    """Training opens the source as the targets folder remembers it."""
    if (earlier := Origin.read(folder)) is None:
        return
    changed = []
    if (earlier.rig and earlier.rig != source.rig) or Layered(source, folder, source.path).stale:
        changed.append("rig")
    if earlier.episodes and origin.episodes and sha256(earlier.episodes) != sha256(origin.episodes):
        changed.append(f"episodes ({earlier.episodes})")
    if changed:
        raise InputError(
            f"{folder}: holds earlier results made with different {', '.join(changed)}. "
            "Choose another folder with --out, or pass --overwrite to replace them."
        )


def _describe(source: Layered, names: Sequence[str], folder: Path, failures: dict[int, str]) -> None:
    for name in names:
        makers = ", ".join(f"{count:,} by {generator}" for generator, count in source.generators(name).items())
        print(f"{name}: {source.coverage(name).sum():,} of {source.lengths.sum():,} frames ({makers or 'none made'})")
    for fault in source.stale:
        print(printable(fault))
    print(f"Look at {folder / SHEET}, then train on {source.path}.")
    if failures:
        raise InputError(
            f"{len(failures):,} of {len(source):,} trajectories failed and are incomplete; the rest are saved. "
            f"`geoscaffold check {source.path}` lists them. The first: {failures[min(failures)]}"
        )
