"""The `collect` command."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import numpy as np
from tqdm import tqdm

from geoscaffold.collection.detours import Dagger, Noise, patience
from geoscaffold.data.episodes import Episode
from geoscaffold.data.packs import Recording
from geoscaffold.data.splits import named_split
from geoscaffold.data.store import HELD_OUT, Store, StoreWriter, claim_store
from geoscaffold.data.trajectories import Trajectory
from geoscaffold.errors import InputError, refuse_without, require_positive
from geoscaffold.evaluation.pilots import Labelled, episode_random
from geoscaffold.evaluation.policies import NamedPolicy, choose_rig
from geoscaffold.evaluation.rollout import MAX_STEPS, Walk, by_scene, rollout
from geoscaffold.evaluation.selection import scene_inputs, select, world_settings
from geoscaffold.files import taking_paths
from geoscaffold.outputs import Output
from geoscaffold.rig import Rig
from geoscaffold.simulators.options import EMBEDDED, SimulatorOptions
from geoscaffold.text import printable
from geoscaffold.workers import Worker, cores, spread

ARRIVAL = 0.5  # metres from the goal within which a kept trajectory ends
MOST_DEFAULT_WORKERS = 8
CRASHED = "the simulator kept crashing"  # a rerun tries these episodes again


@taking_paths
def collect(
    *,
    episodes: Path,
    scenes: Path,
    out: Path,
    rig: str | None = None,
    noise: float = 0.0,
    noise_steps: int | None = None,
    policy: Path | None = None,
    beta: float | None = None,
    dagger_round: int | None = None,
    targets: bool = True,
    languages: Sequence[str] = (),
    limit: int | None = None,
    max_steps: int = MAX_STEPS,
    seed: int | None = None,
    workers: int | None = None,
    streams: int | None = None,
    device: str | None = None,
    compile: bool | None = None,
    allow_rig_mismatch: bool = False,
    overwrite: bool = False,
    options: SimulatorOptions = EMBEDDED,
) -> None:
    """Record expert or DAgger trajectories with their targets. Run it again to resume.

    Whoever steers, the labels are the expert's. Walks that do not reach the goal are left out and listed.

    Args:
        episodes: An episode file in the R2R-CE or RxR-CE format.
        scenes: The folder that the episodes' scene paths start from.
        out: The trajectory store to write.
        rig: Camera and steps: paper, r2r, rxr or small, with changes as in `paper,width=320,height=240`. By default
            the policy's, or else `paper`.
        noise: The chance at each step of a wrong move, from which the expert recovers.
        noise_steps: A wrong move is repeated for up to this many steps. By default 1.
        policy: An export or checkpoint that steers while the expert labels and rescues it (DAgger).
        beta: In DAgger, the expert steers a share beta ** dagger-round of the time. By default 0: it only rescues.
        dagger_round: The round of DAgger, counted from 1.
        targets: Store the depth and masks that the simulator knows.
        languages: Keep RxR's episodes in these languages, such as `en` or `en-US,hi-IN`.
        limit: Take this many episodes, evenly spread over the file.
        max_steps: Walks that need more actions are left out.
        seed: Of the noise and of DAgger's mixing. By default 0.
        workers: Processes, spread over the GPUs present. By default one per core up to 8, or 1 with a policy.
        streams: Episodes that each process's policy runs at once. By default as many as fit, up to 16.
        device: Where the policy runs, such as `cpu` or `cuda:1`.
        compile: Compile the policy. By default only on a GPU.
        allow_rig_mismatch: Accept a rig other than the policy's.
        overwrite: Replace an earlier store in the folder, once the first walks are saved.
    """
    require_positive(
        max_steps=max_steps, workers=workers, streams=streams, noise_steps=noise_steps, dagger_round=dagger_round
    )
    if not 0 <= noise < 1 or not 0 <= (beta or 0) <= 1:
        raise InputError("--noise is a chance from 0 to under 1, and --beta one from 0 to 1.")
    if policy is None:
        refuse_without("--policy", beta=beta, streams=streams, device=device, allow_rig_mismatch=allow_rig_mismatch)
        refuse_without("--policy", compile=compile is not None)
    elif noise:
        raise InputError("--noise is for the expert's walks. With --policy, the policy makes the mistakes.")
    if not noise:
        refuse_without("--noise", noise_steps=noise_steps)
    if not beta:
        refuse_without("--beta above 0", dagger_round=dagger_round)
    if not (noise or beta):
        refuse_without("--noise or --beta above 0", seed=seed)
    selection = select(episodes, languages, limit)
    chosen = selection.episodes
    if all(episode.goal is None for episode in chosen):
        raise InputError(f"{episodes}: its episodes have no goals, so the expert has nowhere to go.")
    settings = {**selection.settings, **world_settings(scenes, chosen, options)}
    learner = NamedPolicy(policy, device, streams, len(chosen), compile=compile) if policy else None
    job = Collection(
        scenes, out, options, choose_rig(learner, rig, allow_rig_mismatch), targets, max_steps, seed or 0, noise,
        noise_steps or 1, learner, (beta or 0.0) ** (dagger_round or 1),
    )  # fmt: skip
    settings |= {name: getattr(job, name) for name in ("targets", "max_steps", "seed", "noise", "noise_steps", "beta")}
    settings |= {"policy": learner and learner.fingerprint(), HELD_OUT: named_split(episodes)}
    workers = workers or (1 if learner else min(cores(), MOST_DEFAULT_WORKERS))
    inputs = scene_inputs(scenes, chosen, options)

    with claim_store(out, job.rig, settings["split"], len(chosen), settings, inputs, overwrite) as progress:
        done = progress.done - {key for key, (_, reason) in progress.skipped.items() if reason.startswith(CRASHED)}
        todo = [(key, episode) for key, episode in enumerate(by_scene(chosen)) if key not in done]
        with StoreWriter(out) as writer, closing(spread(job.run, todo, workers)) as walks:
            for skipped in filter(None, tqdm(walks, "Collecting", len(chosen), initial=len(done), unit="episode")):
                writer.skip(*skipped)
        if Output(out).replacing:
            _, name, reason = skipped
            raise InputError(f"{out}: is unchanged, as all {len(chosen):,} episodes were left out. {name}: {reason}")
        _describe(Store(out), len(chosen))


@dataclass(frozen=True)
class Collection:
    """All that a worker needs."""

    scenes: Path
    out: Path
    options: SimulatorOptions
    rig: Rig
    targets: bool
    max_steps: int
    seed: int
    noise: float
    noise_steps: int
    policy: NamedPolicy | None
    beta: float

    def run(self, share: Sequence[tuple[int, Episode]], worker: Worker) -> Iterator[tuple[int, str, str] | None]:
        """Store each walk, or yield its key, its id and why it is left out."""
        keys = {episode.id: key for key, episode in share}
        navigator = self.policy.navigator(worker) if self.policy else None
        if navigator and navigator.senses and not self.targets:
            raise InputError("This policy reads depth, so it cannot be run with --no-targets.")
        count = min(navigator.streams, len(share)) if navigator else 1
        with (
            self.options.placed(worker).several(count, self.scenes, self.rig, self.targets) as simulators,
            StoreWriter(self.out) as writer,
        ):
            episodes = (episode for _, episode in share)
            for walk in rollout(episodes, simulators, self._pilot, navigator, self.max_steps, _Recorded.record):
                episode = walk.episode
                if fault := _fault(walk):
                    yield keys[episode.id], episode.id, fault
                else:
                    actions, labels = np.array(walk.actions), np.array(walk.labels)
                    trajectory = Trajectory(episode.id, episode.scene, (episode.instruction,), actions, labels)
                    writer.add(keys[episode.id], trajectory, _Recorded.of(walk), self.options.simulator)
                    yield None

    def _pilot(self, episode: Episode) -> Labelled:
        pilot, random = _Recorded(episode), episode_random(episode, self.seed)
        if self.policy:
            pilot.pilot = Dagger(random, pilot.expert, self.beta, patience(episode, self.rig))
        elif self.noise:
            pilot.pilot = Noise(random, self.noise, self.noise_steps)
        return pilot


class _Recorded(Labelled):
    """Keeps its walk's frames compressed: raw ones would take a gigabyte for a long walk."""

    def __init__(self, episode: Episode) -> None:
        super().__init__(episode)
        self.recording = Recording()

    @staticmethod
    def of(walk: Walk) -> Recording:
        return cast(_Recorded, walk.pilot).recording

    @staticmethod
    def record(walk: Walk) -> None:
        seen = walk.observation
        _Recorded.of(walk).append(seen.rgb, (*seen.position, seen.yaw), seen.targets)


def _fault(walk: Walk) -> str | None:
    """Why a walk must stay out of the data."""
    if walk.error is not None:
        return f"{CRASHED}: {walk.error}" if walk.crashed else walk.error
    if not walk.stopped:
        return f"the goal was not reached within {len(walk.actions)} steps"
    if not walk.distances[-1] < ARRIVAL:
        return f"the expert stopped {walk.distances[-1]:.2f} m from the goal"
    return None


def _describe(store: Store, total: int) -> None:
    notes = store.notes()
    if not len(store):
        raise InputError(f"{store.path}: all {total:,} episodes were left out. {notes[0]}")
    print(f"{store.path}: {len(store):,} of {total:,} episodes, {store.lengths.sum():,} frames.")
    for note in notes[:5]:
        print(printable(note))
    if len(notes) > 5:
        print(f"{len(notes) - 5:,} more were left out; see `geoscaffold check`.")
