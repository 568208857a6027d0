"""FSDP: Lightning's `ModelParallelStrategy` over all processes, with checkpoints that any strategy can resume."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from uuid import uuid4

import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from geoscaffold.acceleration import blocks
from geoscaffold.errors import InputError
from geoscaffold.outputs import Output
from geoscaffold.training.checkpoints import (
    SHARDS,
    joined,
    map_tensors,
    open_checkpoint,
    write_shard,
)


class Sharded(ModelParallelStrategy):
    """What `trainer.strategy: fsdp` means. Each process keeps some rows of every weight, gradient and moment."""

    def shard(self, root: nn.Module, backbone: nn.Module) -> None:
        """The backbone's blocks are gathered one at a time, and the rest of `root` for a whole pass."""
        if reason := unshardable(root):
            raise InputError(reason)
        mesh = self.device_mesh["data_parallel"]
        gathered_as = torch.bfloat16 if self.precision_plugin.precision == "bf16-mixed" else None
        precision = MixedPrecisionPolicy(gathered_as, reduce_dtype=torch.float32, cast_forward_inputs=False)
        chain = blocks(backbone)
        for index, block in enumerate(chain):
            fully_shard(block, mesh=mesh, mp_policy=precision, reshard_after_forward=True)
            # FSDP's own guess goes by the latest forward passes, which differ between processes in closed loop.
            block.set_modules_to_backward_prefetch([chain[max(0, index - 1)]])
        fully_shard(root, mesh=mesh, reshard_after_forward=False)

    def setup_environment(self) -> None:
        self._data_parallel_size, self._tensor_parallel_size = self.num_nodes * self.num_processes, 1
        super().setup_environment()

    @property
    def restore_checkpoint_after_setup(self) -> bool:
        """By the end of setup, loader workers have read ahead from wherever the data module stood."""
        return False

    @property
    def lightning_restore_optimizer(self) -> bool:
        return True

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return self._module.state_dict()

    def optimizer_state(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        return optimizer.state_dict()

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        """The file is replaced last, so it always names a whole set of shards."""
        path, name, rows = Path(filepath), self.broadcast(uuid4().hex), []

        def take(tensor: Tensor) -> Tensor:
            if not isinstance(tensor, DTensor):
                return tensor
            rows.append(tensor.to_local().to("cpu", copy=True))
            return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

        outline = map_tensors(take, checkpoint)
        write_shard(rows, path, name, self.global_rank, Output(Path(self._module.trainer.default_root_dir)))
        self.barrier()
        if self.is_global_zero:
            self.checkpoint_io.save_checkpoint(outline | {SHARDS: {"name": name, "count": self.world_size}}, path)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        return open_checkpoint(Path(checkpoint_path))

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        ours = self._module.state_dict()
        weights = {name: _own_rows(values, ours.get(name)) for name, values in checkpoint["state_dict"].items()}
        self._module.load_state_dict(weights, strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        (optimizer,), (stored,) = self.optimizers, checkpoint["optimizer_states"]
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        state = {
            index: {
                name: _own_rows(values, None if name == "step" else weights[index]) for name, values in kept.items()
            }
            for index, kept in stored["state"].items()
        }
        optimizer.load_state_dict(stored | {"state": state})

    @property
    def _module(self) -> Any:
        return self.lightning_module


def local(tensor: Tensor) -> Tensor:
    """This process's rows, if it is sharded."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def unshardable(model: nn.Module) -> str | None:
    if any(parameter.requires_grad and parameter.dtype != torch.float32 for parameter in model.parameters()):
        return "FSDP keeps its shards in float32 and gathers them in bf16. Set model.dtype to float32."
    return None


def _own_rows(stored: Any, like: Tensor | None) -> Tensor:
    """One tensor is whole at a time, so memory stays near this process's share."""
    whole = joined(stored)
    if not isinstance(like, DTensor):
        return whole
    return distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None).clone()


@contextmanager
def gathered(model: nn.Module) -> Iterator[None]:
    """Whole weights on every process, so that each may run the model as often as it likes. All must enter together."""
    sharded = [module for module in model.modules() if isinstance(module, FSDPModule)]
    for module in sharded:
        module.set_reshard_after_forward(False, recurse=False)
        module.unshard()
    yield
    for module in sharded:
        module.reshard()
    for block in sharded[1:]:
        block.set_reshard_after_forward(True, recurse=False)
