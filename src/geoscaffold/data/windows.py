"""Stage II's data: every window of every trajectory, once for each of its instructions, and questions."""

import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch.utilities import rank_zero_info

from geoscaffold.data import store
from geoscaffold.data.augment import DRAWS, augment_colour
from geoscaffold.data.held_out import Part, refuse_held_out, refuse_shared
from geoscaffold.data.layout import Layout
from geoscaffold.data.loading import Draw, SampleData, Source, shrink
from geoscaffold.data.mirror import Mirrored
from geoscaffold.data.questions.samples import QuestionFile, QuestionSource, Summaries
from geoscaffold.data.sources import open_trajectories
from geoscaffold.data.splits import named_split
from geoscaffold.data.trained_on import TrainedOn
from geoscaffold.data.trajectories import Trajectories
from geoscaffold.errors import InputError, require_within
from geoscaffold.files import read_manifest
from geoscaffold.frames import fit_frame
from geoscaffold.rig import Rig, named_rig
from geoscaffold.scans import Scan, Sensors, scan
from geoscaffold.schedule import DialogueSettings
from geoscaffold.window import IGNORED, Batch, Needs, Window, walk_key

SENSED = {"depth", "pose"}  # what a point cloud is fused from
NO_NEEDS = Needs()


def open_for_training(source: Source, targets: Sequence[str]) -> Layout:
    """Its trajectories, checked to be whole and to have these `targets`."""
    found = open_trajectories(source.path, source.episodes, named_rig(source.rig) if source.rig else None)
    if not len(found):
        raise InputError(f"{source.path}: holds no trajectories.")
    if missing := [name for name in targets if name not in found.targets]:
        raise InputError(
            f"{source.path}: has no {' or '.join(missing)} targets, which this training needs. "
            f"Add them with: geoscaffold annotate {source.path} (for simulated frames, with --episodes and --scenes)"
        )
    found.verify()
    return found


class Windows:
    """Maps draws to a batch. Its sources are numbered in order: the trajectories, then those that are `asked`."""

    def __init__(
        self,
        sources: Sequence[Trajectories],
        dialogue: DialogueSettings,
        rig: Rig,
        target_sizes: Mapping[str, int],
        asked: Sequence[QuestionFile | Summaries] = (),
        needs: Needs = NO_NEEDS,
        mirror: bool = False,
        first_windows: int | None = None,
    ) -> None:
        self.sources, self.dialogue, self.rig, self.target_sizes = sources, dialogue, rig, target_sizes
        self.asked, self.points, self.digests, self.mirror = asked, needs.points, needs.digests, mirror
        counts = (
            (-(-s.lengths // dialogue.window_steps)).clip(0, first_windows) * s.instruction_counts for s in sources
        )
        self._ends = [np.cumsum(count) for count in counts]
        self.sizes = [int(ends[-1]) for ends in self._ends] + [len(source) for source in asked]

    def __getitem__(self, draws: Sequence[Draw]) -> Batch:
        batch = self._walked([draw for draw in draws if draw.source < len(self.sources)])
        exchanges, videos = [], []
        for draw in draws:
            if draw.source >= len(self.sources):
                source = self.asked[draw.source - len(self.sources)]
                exchange, frames = source.sample(draw.sample, self.rig, self.dialogue.question_frames, self.points)
                exchanges.append(replace(exchange, counted=draw.counted))
                videos += list(frames)
        if exchanges:
            batch.exchanges, batch.videos = exchanges, torch.from_numpy(np.stack(videos))
        if self.digests:
            batch.digests = [hashlib.sha1(rgb.tobytes()).hexdigest() for rgb in (*batch.frames.numpy(), *videos)]
        return batch

    def largest(self, size: int) -> Iterator[Batch]:
        """Passes that no other exceeds: the fullest window with the longest instruction, and the longest question."""
        if self.sources:
            draws = [draw for number in range(len(self.sources)) for draw in self._last_windows(number)]
            fullest = max(draws, key=lambda draw: len(self._window(self.sources[draw.source], draw)[1].steps))
            batch = self[[fullest._replace(seed=(0,))] * size]
            walks = (s[index] for s in self.sources for index in np.flatnonzero(s.instruction_counts).tolist())
            longest = max((text for walk in walks for text in walk.instructions), key=len)
            yield replace(batch, windows=[replace(window, instruction=longest) for window in batch.windows])
        if self.asked:
            draws = [Draw(len(self.sources) + n, _longest(asked), None, True) for n, asked in enumerate(self.asked)]
            yield self[[max(draws, key=lambda draw: len(self[[draw]].exchanges[0].steps))] * size]

    def shortest(self, size: int) -> Batch:
        """A pass of a few frames."""
        whole = self.dialogue
        brief = replace(whole, window=min(2, whole.window), history=min(1, whole.history), question_frames=2)
        windows = Windows(self.sources[:1], brief, self.rig, self.target_sizes, self.asked, Needs(self.points))
        return windows[[Draw(0, sample % windows.sizes[0], None, True) for sample in range(1, 1 + size)]]

    def _last_windows(self, source: int) -> list[Draw]:
        """The last two of its longest trajectory, since the very last may be short."""
        counts = self.sources[source].instruction_counts
        index = int((self.sources[source].lengths * (counts > 0)).argmax())
        last = self.last_window(source, index)
        return [last, last._replace(sample=max(0, last.sample - int(counts[index])))]

    def last_window(self, source: int, trajectory: int) -> Draw:
        return Draw(source, int(self._ends[source][trajectory]) - 1, None, True)

    def _walked(self, draws: Sequence[Draw]) -> Batch:
        windows, history, turns, history_colour, turn_colour = [], [], [], [], []
        maps: dict[str, list[np.ndarray | None]] = {name: [] for name in self.target_sizes}
        for draw in draws:
            source = self.sources[draw.source]
            if self.mirror and draw.seed and np.random.default_rng([*draw.seed, 1]).random() < 0.5:
                source = Mirrored(source)
            index, window = self._window(source, draw)
            frames, count = (
                [fit_frame(rgb, self.rig) for rgb in source.rgb(index, window.steps)],
                len(window.history_steps),
            )
            windows.append(replace(window, scans=self._scans(source, index, window.steps, frames)))
            history += frames[:count]
            turns += frames[count:]
            for name, found in maps.items():
                found += source.target(name, index, window.turn_steps)
            if draw.seed:
                colour = np.random.default_rng(draw.seed).random((len(frames), DRAWS), dtype=np.float32)
                history_colour.append(colour[:count])
                turn_colour.append(colour[count:])

        batch = Batch(windows, _stacked(history + turns, np.zeros((self.rig.height, self.rig.width, 3), np.uint8)))
        if turn_colour:
            batch.colour = torch.from_numpy(np.concatenate(history_colour + turn_colour))
        for name, side in self.target_sizes.items():
            blank = np.zeros((side, side), np.float32 if name == "depth" else bool)
            batch.targets[name] = _stacked([blank if m is None else shrink(m, side) for m in maps[name]], blank)
            batch.known[name] = torch.tensor([found is not None for found in maps[name]], dtype=torch.bool)
        return batch

    def _scans(
        self, source: Trajectories, index: int, steps: Sequence[int], frames: Sequence[np.ndarray]
    ) -> tuple[Scan | None, ...]:
        if not self.points or not source.targets >= SENSED or (poses := source.poses(index)) is None:
            return ()
        return tuple(
            None if depth is None else scan(rgb, Sensors(depth, poses[step]), self.rig, self.points.side)
            for step, rgb, depth in zip(steps, frames, source.target("depth", index, steps), strict=True)
        )

    def _window(self, source: Trajectories, draw: Draw) -> tuple[int, Window]:
        ends = self._ends[draw.source]
        index = int(np.searchsorted(ends, draw.sample, side="right"))
        trajectory = source[index]
        number, wording = divmod(draw.sample - (int(ends[index - 1]) if index else 0), len(trajectory.instructions))
        start = number * self.dialogue.window_steps
        labels = trajectory.labels if draw.counted else np.full(len(trajectory.labels), IGNORED)
        name = f"{source.path}, trajectory {trajectory.id}, from step {start}"
        window = Window.cut(self.dialogue, name, trajectory.instructions[wording], start, trajectory.actions, labels)
        return index, replace(window, episode=walk_key(trajectory.scene, trajectory.actions))


def _longest(asked: QuestionFile | Summaries) -> int:
    if isinstance(asked, Summaries):  # the longest walk's
        return int(asked.source.instruction_counts[: asked.source.lengths.argmax()].sum()) % len(asked)
    return int(np.argmax([sum(len(text or "") for turn in q.turns for text in turn) for q in asked.questions]))


def _stacked(arrays: Sequence[np.ndarray], blank: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(np.stack(arrays) if arrays else blank[None][:0])


class NavigationData(SampleData):
    """Trajectories cut into the model's windows, and questions about videos, mixed by weight.

    Args:
        sources: Folders of trajectories to train on, each a path or a path with options; `[]` for questions alone.
        val_sources: Held-out folders.
        batch_size: Windows or questions in one pass, on each device; null for as many as suit its memory.
        workers: Loader processes for each device.
        augment: Change the colours of training trajectories' frames. Questions may ask about colour, so theirs stay.
        val_samples: Most windows or questions in one validation.
        questions: Question files to train on, each a path or a path with options.
        val_questions: Held-out question files.
        summaries: How many times in an epoch each walk is shown whole, with its instruction as the answer.
        mirror: Show half of the training windows mirrored, with left and right swapped in actions and words. Only for
            English in which those words always name directions, as in generated houses.
        first_windows: Train on only this many windows from the start of each walk, where the instruction decides most.
        global_batch: Windows or questions in one optimiser step, on any number of devices.
        allow_held_out: Train even on an evaluation split, or on what validation uses, as for a final model.
    """

    rig: Rig
    parts: list[Part]  # what it trains on
    trained_on: TrainedOn
    default_batch_size = 2

    def __init__(
        self,
        sources: list[Source | Path],
        val_sources: list[Source | Path] | None = None,
        batch_size: int | None = None,
        workers: int = 4,
        augment: bool = True,
        val_samples: int = 512,
        questions: list[QuestionSource | Path] | None = None,
        val_questions: list[QuestionSource | Path] | None = None,
        summaries: float = 0.0,
        mirror: bool = False,
        first_windows: int | None = None,
        global_batch: int | None = None,
        allow_held_out: bool = False,
    ) -> None:
        self.walks, self.val_walks = (
            [s if isinstance(s, Source) else Source(Path(s)) for s in group or []] for group in (sources, val_sources)
        )
        self.questions, self.val_questions = (
            [q if isinstance(q, QuestionSource) else QuestionSource(Path(q)) for q in group or []]
            for group in (questions, val_questions)
        )
        if summaries < 0 or (summaries and not sources):
            raise InputError("data.summaries must be at least 0, and needs trajectories in data.sources.")
        if (mirror or first_windows) and not sources:
            raise InputError("data.mirror and data.first_windows need trajectories in data.sources.")
        require_within("data", 1, math.inf, first_windows=first_windows)
        asked, val_asked = ([Source(q.path, q.weight) for q in group] for group in (self.questions, self.val_questions))
        summarised = [replace(source, weight=source.weight * summaries) for source in self.walks if summaries]
        trained, held_out = self.walks + asked + summarised, self.val_walks + val_asked
        super().__init__(trained, held_out, batch_size, workers, val_samples, global_batch)
        self.augment, self.summaries, self.mirror, self.first_windows = augment, summaries, mirror, first_windows
        self.allow_held_out = allow_held_out

    @property
    def asks(self) -> bool:
        return bool(self.questions or self.summaries)

    def expected_rig(self) -> Rig:
        """For a plan, which opens no data: the first source's, where that is quickly known."""
        for source in self.walks[:1]:
            with suppress(InputError):
                return Rig(**read_manifest(source.path, store.KIND, store.VERSION)["rig"])
        return Rig()

    def setup(self, stage: str) -> None:
        module: Any = self.trainer and self.trainer.lightning_module
        if not self.allow_held_out:  # before their videos are looked for
            refuse_held_out([Part(source.path, [named_split(source.path)]) for source in self.questions])
        self.open(module.dialogue, module.target_sizes, module.needs)
        walks = [Part.walked(one, np.flatnonzero(one.instruction_counts).tolist()) for one in self.train_set.sources]
        self.parts = walks + [file.part() for file in self.train_set.asked if isinstance(file, QuestionFile)]
        self.trained_on = TrainedOn.of(part.holds for part in self.parts)
        if not self.allow_held_out:
            refuse_held_out(self.parts)
            for source in self.val_set.sources if self.val_sources else []:
                refuse_shared(self.parts, Part.walked(source), "data.val_sources")
            for file in self.val_set.asked if self.val_sources else []:
                refuse_shared(self.parts, file.part(), "data.val_questions")

    def open(self, dialogue: DialogueSettings, target_sizes: Mapping[str, int], needs: Needs = NO_NEEDS) -> None:
        if self.augment and needs.plain_frames and self.walks:
            raise InputError("data.augment would do nothing, as frozen encoders see unchanged frames. Set it to false.")
        required = sorted({*target_sizes, *(SENSED if needs.always_points else ())})
        train, val = ([open_for_training(s, required) for s in group] for group in (self.walks, self.val_walks))
        files, val_files = (list(map(QuestionFile, group)) for group in (self.questions, self.val_questions))
        if target_sizes and not train:
            raise InputError("model.scaffold learns from trajectories, and data.sources is empty. Set it to null.")
        pointless = [source.path for source in train if not source.targets >= SENSED]
        for path in pointless + [file.path for file in files if not file.rooms] if needs.points else []:
            rank_zero_info(f"{path}: has neither depth and poses nor scanned rooms, so it gets no episodic loss.")
        if train or val:
            self.rig = (train + val)[0].rig
        else:  # the paper's camera, but with no more pixels than the videos have
            scale = min(1, max(file.widest() for file in files) / Rig.width)
            self.rig = Rig(width=math.ceil(scale * Rig.width), height=math.ceil(scale * Rig.height))
        for source in train + val:
            same_shape = source.rig.width * self.rig.height == source.rig.height * self.rig.width
            rig = replace(source.rig, width=self.rig.width, height=self.rig.height) if same_shape else source.rig
            if changed := rig.differences(self.rig):
                raise InputError(
                    f"{source.path}: its camera or steps differ from {(train + val)[0].path}'s: {'; '.join(changed)}."
                )
        summaries = [Summaries(source) for source in train if self.summaries]
        self.train_set = Windows(
            train, dialogue, self.rig, target_sizes, [*files, *summaries], needs, self.mirror, self.first_windows
        )
        self.val_set = (
            Windows(val, dialogue, self.rig, target_sizes, val_files, needs) if self.val_sources else self.train_set
        )

    def summary(self) -> list[dict[str, Any]]:
        """What was trained on, for checkpoints and exports."""
        counts = [{"trajectories": len(found), "steps": int(found.lengths.sum())} for found in self.train_set.sources]
        counts += [{"summaries" if isinstance(a, Summaries) else "questions": len(a)} for a in self.train_set.asked]
        described = zip(self.sources, counts, self.contents, strict=True)
        return [{"name": s.path.name, "weight": s.weight, **n, "content": content} for s, n, content in described]

    @property
    def contents(self) -> list[str]:
        return [source.content for source in self.train_set.sources] + [a.content for a in self.train_set.asked]

    def on_after_batch_transfer(self, batch: Batch, dataloader_idx: int) -> Batch:
        if self.augment and batch.colour is not None:
            batch.plain, batch.frames = batch.frames, augment_colour(batch.frames, batch.colour)
        return batch
