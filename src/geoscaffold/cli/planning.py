"""The settings of `lightning fit`, parsed and planned. `plan` stops here, and `fit` goes on to build a trainer."""

import json
import logging
import math
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import psutil
import torch
from jsonargparse._deprecated import JsonargparseDeprecationWarning
from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from geoscaffold.cli.parsing import CALLBACKS, PROGRAM, Parser, cause
from geoscaffold.data.loading import SampleData
from geoscaffold.errors import InputError, require_within, unknown
from geoscaffold.memory import GIB
from geoscaffold.training.plan import Hardware, Job, Plan
from geoscaffold.training.sharding import Sharded
from geoscaffold.training.stage import Stage

STRATEGIES = ("auto", "ddp", "ddp_find_unused_parameters_true", "fsdp")
USABLE = 0.985  # GiB that CUDA offers for each GB in a card's name
NODE = 8  # GPUs, where the settings do not say
ADVICE = (
    r".*does not have many workers",
    r".*is smaller than the logging interval",
    r".*resuming from a checkpoint that ended before the epoch ended",  # the data module keeps its own place
    r".*Trying to infer the `batch_size`",
    r".*LeafSpec",
    r"LightningCLI's args parameter",
)


@contextmanager
def without_advice() -> Iterator[None]:
    with warnings.catch_warnings():
        for message in ADVICE:
            warnings.filterwarnings("ignore", message)
        warnings.filterwarnings("ignore", category=JsonargparseDeprecationWarning)  # of calls that Lightning makes
        yield


class Settings(LightningCLI):
    """Parses the options, and builds the model's and the data's settings from them. It reads no weights or data."""

    def __init__(self, arguments: Sequence[str]) -> None:
        try:
            super().__init__(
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

    def init_parser(self, **options: Any) -> LightningArgumentParser:
        parser = Parser(**options)
        parser.add_argument("-c", "--config", action="config", help="A YAML file. Later ones override earlier ones.")
        return parser

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("--out", type=str, required=True, help="The run's folder. The same command resumes it.")
        parser.add_argument("--overwrite", action="store_true", help="Start afresh, in place of the run's results.")
        parser.add_argument("--ckpt_path", type=str | None, help="Resume from this checkpoint instead of the last.")
        parser.add_argument("--gpu_gib", type=float | None, help="Plan for this much memory on each device.")
        for name, callback in CALLBACKS.items():
            parser.add_lightning_class_args(callback, name)
        parser.set_defaults(
            {
                "trainer.accumulate_grad_batches": None,  # the plan's to choose
                "trainer.use_distributed_sampler": False,  # the data module shares out its own batches
                "trainer.num_sanity_val_steps": 0,  # the rehearsal validates, and on resuming too
                "trainer.log_every_n_steps": 10,
                "trainer.enable_model_summary": False,
            }
        )

    def instantiate_trainer(self, **options: Any) -> Any:
        return None

    def present(self) -> Hardware:
        """By total memory, not free memory: every process of a run plans for itself, and all must agree."""
        settings = self.config_init.trainer
        with _quietly():
            probe = Trainer(
                **{name: settings[name] for name in ("accelerator", "devices", "num_nodes")}, barebones=True
            )
        if probe.strategy.root_device.type == "cuda":
            memory = min(torch.cuda.get_device_properties(index).total_memory for index in probe.device_ids)
        else:
            memory = psutil.virtual_memory().total // probe.num_devices
        cuda = probe.strategy.root_device.type == "cuda"
        return Hardware(probe.num_devices * probe.num_nodes, probe.num_devices, self._gib(memory / GIB), cuda)

    def described(self, text: str) -> Hardware:
        """Those of the GPUs in `text` that the settings use."""
        found = re.fullmatch(r"\s*(?:(\d+)\s*[x*\u00d7]\s*)?(\d+(?:\.\d+)?)\s*(?:gi?b?)?\s*", text, re.IGNORECASE)
        if not found or not found[1] or not 0 < int(found[1]) <= 4096 or not float(found[2]):
            raise InputError(f"--gpus takes a count and each one's memory in GB, such as 4x48, not {text!r}.")
        settings, count = self.config_init.trainer, int(found[1])
        if settings.accelerator == "cpu":
            raise InputError("--gpus does not apply, because these settings train on the CPU. Leave it out.")
        wanted = settings.devices
        if isinstance(wanted, str) and "," in wanted:
            wanted = wanted.strip(", ").split(",")
        if str(wanted) not in ("auto", "-1"):
            per_node = len(wanted) if isinstance(wanted, list) else int(wanted)
            if not 0 < (used := per_node * settings.num_nodes) <= count:
                raise InputError(f"trainer.devices and trainer.num_nodes ask for {used} GPUs, and --gpus has {count}.")
        else:
            used, per_node = count, math.ceil(count / max(settings.num_nodes, math.ceil(count / NODE)))
        return Hardware(used, per_node, self._gib(USABLE * float(found[2])), cuda=True)

    def _gib(self, present: float) -> float:
        if (wanted := self.config.gpu_gib) is not None and not 0 < wanted < math.inf:
            raise InputError(f"--gpu_gib must be a positive number, not {wanted}.")
        return wanted or present

    def planned(self, hardware: Hardware) -> tuple[Plan, list[str]]:
        """The plan and, if it does not fit, what would."""
        settings, model, data = self.config_init.trainer, self.model, self.datamodule
        counts = {name: settings[name] for name in ("accumulate_grad_batches", "log_every_n_steps")}
        require_within("trainer", 1, math.inf, **counts)
        half, walking = model.computes_in_half(settings.precision), self.config_init.closed_loop
        footprint, sharded = model.footprint(data, half, hardware.cuda), _shards(settings.strategy)
        if sharded and footprint.unshardable:
            raise InputError(f"trainer.strategy: {footprint.unshardable}")
        job = Job(
            data.global_batch,
            data.batch_size,
            settings.accumulate_grad_batches,
            model.checkpointing,
            sharded,
            streams=walking.streams if walking.episodes else 0,
            habitat=walking.options.simulator == "habitat",
            workers=data.workers,
            steps=settings.max_steps if settings.max_steps >= 0 else None,
            epochs=max(1, settings.max_epochs or 1),
        )
        plan = Plan.best(job, hardware, footprint.untrained() if settings.max_steps == 0 else footprint)
        return plan, [] if plan.fits else plan.remedies(model.lighter(data, hardware.cuda))


class _Planning(Settings):
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        super().add_arguments_to_parser(parser)
        parser.add_argument("--gpus", type=str | None)
        parser.add_argument("--json", action="store_true")


def show_plan(arguments: Sequence[str]) -> None:
    with without_advice(), _quietly():
        settings = _Planning(arguments)
        gpus = settings.config.gpus
        plan, remedies = settings.planned(settings.present() if gpus is None else settings.described(gpus))
    if settings.config.json:
        print(json.dumps(plan.as_dict() | {"remedies": remedies}, indent=2))
    else:
        print(f"{plan}\n{'It fits.' if plan.fits else refusal(plan, remedies)}")


def refusal(plan: Plan, remedies: Sequence[str]) -> str:
    options = "".join(f"\n  {remedy}" for remedy in remedies)
    return f"This run needs {plan.gib:.1f} GiB, which does not fit {plan.hardware}. Any of these would:{options}"


def _shards(strategy: Any) -> bool | None:
    if strategy in STRATEGIES or isinstance(strategy, Sharded | DDPStrategy | SingleDeviceStrategy):
        return None if strategy == "auto" else strategy == "fsdp" or isinstance(strategy, Sharded)
    raise unknown("trainer.strategy", strategy if isinstance(strategy, str) else type(strategy).__name__, STRATEGIES)


@contextmanager
def _quietly() -> Iterator[None]:
    earlier = logging.root.manager.disable
    logging.disable(logging.INFO)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(earlier)
