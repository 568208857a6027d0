"""Stage I: training the depth tokenizer."""

from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.flop_counter import FlopCounterMode

from geoscaffold.backbones.registry import lookup
from geoscaffold.data.depth import DepthBatch
from geoscaffold.errors import InputError
from geoscaffold.methods.scaffold.tokenizer import DepthTokenizer, DepthVQVAE, depth_errors, normalise
from geoscaffold.pictures import depth_picture, sheet
from geoscaffold.targets import FAR, SIZE
from geoscaffold.training.checkpoints import HEADER, TOKENIZER, read_checkpoint
from geoscaffold.training.footprint import Footprint
from geoscaffold.training.optimizer import OptimizerSettings
from geoscaffold.training.stage import Stage

REVIVE_EVERY = 25  # steps
REVIVE_UNTIL = 0.7  # share of the run, so that the last codes to be moved have time to settle


def build_tokenizer(structure: Mapping[str, Any]) -> DepthTokenizer:
    network = lookup(structure["network"], DepthTokenizer)  # type: ignore[type-abstract]
    try:
        return network(**structure["options"])
    except TypeError as error:
        raise InputError(f"model.options do not suit {structure['network']}: {error}.") from None


def read_tokenizer(path: str | None) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The structure and weights in a checkpoint of Stage I."""
    if path is None or not Path(path).exists():
        raise InputError(
            f"model.scaffold.tokenizer: {f'{path} does not exist' if path else 'not set'}. "
            "Train Stage I first: lightning fit --config configs/tokenizer.yaml"
        )
    checkpoint = read_checkpoint(Path(path), TOKENIZER)
    weights = {name.removeprefix("network."): values for name, values in checkpoint["state_dict"].items()}
    return checkpoint[HEADER]["structure"], weights


class TokenizerModule(Stage):
    """Trains the depth tokenizer.

    Args:
        network: `depth-vqvae`, `depth-vae`, or a class path.
        options: Arguments of that network, such as `width` and `entries`.
        optimizer: AdamW and its schedule.
    """

    kind = TOKENIZER
    targets = ("depth",)

    def __init__(
        self,
        network: str = "depth-vqvae",
        options: dict[str, int | float] | None = None,
        optimizer: OptimizerSettings = OptimizerSettings(),
    ) -> None:
        super().__init__(optimizer)
        if optimizer.vision_rate is not None or optimizer.method_rate is not None:
            raise InputError("optimizer.vision_rate and optimizer.method_rate do not apply to Stage I.")
        self._structure = {"network": network, "options": options or {}}
        self.network = build_tokenizer(self._structure)
        self._codes = torch.empty(0)

    def structure(self) -> dict[str, Any]:
        return self._structure

    def footprint(self, data: Any, half: bool, cuda: bool) -> Footprint:
        """Counted on one map, in float32."""
        network, saved = deepcopy(self.network), []

        def keep(tensor: Tensor) -> Tensor:
            saved.append(tensor)
            return tensor

        with isolate_rng(False), saved_tensors_hooks(keep, keep), FlopCounterMode(display=False) as counter:
            network(torch.ones(1, SIZE, SIZE))
        return Footprint.of_weights(
            network,
            kept=sum(tensor.nbytes for tensor in saved if not isinstance(tensor, nn.Parameter)),
            flops=3 * counter.get_total_flops(),
            unshardable="the depth tokenizer is too small to shard. Use ddp.",
        )

    def loss(self, batch: DepthBatch, plain: bool = False) -> Tensor:
        return torch.stack(list(self.network(normalise(batch.metres))[1].values())).sum()

    def configure_optimizers(self) -> Any:
        rated = ((parameter, None) for parameter in self.parameters())
        return self.optimizer_settings.build(rated, self.trainer.estimated_stepping_batches)

    def on_train_batch_start(self, batch: DepthBatch, index: int) -> None:
        early = self.global_step < REVIVE_UNTIL * self.trainer.estimated_stepping_batches
        if isinstance(self.network, DepthVQVAE) and early and self.global_step % REVIVE_EVERY == 0 and not self._labels:
            entries = self.trainer.strategy.broadcast(self.network.revived(normalise(batch.metres)).cpu())
            self.network.entries.data.copy_(entries)

    def training_step(self, batch: DepthBatch, index: int) -> Tensor:
        depth = normalise(batch.metres)
        decoded, losses = self.network(depth)
        self._log(losses | depth_errors(decoded.detach(), depth), batch.counted)
        total = torch.stack(list(losses.values())).sum(0) * batch.counted
        return self.summed(total, int(batch.counted.sum()), batch.names.__getitem__)

    def on_validation_epoch_start(self) -> None:
        self._codes = torch.zeros(self.network.channels, device=self.device)

    def validation_step(self, batch: DepthBatch, index: int) -> None:
        depth = normalise(batch.metres)
        decoded, losses = self.network(depth)
        self._log(losses | depth_errors(decoded, depth), batch.counted)
        if isinstance(self.network, DepthVQVAE):
            self._codes += torch.bincount(self.network.codes(depth).flatten(), minlength=len(self._codes))
        if index == 0:
            pairs = FAR * torch.stack([depth, decoded], dim=1)[:6].cpu().numpy()
            self.log_picture("depth", sheet([list(map(depth_picture, pair)) for pair in pairs], ["depth", "decoded"]))

    def on_validation_epoch_end(self) -> None:
        super().on_validation_epoch_end()
        if isinstance(self.network, DepthVQVAE):
            counts = self.trainer.strategy.reduce(self._codes, reduce_op="sum")
            perplexity = torch.special.entr(counts / counts.sum()).sum().exp()
            usage = {"codes_in_use": (counts > 0).float().mean(), "code_perplexity": perplexity}
            self.log_dict({f"{self.phase}/{name}": value for name, value in usage.items()}, sync_dist=True)

    def _log(self, values: Mapping[str, Tensor], counted: Tensor) -> None:
        for name, value in values.items():
            self.log_mean(name, value, counted)
