"""The `score` command."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tqdm import tqdm

from geoscaffold.data.episodes import Episode
from geoscaffold.digests import combined
from geoscaffold.errors import InputError, refuse_without
from geoscaffold.evaluation.measures import START_TOLERANCE, measure, read_references
from geoscaffold.evaluation.results import claim_results
from geoscaffold.evaluation.rollout import Walk, by_scene, rollout
from geoscaffold.evaluation.selection import scene_inputs, select, world_settings
from geoscaffold.evaluation.submission import Submitted, read_submission
from geoscaffold.evaluation.summary import announce, require_a_result, write_scores
from geoscaffold.evaluation.trials import identify, sightless
from geoscaffold.files import sha256, taking_paths
from geoscaffold.provenance import Provenance
from geoscaffold.rig import named_rig
from geoscaffold.simulators.base import Simulator
from geoscaffold.simulators.options import EMBEDDED, SimulatorOptions


@taking_paths
def score(
    *,
    episodes: Path,
    paths: Path,
    out: Path,
    scenes: Path | None = None,
    gt: Path | None = None,
    languages: Sequence[str] = (),
    limit: int | None = None,
    rig: str | None = None,
    overwrite: bool = False,
    options: SimulatorOptions = EMBEDDED,
) -> dict[str, Any]:
    """Score paths in the R2R-CE or RxR-CE submission format. An episode without a path counts as a failure.

    Args:
        episodes: The episode file that the paths answer.
        paths: The submission.
        out: The folder for `episodes.jsonl` and `summary.json`.
        scenes: The folder that the episodes' scene paths start from. Without it there are no geodesic distances, and
            so only nDTW and path length.
        gt: The ground truth, for nDTW. By default `NAME_gt.json.gz` beside the episodes.
        languages: Score RxR's episodes in these languages, such as `en` or `en-US,hi-IN`.
        limit: Score the episodes that `evaluate --limit` runs.
        rig: The preset whose body decides where there is a way: paper (the default), r2r or rxr.
        overwrite: Replace earlier results in the folder.
    """
    if scenes is None:
        refuse_without("--scenes", rig=rig, simulator=options.simulator != "embedded", up=options.up != "z")
    selection = select(episodes, languages, limit)
    chosen, body = selection.episodes, named_rig(rig or "paper")
    gt, references = read_references(episodes, gt, chosen)
    if gt is None and all(episode.goal is None for episode in chosen):
        raise InputError(
            f"{episodes}: has neither goals nor a ground-truth file, so there is nothing to score against."
        )
    submitted = read_submission(paths, select(episodes).pool if languages else selection.pool)
    settings = {**selection.settings, "paths_sha256": sha256(paths), "ground_truth_sha256": gt and sha256(gt)}
    if scenes:
        settings |= {**world_settings(scenes, chosen, options), "rig": asdict(body)}
    job = Provenance(settings, scene_inputs(scenes, chosen, options) if scenes else {})
    errors = {episode.id: _fault(episode, submitted.get(episode.id)) for episode in chosen}
    distances: dict[str, list[float]] = {}
    versions: dict[str, str] = {}

    with ExitStack() as stack:
        if scenes:
            simulators = stack.enter_context(options.several(1, scenes, sightless(body)))
            versions = simulators[0].versions()
        output = stack.enter_context(claim_results(out, job, None, overwrite, (episodes, paths, gt)))
        if scenes:
            usable = [episode for episode in chosen if episode.goal and not errors[episode.id]]
            for walk in tqdm(_survey(usable, submitted, simulators), "Measuring", len(usable), unit="episode"):
                distances[walk.episode.id], errors[walk.episode.id] = walk.records, walk.error
        rows = []
        for episode in chosen:
            path, error = submitted.get(episode.id, Submitted([], False)), errors[episode.id]
            to_goal = distances.get(episode.id, []) if scenes else None
            values = measure(episode, path.positions, to_goal, path.stopped, references.get(episode.id), bool(error))
            rows.append({**identify(episode), **values, "stopped": path.stopped, "error": error})
        if output.replacing:
            require_a_result(rows)
        provenance = {"paths": str(paths), **selection.provenance(), **settings, "versions": versions}
        provenance |= {"scenes": combined(job.inputs.values()).digest} if scenes else {}
        summary = write_scores(out, rows, provenance, {}, {})
    announce(summary, paths.name, rows)
    return summary


def _fault(episode: Episode, path: Submitted | None) -> str | None:
    if path is None:
        return "the submission has no path for it"
    gap = math.dist(path.positions[0], episode.start)
    return f"its path begins {gap:.1f} m from its start" if gap > START_TOLERANCE else None


def _survey(
    episodes: Sequence[Episode], submitted: Mapping[str, Submitted], simulators: Sequence[Simulator]
) -> Iterator[Walk]:
    """Walks of no steps, whose records are the distances to the goal. The rollout retries them after a crash."""

    def surveyor(walk: Walk) -> None:
        positions, goal = submitted[walk.episode.id].positions, walk.episode.goal
        assert goal is not None
        known = {position: walk.simulator.distance(position, goal) for position in dict.fromkeys(positions)}
        walk.records = [known[position] for position in positions]

    return rollout(by_scene(episodes), simulators, lambda episode: surveyor)
