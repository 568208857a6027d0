"""Lightning's own command line, with a run folder that resumes and is never overwritten unasked."""

import inspect
import json
import logging
import math
import os
import re
import signal
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from jsonargparse._deprecated import JsonargparseDeprecationWarning
from lightning.pytorch.callbacks import TQDMProgressBar
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from lightning.pytorch.utilities.exceptions import MisconfigurationException, SIGTERMException

from geoscaffold import bundle
from geoscaffold.callbacks.checkpoint import last_checkpoint
from geoscaffold.callbacks.failure import EndTogether
from geoscaffold.callbacks.throughput import Throughput
from geoscaffold.cli.parsing import CALLBACKS, PROGRAM, Parser, cause
from geoscaffold.cli.yamlfiles import flatten
from geoscaffold.data.loading import SampleData
from geoscaffold.errors import InputError, require_within, unknown
from geoscaffold.export.folder import discard
from geoscaffold.files import MANIFEST, read_manifest, write_text
from geoscaffold.outputs import Output, claim
from geoscaffold.provenance import Provenance
from geoscaffold.training.checkpoints import TOKENIZER, joined, open_checkpoint, remove_shards, write_checkpoint
from geoscaffold.training.identity import RUN
from geoscaffold.training.sharding import Sharded
from geoscaffold.training.stage import Stage

# How a run is computed may change when it resumes; what it computes may not.
EXECUTION = {"attention", "compile", "checkpointing", "batch_size", "workers", "val_sources", "val_samples"}
EXECUTION |= {"feature_cache", "val_questions"}
KIND, VERSION = "run", 1
STRATEGIES = ("auto", "ddp", "ddp_find_unused_parameters_true", "fsdp")
ADVICE = (
    r".*does not have many workers",
    r".*is smaller than the logging interval",
    r".*resuming from a checkpoint that ended before the epoch ended",  # the data module keeps its own place
    r".*Trying to infer the `batch_size`",
    r".*LeafSpec",
    r"LightningCLI's args parameter",
)


def _worth_saying(record: logging.LogRecord) -> bool:
    return not re.search(r"Tip:|TPU available|estimate number of stepping|val_check_interval=1.0", record.getMessage())


def train(arguments: Sequence[str]) -> None:
    logging.getLogger("lightning.pytorch.utilities.rank_zero").addFilter(_worth_saying)
    with warnings.catch_warnings():
        for message in ADVICE:
            warnings.filterwarnings("ignore", message)
        warnings.filterwarnings("ignore", category=JsonargparseDeprecationWarning)  # of calls that Lightning makes
        try:
            cli = _CommandLine(
                Stage,
                SampleData,
                args=list(arguments),
                run=False,
                subclass_mode_model=True,
                subclass_mode_data=True,
                seed_everything_default=0,
                save_config_callback=None,
                auto_configure_optimizers=False,
                load_from_checkpoint_support=False,
                parser_kwargs={"prog": PROGRAM, "description": "Train a depth tokenizer or a policy."},
            )
        except (ValueError, MisconfigurationException) as error:  # nothing has been read yet but the settings
            raise cause(error) or InputError(str(error)) from None
        strategy: Any = cli.trainer.strategy
        if isinstance(strategy, Sharded) and cli.model.kind == TOKENIZER:
            raise InputError("trainer.strategy: the depth tokenizer is too small to shard. Use ddp.")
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


class _CommandLine(LightningCLI):
    def init_parser(self, **options: Any) -> LightningArgumentParser:
        parser = Parser(**options)
        parser.add_argument("-c", "--config", action="config", help="A YAML file. Later ones override earlier ones.")
        return parser

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("--out", type=str, required=True, help="The run's folder. The same command resumes it.")
        parser.add_argument("--overwrite", action="store_true", help="Delete the run's results and start afresh.")
        parser.add_argument("--ckpt_path", type=str | None, help="Resume from this checkpoint instead of the last.")
        for name, callback in CALLBACKS.items():
            parser.add_lightning_class_args(callback, name)
        parser.set_defaults(
            {
                "trainer.use_distributed_sampler": False,  # the data module shares out its own batches
                "trainer.num_sanity_val_steps": 0,
                "trainer.log_every_n_steps": 10,
                "trainer.enable_model_summary": False,
            }
        )

    def instantiate_trainer(self, **options: Any) -> Any:
        out, settings = self.config.out, self.config_init.trainer
        if settings.default_root_dir is not None:
            raise InputError("Name the run's folder with --out, not with trainer.default_root_dir.")
        counts = {name: settings[name] for name in ("accumulate_grad_batches", "log_every_n_steps")}
        require_within("trainer", 1, math.inf, **counts)
        if settings.logger in (None, True):
            options["logger"] = TensorBoardLogger(out, name="", version="tensorboard", default_hp_metric=False)
        callbacks = self.trainer_defaults["callbacks"] = [Throughput(), EndTogether()]
        if settings.enable_progress_bar is not False:
            callbacks.append(_Progress(refresh_rate=1 if sys.stdout.isatty() else 200))
        options["strategy"] = _strategy(settings.strategy)
        plugins = (
            settings.plugins if isinstance(settings.plugins, list) else [settings.plugins] * bool(settings.plugins)
        )
        trainer = super().instantiate_trainer(**options, default_root_dir=out, plugins=[*plugins, _Checkpoints()])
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


def _strategy(wanted: Any) -> Any:
    if wanted == "fsdp":
        return Sharded()
    if wanted in STRATEGIES or isinstance(wanted, Sharded | DDPStrategy | SingleDeviceStrategy):
        return wanted
    raise unknown("trainer.strategy", wanted if isinstance(wanted, str) else type(wanted).__name__, STRATEGIES)


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)


def _inside(path: str, folder: Path) -> bool:
    return os.path.exists(path) and Path(path).resolve().is_relative_to(folder.resolve())  # noqa: PTH110 (any text)
