"""How a run is laid out on the devices at hand. The recipe says what is learned, and nothing here changes that."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from geoscaffold.errors import InputError
from geoscaffold.memory import GIB, SLACK
from geoscaffold.text import counted
from geoscaffold.training.footprint import Footprint, Layout

SHARES = (0.0, 0.25, 0.5, 0.75, 1.0)  # of the blocks that recompute
CONTEXT, COMMUNICATOR, RENDERER = 1.0 * GIB, 0.75 * GIB, 0.5 * GIB  # on a GPU, outside PyTorch's allocator
PROCESS, LOADER = 1.0 * GIB, 0.3 * GIB  # on the host, before any weight or frame
# What ranks the layouts, and gives the rough hours. The GPU is about an A100.
GPU_FLOPS, CPU_FLOPS, LINK_BYTES, PASS_SECONDS = 150e12, 0.1e12, 50e9, 0.05
FRAMES = 3_100_000  # of R2R and RxR, for the hours of a run that ends by epochs


@dataclass(frozen=True)
class Hardware:
    devices: int  # on all nodes, one for each process
    per_node: int
    gib: float  # of each
    cuda: bool

    def __str__(self) -> str:
        if self.cuda:
            return f"{counted(self.devices, 'GPU')} of {self.gib:.1f} GiB"
        return f"the CPU, with {self.gib:.1f} GiB" + f" for each of {self.devices} processes" * (self.devices > 1)


@dataclass(frozen=True)
class Job:
    """A run's settings. What is None is the plan's to choose."""

    global_batch: int | None
    batch_size: int | None
    passes: int | None
    checkpointing: float | None
    sharded: bool | None
    streams: int = 0  # of closed-loop validation
    habitat: bool = False  # whether each of those renders on the GPU
    workers: int = 0
    steps: int | None = None
    epochs: int = 1

    def explicit(self) -> list[str]:
        given = {
            "data.batch_size": self.batch_size if self.global_batch else None,
            "trainer.accumulate_grad_batches": self.passes if self.global_batch else None,
            "model.checkpointing": self.checkpointing if self.checkpointing != 1 else None,
            "trainer.strategy": self.sharded,
        }
        return [name for name, value in given.items() if value is not None]

    def step(self, processes: int) -> int:
        """Samples in a step: the recipe's batch, unless the user has fixed both of its factors."""
        if self.global_batch and not (self.batch_size and self.passes):
            return self.global_batch
        return (self.batch_size or 1) * (self.passes or 1) * processes

    def layouts(self, processes: int, shardable: bool) -> Iterator[Layout]:
        step = self.step(processes)
        each = math.ceil(step / processes)
        if self.passes and self.passes > step:
            raise InputError(f"trainer.accumulate_grad_batches: {self.passes} passes are more than a batch of {step}.")
        if self.passes:
            shapes = {(math.ceil(each / self.passes), self.passes)}
        else:
            sizes = [min(self.batch_size, each)] if self.batch_size else range(1, each + 1)
            shapes = {(math.ceil(each / passes), passes) for passes in (math.ceil(each / size) for size in sizes)}
        strategies = [False, True][: 1 + (shardable and processes > 1)] if self.sharded is None else [self.sharded]
        for size, passes in sorted(shapes):
            for share in SHARES if self.checkpointing is None else [self.checkpointing]:
                yield from (Layout(processes, size, passes, share, sharded) for sharded in strategies)


@dataclass(frozen=True)
class Plan:
    job: Job
    hardware: Hardware
    footprint: Footprint
    layout: Layout

    @classmethod
    def best(cls, job: Job, hardware: Hardware, footprint: Footprint) -> "Plan":
        """The smallest of the fastest layouts that leave some memory to spare, or else the smallest of all."""
        layouts = job.layouts(hardware.devices, not footprint.unshardable)
        plans = [cls(job, hardware, footprint, layout) for layout in layouts]
        if roomy := [plan for plan in plans if plan.gib <= (0.92 if hardware.cuda else 0.5) * hardware.gib]:
            fastest = min(plan.step_seconds for plan in roomy)
            plans = [plan for plan in roomy if plan.step_seconds <= 1.03 * fastest]
        return min(plans, key=lambda plan: (not plan.fits, round(plan.gib, 1), plan.step_seconds))

    @property
    def global_batch(self) -> int:
        return self.job.step(self.hardware.devices)

    @property
    def tensor_bytes(self) -> int:
        return self.footprint.resident(self.layout) + self.footprint.passing(self.layout, self.job.streams)

    @property
    def gib(self) -> float:
        """On each device, with what the allocator and the libraries hold."""
        resident, overhead = self.footprint.resident(self.layout), PROCESS
        if self.hardware.cuda:
            overhead = CONTEXT + COMMUNICATOR * (self.hardware.devices > 1)
            overhead += RENDERER * self.job.streams * self.job.habitat
        return (resident + SLACK * (self.tensor_bytes - resident) + overhead) / GIB

    @property
    def fits(self) -> bool:
        return self.gib <= self.hardware.gib

    @property
    def step_seconds(self) -> float:
        layout, rate = self.layout, GPU_FLOPS if self.hardware.cuda else CPU_FLOPS
        computing = layout.batch_size * self.footprint.sample_flops(layout.checkpointing) / rate
        # Each pass gathers the weights twice, and scatters the gradients, mostly while it computes.
        gathering = layout.sharded * (4 * self.footprint.weights + self.footprint.gradient_bytes) / LINK_BYTES
        return layout.passes * (PASS_SECONDS + max(computing, gathering) + 0.2 * gathering)

    @property
    def hours(self) -> float:
        samples = self.job.epochs * FRAMES / self.footprint.frames
        return (samples / self.global_batch if self.job.steps is None else self.job.steps) * self.step_seconds / 3600

    @property
    def host_gib(self) -> float:
        """On each node. Every process loads the whole model there, and copies its shard there to save it."""
        footprint, layout = self.footprint, self.layout
        loaders = self.job.workers * (LOADER + 3 * layout.batch_size * footprint.batch_bytes)
        model = max(footprint.weight_bytes, layout.sharded * footprint.checkpoint_bytes / layout.processes)
        own = 3 * PROCESS + model if self.hardware.cuda else max(self.gib * GIB, PROCESS + model)
        return self.hardware.per_node * (own + loaders) / GIB

    @property
    def disk_bytes(self) -> int:
        """The last checkpoint, the one that is replacing it, and the export."""
        return 2 * self.footprint.checkpoint_bytes + self.footprint.export_bytes

    def remedies(self, lighter: Iterable[tuple[str, Footprint]]) -> list[str]:
        """What would make a job fit. `lighter` gives options that change what is learned, and their footprints."""
        job, hardware = self.job, self.hardware
        free = replace(job, checkpointing=None, sharded=None, batch_size=None, passes=None)
        free = replace(free, global_batch=self.global_batch)
        least = Plan.best(free, hardware, self.footprint)
        if least.fits:
            return [f"leave {' and '.join(job.explicit()) or 'the batch (data.global_batch)'} for fit to choose"]
        found = [options for options, footprint in lighter if Plan.best(free, hardware, footprint).fits]
        for count in (2**power for power in range(1, 7) if hardware.cuda and 2**power > hardware.devices):
            if Plan.best(free, replace(hardware, devices=count), self.footprint).fits:
                found.append(f"{count} such GPUs")
                break
        return [*found, f"{math.ceil(least.gib)} GiB {'on each GPU' if hardware.cuda else 'for each process'}"]

    def as_dict(self) -> dict[str, Any]:
        layout = self.layout
        return {
            "fits": self.fits,
            "gib_per_gpu": round(self.gib, 2),
            "global_batch": self.global_batch,
            "devices": layout.processes,
            "gib_available": round(self.hardware.gib, 2),
            "batch_size": layout.batch_size,
            "accumulate_grad_batches": layout.passes,
            "checkpointing": layout.checkpointing,
            "strategy": "fsdp" if layout.sharded else "ddp" if layout.processes > 1 else "single_device",
            "weights": self.footprint.weights,
            "trainable_weights": self.footprint.trained,
            "tensor_gib": round(self.tensor_bytes / GIB, 3),
            "host_gib": round(self.host_gib, 1),
            "disk_gb": round(self.disk_bytes / 1e9, 1),
            "hours": round(self.hours, 2),
        }

    def __str__(self) -> str:
        job, layout, footprint, cuda = self.job, self.layout, self.footprint, self.hardware.cuda
        batch = f"{counted(self.global_batch, 'sample')} a step: up to {layout.batch_size} on a device in a pass"
        batch += f", {layout.passes} {'pass' if layout.passes == 1 else 'passes'}"
        if job.global_batch not in (None, self.global_batch):
            batch += f". data.batch_size and trainer.accumulate_grad_batches override the recipe's {job.global_batch}"
        copies = "sharded (FSDP)" if layout.sharded else "copied to each device (DDP)" if layout.processes > 1 else ""
        epochs = f"{counted(job.epochs, 'epoch')} if it has {FRAMES:,} frames, as R2R and RxR do"
        length = epochs if job.steps is None else counted(job.steps, "step")
        rate = f"{GPU_FLOPS / 1e12:g} TFLOP/s on each GPU" if cuda else f"{CPU_FLOPS / 1e9:g} GFLOP/s in each process"
        rows = {
            "Batch": batch,
            "Weights": ", ".join(filter(None, [f"{footprint.trained:,} of {footprint.weights:,} train", copies])),
            "Memory": f"{self.gib:.1f} GiB {'on each GPU' if cuda else 'for each process'}, "
            f"with {layout.checkpointing:.0%} of the blocks recomputing their activations",
            "Host": f"{self.host_gib:.0f} GiB of memory on each node, and {self.disk_bytes / 1e9:.1f} GB of disk",
            "Time": f"roughly {self.hours:,.{0 if self.hours >= 10 else 1}f} hours for {length}, at {rate}",
        }
        return "\n".join([f"Plan for {self.hardware}", *(f"  {title:<8} {text}" for title, text in rows.items())])
