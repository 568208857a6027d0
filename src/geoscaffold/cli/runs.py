"""A run's folder while `fit` has it. Its first result, which replaces an earlier run's, is a checkpoint."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.plugins.io import TorchCheckpointIO

from geoscaffold import bundle
from geoscaffold.errors import InputError
from geoscaffold.export.folder import discard
from geoscaffold.files import matching, write_text
from geoscaffold.outputs import Output
from geoscaffold.training.checkpoints import joined, open_checkpoint, remove_checkpoint, write_checkpoint

CONFIG = "config.yaml"


class Run(Output):
    @property
    def is_exported(self) -> bool:
        return (self.folder / "export" / bundle.HEADER).is_file()

    @property
    def has_checkpoint(self) -> bool:
        known = [*matching(self.folder, ["checkpoints/*.ckpt"]), *self.recorded()]
        return any(path.suffix == ".ckpt" and path.exists() for path in known)

    def replace(self) -> None:
        if self.replacing and self.is_exported:
            discard(self.folder / "export")
        super().replace()

    def refuse_links(self, paths: Iterable[Path]) -> None:
        """`checkpoints` may be a link to another disk, where this run's own must still make way for their successors.

        An earlier run's are safe there, since `claim` has refused to replace them.
        """


class Checkpoints(TorchCheckpointIO):
    """Every checkpoint goes through the run's ledger, whichever callback saves it."""

    def __init__(self, run: Run) -> None:
        super().__init__()
        self.run = run

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        write_checkpoint(checkpoint, Path(path), self.run)

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        return joined(open_checkpoint(Path(path)))

    def remove_checkpoint(self, path: Any) -> None:
        remove_checkpoint(Path(path), self.run)


class Records(Callback):
    """Keeps the folder's `config.yaml`, logs and manifest true to what has been trained."""

    def __init__(self, run: Run, config: str, log: TensorBoardLogger | None) -> None:
        self.run, self.config, self.log = run, config, log
        self._trained = self._noted = False

    @contextmanager
    def kept(self, module: Any) -> Iterator[None]:
        """For the first process, around `fit`. One that trained nothing, or replaced nothing, leaves no log."""
        logs = self._open_log()
        try:
            yield
            self._trained |= not (self.run.folder / CONFIG).exists()
        finally:
            if self._trained and not self.run.replacing:
                self._note(module)
            else:
                with suppress(InputError, OSError):  # what ended the run matters more
                    self.run.remove(*logs)

    def on_fit_start(self, trainer: Trainer, module: Any) -> None:
        for saver in _savers(trainer):
            if Path(saver.dirpath or "").resolve().is_relative_to(self.run.folder.resolve()):
                saver.file_exists = partial(self._is_taken, saver.file_exists)  # type: ignore[method-assign]

    def on_load_checkpoint(self, trainer: Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        """Lightning would forget the best checkpoints of a run whose folder has moved, or is spelled anew."""
        for saver in _savers(trainer):
            state = checkpoint.get("callbacks", {}).get(saver.state_key)
            if state and state["dirpath"] != saver.dirpath:
                here = {path: str(Path(saver.dirpath or "", Path(path).name)) for path in state["best_k_models"]}
                if self.run.replacing or not all(Path(path).exists() for path in here.values()):
                    here = {}  # they are in another run's folder
                else:
                    state["dirpath"] = saver.dirpath
                state["best_k_models"] = {here[path]: state["best_k_models"][path] for path in here}
                state |= {name: here.get(state[name], "") for name in ("best_model_path", "kth_best_model_path")}
                state["last_model_path"] = ""

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        self._trained = True
        if trainer.is_global_zero and not self._noted and not self.run.replacing:
            self._note(module)

    def _note(self, module: Any) -> None:
        if not self._noted:
            self._noted = True
            self.run.write(self.run.folder / CONFIG, write_text, self.config)
            self.run.learn(module.origin.inputs)

    def _open_log(self) -> set[Path]:
        if not self.log:
            return set()
        folder = self.run.folder / "tensorboard"
        earlier, settings = set(folder.glob("*")), folder / self.log.NAME_HPARAMS_FILE
        self.log.experiment.flush()
        logs = {settings, *folder.glob("events.*")} - earlier
        self.run.expect(settings, *logs)
        return logs

    def _is_taken(self, exists: Callable[[Any, Trainer], bool], path: Any, trainer: Trainer) -> bool:
        """The earlier run's `best.ckpt` is about to go, so this run's need not become `best-v1.ckpt`."""
        return not trainer.strategy.broadcast(self.run.replacing) and exists(path, trainer)


def _savers(trainer: Trainer) -> list[ModelCheckpoint]:
    return [callback for callback in trainer.checkpoint_callbacks if isinstance(callback, ModelCheckpoint)]
