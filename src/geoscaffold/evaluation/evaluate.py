"""The `evaluate` command."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from tqdm import tqdm

from geoscaffold.data.identities import of_episodes
from geoscaffold.digests import combined
from geoscaffold.errors import InputError, refuse_without, require_positive, unknown
from geoscaffold.evaluation import results
from geoscaffold.evaluation.measures import read_references
from geoscaffold.evaluation.policies import NamedPolicy, choose_rig
from geoscaffold.evaluation.rollout import MAX_STEPS, by_scene
from geoscaffold.evaluation.selection import scene_inputs, select, world_settings
from geoscaffold.evaluation.submission import write_submission
from geoscaffold.evaluation.summary import announce, own_versions, require_a_result, write_scores
from geoscaffold.evaluation.trials import (
    AGENT,
    BLANK,
    BLIND,
    CONTROLS,
    SHUFFLED,
    Runner,
    Trial,
    recorded_actions,
    typical_steps,
    wrong_instructions,
)
from geoscaffold.files import sha256, taking_paths
from geoscaffold.outputs import Output
from geoscaffold.provenance import Provenance
from geoscaffold.simulators.options import EMBEDDED, SimulatorOptions
from geoscaffold.text import printable
from geoscaffold.workers import Worker, spread

BUILT_IN = ("oracle", *BLIND)


@taking_paths
def evaluate(
    agent: str | Path,
    /,
    *,
    episodes: Path,
    scenes: Path,
    out: Path,
    gt: Path | None = None,
    languages: Sequence[str] = (),
    limit: int | None = None,
    max_steps: int = MAX_STEPS,
    rig: str | None = None,
    allow_rig_mismatch: bool = False,
    baselines: bool = True,
    controls: bool = False,
    shuffle_instructions: bool = False,
    blank_frames: bool = False,
    blocked_latents: bool = False,
    seed: int = 0,
    workers: int = 1,
    shard: str | None = None,
    streams: int | None = None,
    device: str | None = None,
    compile: bool | None = None,
    videos: bool = False,
    report: bool = True,
    geometry_from: Path | None = None,
    overwrite: bool = False,
    options: SimulatorOptions = EMBEDDED,
) -> dict[str, Any] | None:
    """Run an agent in closed loop and score it. Run it again to resume.

    Writes `episodes.jsonl`, `summary.json`, `report.html` and a submission file. In Python it returns the summary, or
    None while other shards are unfinished.

    Args:
        agent: An export, a checkpoint, `oracle`, `random`, `forward`, or a `*_gt.json.gz` file to replay.
        episodes: An episode file in the R2R-CE or RxR-CE format.
        scenes: The folder that the episodes' scene paths start from.
        out: The folder for the results.
        gt: The ground truth, for nDTW. By default `NAME_gt.json.gz` beside the episodes.
        languages: Keep RxR's episodes in these languages, such as `en` or `en-US,hi-IN`.
        limit: Take this many episodes, evenly spread over the file.
        max_steps: An episode that has not stopped within this many actions fails.
        rig: Camera and steps: paper, r2r, rxr or small, with changes as in `paper,width=320,height=240`. By default
            the policy's, or else `paper`.
        allow_rig_mismatch: Accept a rig other than the policy's.
        baselines: Also run the blind agents, `random` and `forward`.
        controls: Also run the policy with shuffled instructions, and with blank frames.
        shuffle_instructions: Give the policy another route's instruction.
        blank_frames: Show the policy only grey frames.
        blocked_latents: Keep the policy's actions from attending to its geometry queries.
        seed: Of the random agent and the shuffling.
        workers: Processes, spread over the GPUs present.
        shard: `i/n`, from `0/n`: run one of n parts into the same folder. The last to finish writes the totals.
        streams: Episodes that each process's policy runs at once. By default as many as fit, up to 16.
        device: Where the policy runs, such as `cpu` or `cuda:1`.
        compile: Compile the policy. By default only on a GPU.
        videos: Write each episode's first-person video.
        report: Write `report.html`.
        geometry_from: The checkpoint behind an export, whose heads then decode geometry for the report.
        overwrite: Replace earlier results in the folder, once an episode has worked.
    """
    require_positive(max_steps=max_steps, workers=workers, streams=streams)
    part = results.parse_shard(shard) if shard else None
    steering = _steering(str(agent))
    variant = {
        "shuffle_instructions": shuffle_instructions,
        "blank_frames": blank_frames,
        "blocked_latents": blocked_latents,
    }
    if steering != "policy":
        unused = {"controls": controls, "streams": streams, "device": device, "allow_rig_mismatch": allow_rig_mismatch}
        unused["compile"] = compile is not None
        refuse_without("an export or a checkpoint as the agent", **variant, **unused, geometry_from=geometry_from)
    if not report:
        refuse_without("the report", geometry_from=geometry_from)
    if controls and (shuffle_instructions or blank_frames):
        raise InputError("--controls already runs with shuffled instructions and with blank frames. Give it alone.")

    selection = select(episodes, languages, limit)
    chosen, has_goals = selection.episodes, any(episode.goal for episode in selection.episodes)
    if not has_goals and (controls or steering == "oracle"):
        raise InputError(f"{episodes}: has no goals, which {'--controls' if controls else 'the oracle'} needs.")
    gt, references = read_references(episodes, gt, chosen)
    actions = recorded_actions(Path(agent), episodes, chosen) if steering == "replay" else {}
    wrong = wrong_instructions(chosen, selection.pool, seed) if controls or shuffle_instructions else {}
    settings = {**selection.settings, **world_settings(scenes, chosen, options)}
    policy = None
    if steering == "policy":
        policy = NamedPolicy(Path(agent), device, streams, len(chosen), blocked_latents, compile)
    body = choose_rig(policy, rig, allow_rig_mismatch)
    overlap = policy.trained_on().overlap(of_episodes(chosen)) if policy else None
    watcher = NamedPolicy(geometry_from, device, compile=compile) if geometry_from else policy
    if watcher and geometry_from and not watcher.is_checkpoint:
        raise InputError(f"{geometry_from}: --geometry-from takes a checkpoint; an export has no heads.")
    if policy and watcher and geometry_from and policy.steps() != watcher.steps():
        raise InputError(f"{geometry_from}: is of step {watcher.steps()}, but {agent} is of step {policy.steps()}.")
    settings |= {
        "agent": policy.fingerprint() if policy else sha256(Path(agent)) if actions else steering,
        "ground_truth_sha256": gt and sha256(gt),
        "rig": asdict(body),
        "max_steps": max_steps,
        "seed": seed,
        **variant,
    }
    runner = Runner(scenes, options, body, policy, max_steps, seed, typical_steps(selection.pool, body))
    blind = [run for run in BLIND if baselines and has_goals and run != steering]
    names = [AGENT, *(CONTROLS if controls else ()), *blind]
    trials = {
        (run, episode.id): Trial.of(
            episode,
            run=run,
            steering=run if run in BLIND else steering,
            instruction=wrong[episode.id] if run == SHUFFLED or shuffle_instructions else episode.instruction,
            blank=run == BLANK or blank_frames,
            actions=actions.get(episode.id, ()),
            reference=references.get(episode.id),
        )
        for episode in by_scene(chosen)
        for run in names
    }
    with options.several(1, scenes, body) as (simulator,):  # a missing Habitat shows before the folder is touched
        simulated = simulator.versions()
    versions = own_versions() | simulated | {name: version(name) for name in ("torch", "transformers") if policy}
    job = Provenance(settings, scene_inputs(scenes, chosen, options))
    reads = episodes, gt, geometry_from, None if agent in BUILT_IN else Path(agent)

    with results.claim_results(out, job, part, overwrite, reads) as output:
        ids = {episode.id for episode in (part or Worker()).share(by_scene(chosen))}
        mine = {key: trial for key, trial in trials.items() if trial.id in ids}
        earlier = {} if output.replacing else results.load(out)
        done = {key: row for key, row in earlier.items() if row["error"] is None}
        if mine.keys() - done.keys():
            results.require_versions(out, done.values(), simulated)
        _run(runner, mine, set(done), out, workers, versions)
        if videos:
            _film(runner, mine, out, workers)
        with results.gate(out):
            found = results.load(out)
            if waiting := len({episode_id for _, episode_id in trials.keys() - found.keys()}):
                print(f"Shard {shard} is done. Other shards still owe {waiting:,} of {len(chosen):,} episodes.")
                return None
            rows = {run: [found[run, episode.id] for episode in chosen] for run in names}
            provenance = {
                "agent_name": str(agent),
                **selection.provenance(),
                **settings,
                "scenes": combined(job.inputs.values()).digest,
                "rig_differences": body.differences(policy.rig()) if policy else [],
                "blind_forward_steps": runner.blind_steps,
                "versions": results.made_with(row for run in rows.values() for row in run),
            }
            baseline_rows, control_rows = (
                {run: rows[run] for run in group if run in rows} for group in (BLIND, CONTROLS)
            )
            submission = write_submission(out, chosen, rows[AGENT])
            summary = write_scores(out, rows[AGENT], provenance, baseline_rows, control_rows, overlap)
            name = ", ".join([Path(agent).absolute().name, *(key.replace("_", " ") for key in variant if variant[key])])
            announce(summary, name, rows[AGENT])
            if not has_goals:
                print(f"The split has no goals to score against. Submission: {submission}")
            if report:
                from geoscaffold.evaluation.report import write_report

                walked = [trials[AGENT, episode.id] for episode in chosen]
                watching = replace(runner, policy=watcher)
                output.write(out / "report.html", write_report, name, summary, walked, rows[AGENT], watching)
                print(f"Report: {out / 'report.html'}")
    return summary


def _steering(agent: str) -> str:
    if agent in BUILT_IN:
        return agent
    if not Path(agent).exists():
        raise InputError(f"{agent}: no such export, checkpoint or file. {unknown('agent', agent, BUILT_IN)}")
    return "replay" if agent.lower().endswith((".json", ".json.gz")) else "policy"


def _run(
    runner: Runner,
    trials: Mapping[tuple[str, str], Trial],
    done: set[tuple[str, str]],
    out: Path,
    workers: int,
    versions: Mapping[str, str],
) -> None:
    for looks in (True, False):
        group = [key for key, trial in trials.items() if (trial.steering == "policy") == looks]
        if todo := [trials[key] for key in group if key not in done]:
            title = "Blind agents" if runner.policy and not looks else "Evaluating"
            with closing(spread(runner.run, todo, workers)) as rows:
                shown = tqdm(rows, title, len(group), initial=len(group) - len(todo), unit="episode")
                unsaved = results.save(out, shown, versions, lambda row: row["run"] == AGENT and row["error"] is None)
            if unsaved:
                require_a_result([row for row in unsaved if row["run"] == AGENT])


def _film(runner: Runner, trials: Mapping[tuple[str, str], Trial], out: Path, workers: int) -> None:
    from geoscaffold.evaluation.videos import film

    found, filmed = results.load(out), set(filter(Path.exists, Output(out).recorded()))
    todo = [
        Trial.of(trial, actions=tuple(found[key]["actions"]))
        for key, trial in trials.items()
        if trial.run == AGENT and found[key]["error"] is None and results.video_path(out, trial.id) not in filmed
    ]
    with closing(spread(partial(film, runner, out), todo, workers)) as faults:
        for fault in filter(None, tqdm(faults, "Videos", len(todo), unit="episode")):
            tqdm.write(printable(fault))
