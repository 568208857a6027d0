"""The paper's Figure 3 in TensorBoard."""

from typing import Any

from lightning.pytorch import Callback, Trainer

from geoscaffold.pictures import sheet, target_picture
from geoscaffold.training.execution import aside

ROWS = 6


class GeometryPictures(Callback):
    """At each validation, shows frames beside their targets and what the heads decode. Needs the scaffold's heads."""

    def on_validation_batch_end(  # type: ignore[override]
        self, trainer: Trainer, module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if batch_idx:
            return
        with aside(module):
            if not (batch.targets and trainer.is_global_zero):
                return
            decoded = module.learner.supervision["scaffold"].maps(module.learner.policy(batch, module.flex))
        frames = batch.frames[batch.history_count :]
        rows = []
        for turn in range(len(frames))[:: max(1, len(frames) // ROWS)][:ROWS]:
            row = [frames[turn].cpu().numpy()]
            for name, maps in decoded.items():
                target = target_picture(name, batch.targets[name][turn].cpu().numpy())
                row += [target if batch.known[name][turn] else None, target_picture(name, maps[turn].cpu().numpy())]
            rows.append(row)
        module.log_picture(
            "geometry", sheet(rows, ["RGB", *(title for name in decoded for title in (name, "decoded"))])
        )
