"""VEME's Figure 5, and how well episodic features find their own episodes."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, Trainer
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from geoscaffold.data.loading import Draw
from geoscaffold.data.windows import SENSED, Windows
from geoscaffold.errors import InputError
from geoscaffold.files import write_json
from geoscaffold.methods.veme.losses import Frames
from geoscaffold.methods.veme.memory import GROUNDED
from geoscaffold.outputs import Output
from geoscaffold.training.execution import aside
from geoscaffold.window import walk_key

SEARCHED = 20_000  # trajectories of each source, for the episodes to show


class EpisodicPictures(Callback):
    """At each validation, draws the final episodic features of some episodes, and scores their retrieval.

    The results go to TensorBoard, and the latest to `episodic.png` and `episodic.json` in the run's folder.

    Args:
        scenes: Most scenes to take episodes from.
        episodes: Most episodes of each.
    """

    def __init__(self, scenes: int = 10, episodes: int = 12) -> None:
        if min(scenes, episodes) < 2:
            raise InputError("EpisodicPictures compares at least 2 scenes and 2 episodes of each.")
        self.scenes, self.episodes = scenes, episodes
        self._unwritten: tuple[np.ndarray, dict[str, Any]] | None = None

    def on_validation_epoch_end(self, trainer: Trainer, module: Any) -> None:
        if not module.veme or not module.veme.episodic_weight or trainer.sanity_checking:
            return
        chosen = self._choose(module.data.val_set)
        if len(chosen) < 3:
            return
        with aside(module):
            if trainer.is_global_zero:
                self._show(module, chosen)
                self._write(trainer)

    def on_fit_end(self, trainer: Trainer, module: Any) -> None:
        self._write(trainer)

    def _write(self, trainer: Trainer) -> None:
        """Not before this run has a checkpoint, if the folder still holds another's."""
        if self._unwritten and not (run := Output(Path(trainer.default_root_dir))).replacing:
            (picture, scores), self._unwritten = self._unwritten, None
            run.write(run.folder / "episodic.png", Image.fromarray(picture).save)
            run.write(run.folder / "episodic.json", write_json, scores)

    def _choose(self, data: Windows) -> list[tuple[str, Draw]]:
        """The scene and last window of different walks that have points."""
        found: dict[str, dict[str, Draw]] = defaultdict(dict)
        for number, source in enumerate(data.sources):
            trained_on = np.flatnonzero(source.instruction_counts)[:SEARCHED].tolist()
            for index in trained_on if source.targets >= SENSED else []:
                walk = source[index]
                if (walk.scene in found or len(found) < self.scenes) and len(found[walk.scene]) < self.episodes:
                    found[walk.scene][walk_key(walk.scene, walk.actions)] = data.last_window(number, index)
        return [(scene, draw) for scene, draws in found.items() for draw in draws.values()]

    def _show(self, module: Any, chosen: list[tuple[str, Draw]]) -> None:
        learner, size = module.learner, module.data.batch_size
        traces, frames, owners = [], [], []
        for start in range(0, len(chosen), size):
            batch = module.data.val_set[[draw for _, draw in chosen[start : start + size]]].to(module.device)
            outputs = learner.policy(batch, module.flex)
            traces.append(learner.supervision["veme"].traces(outputs, batch)[0])
            frames.append(outputs.notes[GROUNDED])
            owners.append(start + Frames.of(batch).sample)
        features, seen = (F.normalize(torch.cat(parts).cpu().double(), dim=1) for parts in (traces, frames))
        names, scenes = np.unique([scene for scene, _ in chosen], return_inverse=True)
        scores = retrieval(features, seen, torch.cat(owners).cpu(), torch.from_numpy(scenes))
        for logger in module.loggers:
            logger.log_metrics({f"{module.phase}/episodic_{k}": v for k, v in scores.items()}, module.global_step)
        picture = figure(features.numpy(), scenes, [Path(name).stem for name in names])
        module.log_picture("episodic", picture)
        header = {"kind": "episodic-retrieval", "version": 1, "step": module.global_step, "data": module.phase}
        self._unwritten = picture, header | {"scenes": len(names), "episodes": len(chosen)} | scores


def retrieval(features: Tensor, frames: Tensor, owners: Tensor, scenes: Tensor) -> dict[str, float]:
    """How often an episode's nearest frame, among those of its scene, is its own; and how often a random one is."""
    same_scene, own = scenes[:, None] == scenes[owners], torch.arange(len(features))[:, None] == owners
    nearest = (features @ frames.T).masked_fill(~same_scene, -torch.inf).argmax(1, keepdim=True)
    return {
        "retrieval": own.gather(1, nearest).float().mean().item(),
        "chance": (own.sum(1) / same_scene.sum(1)).mean().item(),
    }


def figure(features: np.ndarray, scenes: np.ndarray, names: list[str]) -> np.ndarray:
    """A t-SNE map of unit `features` coloured by scene, beside their distances within and between scenes."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure
    from sklearn.manifold import TSNE

    distances = np.sqrt((2 - 2 * features @ features.T).clip(0))
    perplexity = min(30, (len(features) - 1) / 3)
    mapper = TSNE(perplexity=max(1, perplexity), metric="precomputed", init="random", method="exact", random_state=0)
    places = mapper.fit_transform(distances)
    page = Figure((11, 4.2), layout="constrained")
    left, right = page.subplots(1, 2)
    for scene, name in enumerate(names):
        left.scatter(*places[scenes == scene].T, s=22, label=name.replace("$", r"\$"))
    left.set(title="Episodic features (t-SNE)", xticks=[], yticks=[])
    left.legend(fontsize="x-small", loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    first, second = np.triu_indices(len(features), 1)
    pairs, within = distances[first, second], scenes[first] == scenes[second]
    bins = np.linspace(0, max(pairs.max(), 1e-6), 31).tolist()
    for chosen, label, colour in ((within, "same scene", "tab:blue"), (~within, "different scenes", "tab:red")):
        if chosen.any():
            right.hist(pairs[chosen], bins, density=True, alpha=0.6, color=colour, label=label)
    right.set(title="Distances between episodes", xlabel="distance between unit features", ylabel="density")
    right.legend(frameon=False)
    canvas = FigureCanvasAgg(page)
    canvas.draw()
    return np.array(canvas.buffer_rgba())[..., :3]
