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
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from lightning.pytorch.callbacks import TQDMProgressBar
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities.exceptions import MisconfigurationException, SIGTERMException

from geoscaffold import bundle
from geoscaffold.callbacks.checkpoint import last_checkpoint
from geoscaffold.callbacks.failure import EndTogether
from geoscaffold.callbacks.rehearsal import Rehearsal
from geoscaffold.callbacks.throughput import Throughput
from geoscaffold.cli.planning import Settings, refusal, without_advice
from geoscaffold.cli.runs import Checkpoints, Records, Run
from geoscaffold.cli.yamlfiles import flatten
from geoscaffold.errors import InputError
from geoscaffold.outputs import Output, claim
from geoscaffold.provenance import Provenance
from geoscaffold.training.checkpoints import checkpoint_file
from geoscaffold.training.identity import RUN, binds_run
from geoscaffold.training.inputs import fit_origin
from geoscaffold.training.sharding import Sharded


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


class _CommandLine(Settings):
    def instantiate_trainer(self, **options: Any) -> Any:
        # As Lightning spells it. A link that `..` follows is not resolved.
        out, settings = os.path.normpath(Path(self.config.out).expanduser()), self.config_init.trainer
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
        log = None
        if settings.logger in (None, True):
            log = options["logger"] = TensorBoardLogger(out, name="", version="tensorboard", default_hp_metric=False)
        self.records = Records(Run(Path(out)), self._dump("yaml"), log)
        callbacks = [Rehearsal(self.plan), self.records, Throughput(), EndTogether()]
        self.trainer_defaults["callbacks"] = callbacks
        if settings.enable_progress_bar is not False:
            callbacks.append(_Progress(refresh_rate=1 if sys.stdout.isatty() else 200))
        plugins = (
            settings.plugins if isinstance(settings.plugins, list) else [settings.plugins] * bool(settings.plugins)
        )
        options |= {"default_root_dir": out, "plugins": [*plugins, Checkpoints(self.records.run)]}
        trainer = LightningCLI.instantiate_trainer(self, **options)
        if isinstance(trainer.strategy, DDPStrategy):  # else every gradient is kept twice
            trainer.strategy._ddp_kwargs.setdefault("gradient_as_bucket_view", True)
        return trainer

    def train(self) -> None:
        run, overwrite, last = self.records.run, self.config.overwrite, last_checkpoint(self.trainer)
        out, settings = run.folder, self._bound()
        if overwrite and (
            inside := [path for path in _strings([self.config.ckpt_path, settings]) if _inside(path, out)]
        ):
            raise InputError(
                f"{out}: --overwrite would delete {inside[0]}, which this run reads. Choose another --out."
            )
        if overwrite:
            Output(out).refuse_links([out / "export" / bundle.HEADER] * run.is_exported)
        elif run.is_exported and not last.exists() and not self.config.ckpt_path:
            raise InputError(
                f"{out}: holds an export but no checkpoint to resume. Choose another --out, or pass --overwrite."
            )
        resume = last if last.exists() and not overwrite else None
        if self.config.ckpt_path:
            resume = checkpoint_file(Path(self.config.ckpt_path))
        with ExitStack() as stack:
            if not any(int(os.environ.get(name, 0)) for name in ("RANK", "SLURM_PROCID", "NODE_RANK", "LOCAL_RANK")):
                self.model.origin = fit_origin(flatten(settings), self.model.targets)
                job = Provenance(settings, self.model.origin.inputs, self._defaults(settings))
                # A run that failed before its first checkpoint has no results to protect.
                stack.enter_context(claim(out, RUN, job, overwrite or not (run.has_checkpoint or run.is_exported)))
                print(self.plan, flush=True)
                if resume == last and run.changed([last]):  # its user has touched it, or put an earlier one there
                    run.add(last)
                stack.enter_context(self.records.kept(self.model))
            self.trainer.fit(self.model, datamodule=self.datamodule, ckpt_path=resume)

    def _dump(self, format: str) -> str:
        config = self.config.clone()
        config.overwrite, config.ckpt_path = False, None
        return self.parser.dump(config, format=format, skip_unset=False)

    def _bound(self) -> dict[str, Any]:
        """The settings with which the run must be resumed."""
        config = json.loads(self._dump("json"))
        settings = {"seed_everything": config["seed_everything"]}
        for part in ("model", "data"):
            given = {"class_path": config[part]["class_path"], **config[part]["init_args"]}
            settings |= {f"{part}.{name}": value for name, value in given.items() if binds_run(f"{part}.{name}")}
        for name, value in flatten(settings).items():
            if isinstance(value, float) and not math.isfinite(value):
                raise InputError(f"{name} must be a finite number, not {value}.")
        return settings

    def _defaults(self, settings: dict[str, Any]) -> dict[str, Any]:
        """What a setting is taken to have been in a run that is older than it."""
        defaults = {name: value for name, value in settings.items() if name.endswith(".class_path")}
        for part, built in (("model", self.model), ("data", self.datamodule)):
            parameters = inspect.signature(type(built)).parameters
            defaults |= {f"{part}.{name}": parameter.default for name, parameter in parameters.items()}
        return defaults


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)


def _inside(path: str, folder: Path) -> bool:
    return os.path.exists(path) and Path(path).resolve().is_relative_to(folder.resolve())  # noqa: PTH110 (any text)
