"""Linear layers with int8 or int4 weights. compressed-tensors chooses the scales, rounds, packs and unpacks.

The layers are ours because transformers, given that library's files, expands every weight again at the first pass.
These stay small in memory, and expand one matrix at a time. Activations keep their precision.
"""

from pathlib import Path

import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
from compressed_tensors.quantization import QuantizationArgs, quantize
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn import functional as F
from tqdm import tqdm

from geoscaffold.backbones.base import Backbone

GROUP = 32  # int4 weights that share a scale; int8 has one scale for each row


class QuantisedLinear(nn.Module):
    codes: Tensor  # (outputs, inputs) int8, or (outputs, inputs / 8) int32 that hold eight weights each
    scales: Tensor  # (outputs, groups)

    def __init__(self, layer: nn.Linear, codes: Tensor, scales: Tensor) -> None:
        super().__init__()
        self.shape, self.bias = layer.weight.shape, layer.bias
        rows, columns = self.out_features, self.in_features = self.shape
        fitting = {
            torch.int8: ((rows, columns), (rows, 1)),
            torch.int32: ((rows, columns / 8), (rows, columns / GROUP)),
        }
        if fitting.get(codes.dtype) != (codes.shape, scales.shape):
            raise ValueError(f"{codes.dtype} codes of shape {list(codes.shape)} do not fit {list(self.shape)}")
        self.register_buffer("codes", codes)
        self.register_buffer("scales", scales)

    @classmethod
    def of(cls, layer: nn.Linear, bits: int) -> "QuantisedLinear":
        weight = layer.weight.detach().float()
        scheme = QuantizationArgs(num_bits=bits, symmetric=True, group_size=GROUP if bits == 4 else -1)
        groups = weight.unflatten(1, (-1, GROUP if bits == 4 else weight.shape[1]))
        scales, zeros = calculate_qparams(groups.amin(2), groups.amax(2), scheme)
        scales = scales.to(layer.weight.dtype)  # round the weights against the scales as they are stored
        codes = quantize(weight, scales.float(), zeros, scheme, torch.int8)
        return cls(layer, pack_to_int32(codes, 4) if bits == 4 else codes, scales)

    def forward(self, inputs: Tensor) -> Tensor:
        codes = self.codes if self.codes.dtype == torch.int8 else unpack_from_int32(self.codes, 4, self.shape)
        weight = codes.unflatten(1, (self.scales.shape[1], -1)) * self.scales[..., None]
        return F.linear(inputs, weight.flatten(1), self.bias)


def quantise(backbone: Backbone, bits: int) -> None:
    """The decoder gets `bits`, and the vision tower 8. The embeddings and output layer stay as they are."""
    model, decoder = backbone.model, {id(module) for module in backbone.decoder.modules()}
    names = [name for name, module in model.named_modules() if type(module) is nn.Linear]
    for name in tqdm(names, "Quantising", unit="layer", delay=2, leave=False):
        if (layer := model.get_submodule(name)) is not model.get_output_embeddings():
            narrow = id(layer) in decoder and layer.in_features % GROUP == 0
            model.set_submodule(name, QuantisedLinear.of(layer, bits if narrow else 8))


def tensors(model: nn.Module) -> dict[str, Tensor]:
    """The state, with tied weights once."""
    distinct = dict(model.named_parameters()) | dict(model.named_buffers())
    return {name: values.contiguous() for name, values in model.state_dict().items() if name in distinct}


def save(backbone: Backbone, path: Path) -> None:
    save_file(tensors(backbone.model), path)


def load(backbone: Backbone, path: Path, dtype: torch.dtype) -> None:
    """Fill a backbone whose weights are still untouched memory, so that it is never held at full size."""
    model, stored = backbone.model, load_file(path)
    stored = {name: values.to(dtype) if values.is_floating_point() else values for name, values in stored.items()}
    for name in [key.removesuffix(".codes") for key in stored if key.endswith(".codes")]:
        layer = QuantisedLinear(model.get_submodule(name), stored[f"{name}.codes"], stored[f"{name}.scales"])
        model.set_submodule(name, layer)
    if odd := sorted(tensors(model).keys() ^ stored.keys()):
        raise ValueError(f"{len(odd)} weights are missing or unknown, such as {odd[0]}")
    model.load_state_dict(stored, strict=False, assign=True)
    model.tie_weights()
