"""Stage II's data: every window of every trajectory, once for each of its instructions."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from geoscaffold.data.augment import DRAWS, augment_colour
from geoscaffold.data.loading import Draw, SampleData, Source, refuse_evaluation_data, shrink
from geoscaffold.data.sources import open_trajectories
from geoscaffold.data.trajectories import Trajectories
from geoscaffold.errors import InputError
from geoscaffold.frames import fit_frame
from geoscaffold.rig import Rig, named_rig
from geoscaffold.schedule import DialogueSettings
from geoscaffold.window import IGNORED, Batch, Window


def open_source(source: Source, targets: Sequence[str]) -> Trajectories:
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
    def __init__(
        self, sources: Sequence[Trajectories], dialogue: DialogueSettings, rig: Rig, target_sizes: Mapping[str, int]
    ) -> None:
        self.sources, self.dialogue, self.rig, self.target_sizes = sources, dialogue, rig, target_sizes
        self._ends = [np.cumsum(-(-s.lengths // dialogue.window_steps) * s.instruction_counts) for s in sources]
        self.sizes = [int(ends[-1]) for ends in self._ends]

    def __getitem__(self, draws: Sequence[Draw]) -> Batch:
        windows, history, turns, history_colour, turn_colour = [], [], [], [], []
        maps: dict[str, list[np.ndarray | None]] = {name: [] for name in self.target_sizes}
        for draw in draws:
            source = self.sources[draw.source]
            index, window = self._window(draw)
            windows.append(window)
            frames, count = source.rgb(index, [*window.history_steps, *window.turn_steps]), len(window.history_steps)
            history += frames[:count]
            turns += frames[count:]
            for name, found in maps.items():
                found += source.target(name, index, window.turn_steps)
            if draw.seed:
                colour = np.random.default_rng(draw.seed).random((len(frames), DRAWS), dtype=np.float32)
                history_colour.append(colour[:count])
                turn_colour.append(colour[count:])

        batch = Batch(windows, torch.from_numpy(np.stack([fit_frame(rgb, self.rig) for rgb in history + turns])))
        if turn_colour:
            batch.colour = torch.from_numpy(np.concatenate(history_colour + turn_colour))
        for name, side in self.target_sizes.items():
            blank = np.zeros((side, side), np.float32 if name == "depth" else bool)
            batch.targets[name] = torch.from_numpy(
                np.stack([blank if m is None else shrink(m, side) for m in maps[name]])
            )
            batch.known[name] = torch.tensor([found is not None for found in maps[name]])
        return batch

    def _window(self, draw: Draw) -> tuple[int, Window]:
        source, ends = self.sources[draw.source], self._ends[draw.source]
        index = int(np.searchsorted(ends, draw.sample, side="right"))
        trajectory = source[index]
        number, wording = divmod(draw.sample - (int(ends[index - 1]) if index else 0), len(trajectory.instructions))
        start = number * self.dialogue.window_steps
        labels = trajectory.labels if draw.counted else np.full(len(trajectory.labels), IGNORED)
        name = f"{source.path}, trajectory {trajectory.id}, from step {start}"
        return index, Window.cut(
            self.dialogue, name, trajectory.instructions[wording], start, trajectory.actions, labels
        )


class NavigationData(SampleData):
    """Trajectories, mixed by weight and cut into the model's windows.

    Args:
        sources: Folders to train on, each a path or a path with options.
        val_sources: Held-out folders.
        batch_size: Windows in one pass, on each device.
        workers: Loader processes for each device.
        augment: Change the colours of training frames.
        val_samples: Most windows in one validation.
    """

    rig: Rig

    def __init__(
        self,
        sources: list[Source | Path],
        val_sources: list[Source | Path] | None = None,
        batch_size: int = 2,
        workers: int = 4,
        augment: bool = True,
        val_samples: int = 512,
    ) -> None:
        super().__init__(sources, val_sources or [], batch_size, workers, val_samples)
        self.augment = augment

    def setup(self, stage: str) -> None:
        module: Any = self.trainer and self.trainer.lightning_module
        self.open(module.dialogue, module.target_sizes)

    def open(self, dialogue: DialogueSettings, target_sizes: Mapping[str, int]) -> None:
        train, val = ([open_source(s, list(target_sizes)) for s in group] for group in (self.sources, self.val_sources))
        self.rig = train[0].rig
        for source in train:
            refuse_evaluation_data(source.path, source.splits)
        for source in train + val:
            same_shape = source.rig.width * self.rig.height == source.rig.height * self.rig.width
            rig = replace(source.rig, width=self.rig.width, height=self.rig.height) if same_shape else source.rig
            if changed := rig.differences(self.rig):
                raise InputError(
                    f"{source.path}: its camera or steps differ from {train[0].path}'s: {'; '.join(changed)}."
                )
        self.train_set = Windows(train, dialogue, self.rig, target_sizes)
        self.val_set = Windows(val, dialogue, self.rig, target_sizes) if val else self.train_set

    def summary(self) -> list[dict[str, Any]]:
        """What was trained on, for checkpoints and exports."""
        return [
            {"name": s.path.name, "weight": s.weight, "trajectories": len(found), "steps": int(found.lengths.sum())}
            for s, found in zip(self.sources, self.train_set.sources, strict=True)
        ]

    def on_after_batch_transfer(self, batch: Batch, dataloader_idx: int) -> Batch:
        if self.augment and batch.colour is not None:
            batch.frames = augment_colour(batch.frames, batch.colour)
        return batch
