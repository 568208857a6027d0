"""Targets that pretrained models estimate from the frames alone. `models.py` is imported late, as it needs torch."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from geoscaffold.annotation.jobs import Job, Made, Task
from geoscaffold.data.layout import Layout
from geoscaffold.data.packs import Recording
from geoscaffold.digests import Content
from geoscaffold.errors import InputError
from geoscaffold.training.inputs import model_inputs
from geoscaffold.workers import Worker

DEPTH_MODEL = "depth-anything/Depth-Anything-V2-Metric-Indoor-Small-hf"
DETECTOR, SEGMENTER = "IDEA-Research/grounding-dino-tiny", "facebook/sam-vit-base"
BOX_THRESHOLD = 0.3
PROMPTS = {
    "connectivity": ("door", "doorway", "corridor", "hallway", "opening"),
    "traversability": ("floor", "carpet", "rug", "stairs"),
}

# Takes frames and the targets wanted, and gives each target's map for each frame.
Estimator = Callable[[list[np.ndarray], Sequence[str]], dict[str, list[np.ndarray]]]


@dataclass(frozen=True)
class ModelJob(Job):
    device: str | None
    batch_size: int

    @property
    @abstractmethod
    def generator(self) -> str: ...

    @abstractmethod
    def load(self, device: str | None) -> Estimator: ...

    def default_workers(self) -> int:
        import torch

        return max(1, torch.cuda.device_count()) if self.device in (None, "cuda") else 1

    def make(self, source: Layout, tasks: Sequence[Task], worker: Worker) -> Iterator[dict[str, Made] | str]:
        estimate = self.load(worker.device(self.device))
        for task in tasks:
            steps = range(source.lengths[task.index])
            recordings = {name: Recording() for name in task.layers}
            try:
                for first in steps[:: self.batch_size]:
                    frames = source.rgb(task.index, steps[first : first + self.batch_size])
                    for name, maps in estimate(frames, task.layers).items():
                        for values in maps:
                            recordings[name].append(targets={name: values})
            except InputError as error:  # a broken frame
                yield str(error)
            else:
                yield {name: Made(recording, self.generator) for name, recording in recordings.items()}


@dataclass(frozen=True)
class DepthJob(ModelJob):
    model: str
    title = "Depth"

    @property
    def generator(self) -> str:
        return self.model

    def layers(self) -> dict[str, tuple[str, ...]]:
        return {"depth": ("depth",)}

    def settings(self, layer: str) -> dict[str, Any]:
        return {"depth model": self.model}

    def inputs(self, layer: str, tasks: Sequence[Task]) -> dict[str, Content]:
        return model_inputs(self.model)

    def prepare(self, source: Layout, tasks: list[Task]) -> list[Task]:
        from geoscaffold.annotation.models import MetricDepth

        MetricDepth.check(self.model, self.device)
        return tasks

    def load(self, device: str | None) -> Estimator:
        from geoscaffold.annotation.models import MetricDepth

        model = MetricDepth(self.model, device)
        return lambda frames, names: {"depth": model.depth(frames)}


@dataclass(frozen=True)
class MaskJob(ModelJob):
    detector: str
    segmenter: str
    prompts: Mapping[str, Sequence[str]]
    threshold: float
    title = "Masks"

    @property
    def generator(self) -> str:
        return f"{self.detector} + {self.segmenter}"

    def layers(self) -> dict[str, tuple[str, ...]]:
        return {name: (name,) for name in self.prompts}

    def settings(self, layer: str) -> dict[str, Any]:
        models = {"detector": self.detector, "segmenter": self.segmenter}
        return models | {"prompts": self.prompts[layer], "box threshold": self.threshold}

    def inputs(self, layer: str, tasks: Sequence[Task]) -> dict[str, Content]:
        return model_inputs(self.detector) | model_inputs(self.segmenter)

    def prepare(self, source: Layout, tasks: list[Task]) -> list[Task]:
        from geoscaffold.annotation.models import Detector, Segmenter

        Detector.check_prompts(self.detector, self.device, self.prompts)
        Segmenter.check(self.segmenter, self.device)
        return tasks

    def load(self, device: str | None) -> Estimator:
        from geoscaffold.annotation.models import Detector, Segmenter

        detector, segmenter = Detector(self.detector, device), Segmenter(self.segmenter, device)

        def estimate(frames: list[np.ndarray], names: Sequence[str]) -> dict[str, list[np.ndarray]]:
            prompts = {name: self.prompts[name] for name in names}
            return segmenter.masks(frames, detector.boxes(frames, prompts, self.threshold))

        return estimate
