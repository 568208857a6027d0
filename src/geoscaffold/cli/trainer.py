"""Lightning's own command line, with a run folder that resumes and is never overwritten unasked."""

import inspect
import json
import logging
import math
import os
import re
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from lightning.pytorch.callbacks import TQDMProgressBar
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities.exceptions import MisconfigurationException, SIGTERMException

from geoscaffold import bundle
from geoscaffold.callbacks.checkpoint import last_checkpoint
from geoscaffold.callbacks.failure import EndTogether
from geoscaffold.callbacks.rehearsal import Rehearsal
from geoscaffold.callbacks.throughput import Throughput
from geoscaffold.cli.planning import Settings, refusal, without_advice
from geoscaffold.cli.yamlfiles import flatten
from geoscaffold.errors import InputError
from geoscaffold.export.folder import discard
from geoscaffold.files import MANIFEST, read_manifest, write_text
from geoscaffold.outputs import Output, claim
from geoscaffold.provenance import Provenance
from geoscaffold.training.checkpoints import joined, open_checkpoint, remove_shards, write_checkpoint
from geoscaffold.training.identity import RUN
from geoscaffold.training.sharding import Sharded

# How a run is computed may change when it resumes; what it computes may not.
EXECUTION = {"attention", "compile", "checkpointing", "batch_size", "workers", "val_sources", "val_samples"}
EXECUTION |= {"feature_cache", "val_questions", "global_batch"}
KIND, VERSION = "run", 1


def _worth_saying(record: logging.LogRecord) -> bool:
    return not re.search(r"Tip:|TPU available|estimate number of stepping|val_check_interval=1.0", record.getMessage())


def train(arguments: Sequence[str]) -> None:
    logging.getLogger("lightning.pytorch.utilities.rank_zero").addFilter(_worth_saying)
    with without_advice():
        cli = _CommandLine(arguments)
        strategy: Any = cli.trainer.strategy
        launches = cli.trainer.num_devices > 1 and not strategy.cluster_environment.creates_processes_externally
        if launches and sys.argv[2:] != list(arguments):
            raise InputError(
                "Lightning starts a process for each device by repeating the command line, which here is not "
                "`lightning fit`. Run that, or set trainer.devices to 1."
            )
        try:
            cli.train()
        except SIGTERMException:  # its status is 0, which would pass for a finished run
            sys.exit(128 + signal.SIGTERM)
        except (ValueError, MisconfigurationException) as error:
            # Lightning checks some settings only once it has the data, and quotes their names.
            quoted = set(re.findall(r"`(\w+)", str(error)))
            if isinstance(error, InputError) or quoted.isdisjoint(cli.config.trainer.keys()):
                raise
            raise InputError(f"trainer: {error}") from None


class _Progress(TQDMProgressBar):
    def get_metrics(self, trainer: Any, module: Any) -> dict[str, Any]:
        """Less the logger's version, which is the name of its folder and would show as `v_num=oard`."""
        return {name: value for name, value in super().get_metrics(trainer, module).items() if name != "v_num"}


class _Checkpoints(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        write_checkpoint(checkpoint, Path(path))

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        return joined(open_checkpoint(Path(path)))

    def remove_checkpoint(self, path: Any) -> None:
        super().remove_checkpoint(path)
        remove_shards(Path(path))


class _CommandLine(Settings):
    def instantiate_trainer(self, **options: Any) -> Any:
        out, settings = self.config.out, self.config_init.trainer
        if settings.default_root_dir is not None:
            raise InputError("Name the run's folder with --out, not with trainer.default_root_dir.")
        self.plan, remedies = self.planned(self.present())
        if not self.plan.fits:
            raise InputError(f"{refusal(self.plan, remedies)}\n--gpu_gib overrides the memory that the plan counts on.")
        layout, data = self.plan.layout, self.datamodule
        data.global_batch, data.batch_size = self.plan.global_batch, layout.batch_size
        self.model.checkpointing, self.model.disposable = layout.checkpointing, True
        options["accumulate_grad_batches"] = layout.passes
        if layout.sharded and not isinstance(settings.strategy, Sharded):
            options["strategy"] = Sharded()
        if settings.logger in (None, True):
            options["logger"] = TensorBoardLogger(out, name="", version="tensorboard", default_hp_metric=False)
        callbacks = self.trainer_defaults["callbacks"] = [Rehearsal(self.plan), Throughput(), EndTogether()]
        if settings.enable_progress_bar is not False:
            callbacks.append(_Progress(refresh_rate=1 if sys.stdout.isatty() else 200))
        plugins = (
            settings.plugins if isinstance(settings.plugins, list) else [settings.plugins] * bool(settings.plugins)
        )
        options |= {"default_root_dir": out, "plugins": [*plugins, _Checkpoints()]}
        trainer = LightningCLI.instantiate_trainer(self, **options)
        if isinstance(trainer.strategy, DDPStrategy):  # else every gradient is kept twice
            trainer.strategy._ddp_kwargs.setdefault("gradient_as_bucket_view", True)
        return trainer

    def train(self) -> None:
        out, overwrite, last = Path(self.config.out), self.config.overwrite, last_checkpoint(self.trainer)
        inputs = _strings([self.config.ckpt_path, self._identity()])
        if overwrite and (inside := [path for path in inputs if _inside(path, out)]):
            raise InputError(
                f"{out}: --overwrite would delete {inside[0]}, which this run reads. Choose another --out."
            )
        exported = (out / "export" / bundle.HEADER).is_file()
        if exported and not last.exists() and not overwrite:
            raise InputError(
                f"{out}: holds an export but no checkpoint to resume. Choose another --out, or pass --overwrite."
            )
        resume = self.config.ckpt_path or (last if last.exists() and not overwrite else None)
        first = not any(int(os.environ.get(name, 0)) for name in ("RANK", "SLURM_PROCID", "NODE_RANK", "LOCAL_RANK"))
        # A run that failed before its first checkpoint has no results to protect.
        fresh = not any(last.parent.glob("[!.]*.ckpt"))
        with claim(out, RUN, Provenance(self._recorded(out)), overwrite or fresh) if first else nullcontext():
            if first:
                print(self.plan, flush=True)
                Output(out).replace()
                Output(out).expect(out / "config.yaml", last)
                if exported and overwrite:
                    discard(out / "export")
                write_text(out / "config.yaml", self._dump("yaml"))
            try:
                self.trainer.fit(self.model, datamodule=self.datamodule, ckpt_path=resume)
            finally:
                Output(out).expect(*RUN.written(out))

    def _dump(self, format: str) -> str:
        config = self.config.clone()
        config.overwrite, config.ckpt_path = False, None
        return self.parser.dump(config, format=format, skip_unset=False)

    def _identity(self) -> dict[str, Any]:
        config = json.loads(self._dump("json"))
        identity = {"seed_everything": config["seed_everything"]}
        for part in ("model", "data"):
            identity |= {f"{part}.{k}": v for k, v in config[part]["init_args"].items() if k not in EXECUTION}
        for name, value in flatten(identity).items():
            if isinstance(value, float) and not math.isfinite(value):
                raise InputError(f"{name} must be a finite number, not {value}.")
        return identity

    def _recorded(self, out: Path) -> dict[str, Any]:
        """The identity, less the settings that are newer than the run in `out` and were left at their defaults."""
        identity = self._identity()
        earlier = read_manifest(out, KIND, VERSION) if (out / MANIFEST).is_file() else identity
        defaults = {
            f"{part}.{name}": parameter.default
            for part, built in (("model", self.model), ("data", self.datamodule))
            for name, parameter in inspect.signature(type(built)).parameters.items()
        }
        return {key: value for key, value in identity.items() if key in earlier or value != defaults.get(key)}


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)


def _inside(path: str, folder: Path) -> bool:
    return os.path.exists(path) and Path(path).resolve().is_relative_to(folder.resolve())  # noqa: PTH110 (any text)
