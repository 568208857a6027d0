"""Inductor's CUDA code for compiled blocks, on a machine with no GPU.

The model runs on fake CPU tensors, which have shapes and no values. Each graph is relabelled as CUDA and lowered for
the chosen card. Its generated wrapper then runs with kernels that do nothing, so it allocates and frees what it would
on the card. This reaches into PyTorch, and leaves it changed: give it a process of its own.
"""

import ast
import math
import re
import runpy
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import triton
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import compile_fx, scheduler
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.graph import GraphLowering
from torch._subclasses.fake_tensor import FakeTensor
from torch.nn import functional as F
from torch.nn.attention import flex_attention
from torch.utils import _triton
from torch.utils._pytree import tree_map
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

# By compute capability: the bytes of shared memory that a block of threads may ask for, from NVIDIA's tuning guides.
SHARED_MEMORY = {80: 163 * 1024, 86: 99 * 1024, 89: 99 * 1024, 90: 227 * 1024}
CUDA = torch.device("cuda", 0)
aten = torch.ops.aten


class _Generated(BaseException):
    """Ends a compilation at the point where it would need the driver."""


class Card:
    """From its creation on, `torch.compile` generates code for a card of this compute `capability`."""

    def __init__(self, capability: int) -> None:
        self.capability, self.sources = capability, list[str]()
        torch._functorch.config.enable_autograd_cache = torch._inductor.config.fx_graph_cache = False
        torch._functorch.config.force_non_lazy_backward_lowering = True
        torch._inductor.config.shape_padding = False  # it is chosen by timing

        def generate(lowering: GraphLowering) -> None:
            raise _Generated(lowering.codegen()[0].value)

        answers = {"get_device_properties": self._properties, "current_device": lambda: 0}
        answers["is_bf16_supported"] = lambda *_, **__: True
        for owner, replaced in {
            compile_fx: {"compile_fx": partial(compile_fx.compile_fx, inner_compile=self._lowered)},
            torch.cuda: answers
            | {"get_device_capability": lambda *_: divmod(self.capability, 10), "get_device_name": lambda *_: "card"}
            | {name: lambda *_: 0 for name in ("_lazy_init", "_exchange_device", "_maybe_exchange_device")},
            CudaInterface: answers
            | {"get_compute_capability": lambda *_: self.capability, "raise_if_triton_unavailable": lambda *_: None},
            CudaInterface.Worker: {"get_device_properties": self._properties},
            _triton: {"has_triton": lambda: True, "triton_hash_with_backend": lambda: "offline"},
            scheduler: {"has_triton": lambda: True},
            AsyncCompile: {"use_process_pool": lambda *_: False},
            GraphLowering: {"compile_to_module": generate},
            flex_attention: {"_validate_device": lambda *_: None},
            F: {"scaled_dot_product_attention": _attention_on_cuda},
        }.items():
            for name, value in replaced.items():
                patch.object(owner, name, value).start()

    def shared_memory(self) -> Iterator[tuple[str, int]]:
        """Each attention kernel generated so far, and the bytes that Triton's compiler gives it for this card."""
        kernels = re.findall(r"(?s)(triton_tem_\w+) = async_compile\.triton\('\w+', '''(.*?)'''", "".join(self.sources))
        for name, source in kernels:
            with TemporaryDirectory() as folder:
                (path := Path(folder, "kernel.py")).write_text(source.replace("triton_helpers.set_driver_to_gpu()", ""))
                tuned = runpy.run_path(str(path))[name]
                config, meta = tuned.configs[0], tuned.triton_meta
                built = triton.compile(
                    ASTSource(tuned.fn, meta["signature"], meta["constants"] | config.kwargs, meta["configs"][0]),
                    GPUTarget("cuda", self.capability, 32),
                    {"num_warps": config.num_warps, "num_stages": config.num_stages},
                )
            yield name, built.metadata.shared

    def _properties(self, *_: Any) -> SimpleNamespace:
        major, minor = divmod(self.capability, 10)
        sizes = {"shared_memory_per_block_optin": SHARED_MEMORY[self.capability], "shared_memory_per_block": 48 * 1024}
        sizes |= {"shared_memory_per_multiprocessor": SHARED_MEMORY[self.capability] + 1024, "L2_cache_size": 2**25}
        sizes |= {"multi_processor_count": 108, "regs_per_multiprocessor": 2**16, "total_memory": 48 * 2**30}
        sizes |= {"max_threads_per_multi_processor": 1536 if minor else 2048, "max_threads_per_block": 1024}
        sizes |= {"clock_rate": 1_500_000, "memory_clock_rate": 1_500_000, "memory_bus_width": 5120, "warp_size": 32}
        return SimpleNamespace(name="card", gcnArchName="", major=major, minor=minor, **sizes)

    def _lowered(self, graph: torch.fx.GraphModule, inputs: list[Any], **options: Any) -> Callable[..., Any]:
        for module in graph.modules():
            if isinstance(module, torch.fx.GraphModule):
                for node in module.graph.nodes:
                    node.kwargs = tree_map(_relabelled, dict(node.kwargs))
                    if "val" in node.meta:
                        node.meta["val"] = tree_map(_relabelled, node.meta["val"])
                module.recompile()
        try:
            compile_fx.compile_fx_inner(graph, list(map(_relabelled, inputs)), **options)
        except _Generated as generated:
            self.sources.append(generated.args[0])
        return _without_kernels(self.sources[-1])


def _relabelled(value: Any) -> Any:
    if isinstance(value, FakeTensor):
        with (
            torch._C._DisableTorchDispatch(),
            torch._subclasses.fake_tensor.in_kernel_invocation_manager(value.fake_mode),
        ):
            return FakeTensor(value.fake_mode, aten.detach(value), CUDA)
    return CUDA if isinstance(value, torch.device) else value


def _attention_on_cuda(
    query: Any, key: Any, value: Any, attn_mask: Any = None, dropout_p: float = 0.0, **options: Any
) -> Any:
    """The kernels that PyTorch picks on a GPU, which it cannot do without one."""
    if torch.is_autocast_enabled("cpu"):
        query, key, value = (part.bfloat16() for part in (query, key, value))
    if attn_mask is None:
        return aten._scaled_dot_product_flash_attention(query, key, value, dropout_p, **options)[0]
    bias = query.new_zeros(()).where(attn_mask, -torch.inf) if attn_mask.dtype == torch.bool else attn_mask
    bias, learning = bias.expand(*query.shape[:3], key.shape[2]), torch.is_grad_enabled()
    return aten._scaled_dot_product_efficient_attention(query, key, value, bias, learning, dropout_p, **options)[0]


def _without_kernels(source: str) -> Callable[..., Any]:
    """The wrapper's `call`, which takes a list of tensors and empties it."""
    call = next(node for node in ast.walk(ast.parse(source)) if getattr(node, "name", None) == "call")
    call.args.args = call.args.args[-1:]
    text = re.sub(r"device\(type='cuda', index=0\)", "'cpu'", ast.unparse(call))
    text = re.sub(r"torch\.cuda\._DeviceGuard\(0\)|torch\.cuda\.set_device\(0\)", "nullcontext()", text)

    def empty(shape: Any, strides: Any, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype)

    def view(base: torch.Tensor, shape: Any, strides: Any, offset: int) -> torch.Tensor:
        return base.as_strided(shape, strides, base.storage_offset() + offset)

    class Nothing:
        def __call__(self, *arguments: Any, **_: Any) -> Any:
            return arguments[0] if arguments else None

        def __getattr__(self, _: str) -> "Nothing":
            return self

    skipped = re.findall(r"\b(?:triton_|assert_|copy_|get_raw_|extern_)\w+", text)
    names: dict[str, Any] = dict.fromkeys(skipped, Nothing())
    names |= {"torch": torch, "math": math, "aten": aten, "nullcontext": nullcontext, "reinterpret_tensor": view}
    names |= dict.fromkeys(["empty_strided_cuda", "empty_strided_cpu"], empty)
    exec(text, names)
    names["call"]._boxed_call = True
    return names["call"]
