"""Exports the policy when training ends."""

import gc
from pathlib import Path

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from geoscaffold.bundle import HEADER, read_header
from geoscaffold.callbacks.checkpoint import last_checkpoint
from geoscaffold.errors import InputError
from geoscaffold.export.checkpoint import export_checkpoint
from geoscaffold.files import check_format, read_json, write_json
from geoscaffold.memory import GIB, free_memory
from geoscaffold.outputs import Output
from geoscaffold.provenance import Provenance
from geoscaffold.training.checkpoints import open_checkpoint
from geoscaffold.training.inputs import content_of

KIND, VERSION = "exported checkpoint", 1
EXPORTED = ".exported.json"  # in the run's folder: the digests of the export and of its checkpoint


class ExportAtEnd(Callback):
    """Writes the run's `export` folder, exactly as the `export` command would.

    It takes the best checkpoint of the first `ModelCheckpoint` that monitors a score, and otherwise the last.
    """

    _trained = False

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._weight_bytes = sum(weight.numel() * weight.itemsize for weight in module.parameters())

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._trained = True

    def on_fit_end(self, trainer: Trainer, module: LightningModule) -> None:
        if trainer.is_global_zero and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            run = Output(Path(trainer.default_root_dir))
            if run.replacing and last_checkpoint(trainer).exists():
                raise InputError(
                    f"{run.folder}: is unchanged, since this run has no step to take and so no checkpoint."
                )
            out, (checkpoint, why) = run.folder / "export", self._choose(trainer)
            step = open_checkpoint(checkpoint)["global_step"]
            if not run.replacing and self._holds(out, checkpoint, step):
                print(f"This run has finished, and {out} is up to date.")
                return
            export_checkpoint(checkpoint, out, overwrite=True, device=self._device(trainer.strategy.root_device))
            record = {"kind": KIND, "version": VERSION, **_made(out, checkpoint).record()}
            run.write(run.folder / EXPORTED, write_json, record)
            print(f"Exported step {step:,}{why} to {out}")

    def _choose(self, trainer: Trainer) -> tuple[Path, str]:
        last = last_checkpoint(trainer)
        if not self._trained and trainer.ckpt_path and Path(trainer.ckpt_path).resolve() != last.resolve():
            return Path(trainer.ckpt_path), ""
        for saver in trainer.checkpoint_callbacks:
            if (
                isinstance(saver, ModelCheckpoint)
                and saver.monitor not in (None, "step", "epoch")
                and saver.best_model_path
            ):
                best = Path(saver.best_model_path)
                if not best.is_file():
                    raise InputError(
                        f"{best}: is the best checkpoint by {saver.monitor}, and is gone. "
                        f"`geoscaffold export {last} --out DIR` exports the last one."
                    )
                return best, f", the best by {saver.monitor},"
        return last, ""

    def _holds(self, out: Path, checkpoint: Path, step: int) -> bool:
        if not (out / HEADER).is_file():
            return False
        if not (path := out.with_name(EXPORTED)).exists():  # as in the first release's runs
            return not self._trained and read_header(out)["training"]["steps"] == step
        check_format(path, record := read_json(path), KIND, VERSION)
        return not _made(out, checkpoint).differences(record)

    def _device(self, trained_on: torch.device) -> str:
        """The CPU, for a model that fitted its GPUs only in shards."""
        if trained_on.type == "cuda":
            gc.collect()
            torch.cuda.empty_cache()
        return str(trained_on) if self._weight_bytes + 4 * GIB < free_memory(trained_on)[0] else "cpu"


def _made(export: Path, checkpoint: Path) -> Provenance:
    return Provenance(inputs={"export": content_of(export), "checkpoint": content_of(checkpoint)})
