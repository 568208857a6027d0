"""Stage II: training a policy with any set of methods."""

from collections.abc import Iterator
from copy import copy
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Literal

import torch
from lightning.pytorch.utilities.seed import isolate_rng
from safetensors.torch import load_file
from torch import Tensor, nn

from geoscaffold import bundle
from geoscaffold.attention import check_kernel
from geoscaffold.backbones.base import Backbone
from geoscaffold.backbones.loading import SMALL, BackboneSettings, family_of
from geoscaffold.data import trained_on
from geoscaffold.data.trained_on import TrainedOn
from geoscaffold.data.windows import SENSED
from geoscaffold.errors import InputError
from geoscaffold.methods.scaffold.heads import ScaffoldSettings
from geoscaffold.methods.veme.settings import POINTS, SEMANTIC, VemeSettings
from geoscaffold.policy import PolicySettings
from geoscaffold.rig import Rig
from geoscaffold.schedule import DialogueSettings
from geoscaffold.training.checkpoints import HEADER, LAST, POLICY, read_checkpoint
from geoscaffold.training.execution import prepare_for_training
from geoscaffold.training.features import CacheSettings, FeatureCache
from geoscaffold.training.footprint import Computation, Footprint, policy_footprint
from geoscaffold.training.inputs import model_inputs
from geoscaffold.training.learner import Learner, Losses, Structure, weights_of
from geoscaffold.training.lora import LoraSettings
from geoscaffold.training.optimizer import MUON_ALONE, OptimizerSettings
from geoscaffold.training.sharding import Sharded
from geoscaffold.training.stage import Stage
from geoscaffold.training.tokenizer import read_tokenizer
from geoscaffold.window import Batch, Needs

DEFAULT_TOKENIZER = {"network": "depth-vqvae", "options": {}}


class PolicyModule(Stage):
    """Trains a streaming navigation policy, which may also learn to answer questions.

    Args:
        backbone: The Video-LLM.
        dialogue: The window, history and prompt.
        scaffold: GeoScaffold's queries and losses; null trains without them.
        lora: Adapters on the decoder; null fine-tunes all of it.
        optimizer: AdamW and its schedule.
        init_from: A checkpoint of the same model whose weights start this run, as for a DAgger round.
        dtype: Precision in which the backbone's weights are kept.
        attention: `flex_attention` packs windows and needs a GPU; `sdpa` pads them; `auto` picks by device.
        compile: Compile the repeated blocks; null does so on a GPU.
        checkpointing: Share of the blocks that recompute their activations instead of keeping them; null for as
            few as memory allows.
        veme: VEME's encoders, memories and losses; null trains without them.
        freeze_backbone: Train only what the methods add.
        feature_cache: Where the features of frozen encoders, and of a frozen tower, are kept.
    """

    kind = POLICY
    learner: Learner

    def __init__(
        self,
        backbone: BackboneSettings = BackboneSettings(),
        dialogue: DialogueSettings = DialogueSettings(),
        scaffold: ScaffoldSettings | None = None,
        lora: LoraSettings | None = None,
        optimizer: OptimizerSettings = OptimizerSettings(),
        init_from: Path | None = None,
        dtype: Literal["float32", "bfloat16"] = "float32",
        attention: str = "auto",
        compile: bool | None = None,
        checkpointing: float | None = None,
        veme: VemeSettings | None = None,
        freeze_backbone: bool = False,
        feature_cache: CacheSettings = CacheSettings(),
    ) -> None:
        super().__init__(optimizer)
        # The networks are built later, so that every mistake known by then is reported before a download starts.
        family_of(backbone.name)
        if backbone.weights and Path(backbone.weights, bundle.HEADER).is_file():
            bundle.read_settings(Path(backbone.weights))  # refuses a newer export
        check_kernel(attention)
        if not 0 <= (checkpointing or 0) <= 1:
            raise InputError(f"model.checkpointing is a share from 0 to 1, not {checkpointing}.")
        if freeze_backbone and (lora or not (veme or scaffold)):
            raise InputError("model.freeze_backbone needs a method to train, and model.lora set to null.")
        self.veme = veme.chosen(small=backbone.weights == SMALL) if veme else None
        if self.veme and SEMANTIC in self.veme.used and optimizer.vision_rate:
            raise InputError(f"optimizer.vision_rate: {self.veme.semantic} replaces the backbone's tower. Set it to 0.")
        self.freeze_backbone, self.cache_settings = freeze_backbone, feature_cache
        self.backbone_settings, self.dialogue, self.scaffold, self.lora = backbone, dialogue, scaffold, lora
        self.init_from, self.weights_dtype, self.attention = init_from, dtype, attention
        self.compiled, self.checkpointing = compile, checkpointing
        self._inherited = trained_on.NOTHING  # what the weights were trained on before this run

    @property
    def record(self) -> TrainedOn:
        """What these weights have been trained on."""
        return self._inherited | self.data.trained_on if self.global_step else self._inherited

    @property
    def target_sizes(self) -> dict[str, int]:
        """The targets that the data must supply, and the side of each."""
        return self.scaffold.target_sizes if self.scaffold else {}

    @property
    def targets(self) -> list[str]:
        return sorted({*self.target_sizes, *(SENSED if self.veme and POINTS in self.veme.used else ())})

    @property
    def needs(self) -> Needs:
        """What else the data is to supply."""
        veme = self.veme
        digests = self._caches_tower or bool(self.cache_settings.gigabytes and veme and veme.frozen_roles - {POINTS})
        if not veme:
            return Needs(digests=digests)
        return Needs(
            points=veme.cloud(veme.points) if POINTS in veme.used else None,
            always_points=veme.append_episodic,
            digests=digests,
            plain_frames=SEMANTIC in veme.frozen_roles,
        )

    @property
    def _caches_tower(self) -> bool:
        """With the projector frozen too, a frame's features never change. Under FSDP no process may skip a block."""
        frozen = self.freeze_backbone or (self.lora and self.optimizer_settings.vision_rate == 0)
        used = not (self.veme and SEMANTIC in self.veme.used)
        alone = not isinstance(self.trainer.strategy, Sharded)
        return bool(frozen and used and alone and self.cache_settings.gigabytes and not self.data.augment)

    @property
    def on_cuda(self) -> bool:
        return self.trainer.strategy.root_device.type == "cuda"

    @property
    def flex(self) -> bool:
        return self._packs(self.on_cuda)

    def _packs(self, cuda: bool) -> bool:
        return self.attention == "flex_attention" or (self.attention == "auto" and cuda)

    def _compiles(self, cuda: bool) -> bool:
        return cuda if self.compiled is None else self.compiled

    @property
    def fast_path(self) -> str | None:
        options = ["--model.compile false"] * self._compiles(self.on_cuda) + ["--model.attention sdpa"] * self.flex
        return " ".join(options) or None

    def structure(self) -> dict[str, Any]:
        return self.learner.structure.to_dict()

    def outline(self, rig: Rig) -> Learner:
        """The learner on the meta device. Stage I's network is taken to be the default one until it is trained."""
        tokenizer = None
        if self.scaffold and self.scaffold.needs_tokenizer:
            trained = self.scaffold.tokenizer and (Path(self.scaffold.tokenizer) / LAST).is_file()
            tokenizer = read_tokenizer(self.scaffold.tokenizer)[0] if trained else DEFAULT_TOKENIZER
        dialogue = replace(self.dialogue, action_words=DialogueSettings.action_words)  # which any tokenizer has
        with isolate_rng(False):
            backbone = self.backbone_settings.outline(getattr(torch, self.weights_dtype))
            veme = self.veme and self.veme.described(sketched=True)
            with torch.device("meta"):
                return self._learner(backbone, rig, dialogue, veme, tokenizer).to("meta")

    def footprint(self, data: Any, half: bool, cuda: bool) -> Footprint:
        learner = self.outline(data.expected_rig())
        how = Computation(half or self.weights_dtype == "bfloat16", self._compiles(cuda), self._packs(cuda))
        footprint = policy_footprint(learner, learner.policy, how, data.asks, data.augment)
        return replace(footprint, unshardable=MUON_ALONE) if self.optimizer_settings.muon else footprint

    def lighter(self, data: Any, cuda: bool) -> Iterator[tuple[str, Footprint]]:
        other = copy(self)
        if self.weights_dtype != "bfloat16":
            other.weights_dtype = "bfloat16"
            yield "--model.dtype bfloat16", other.footprint(data, True, cuda)
        if not (self.lora or self.freeze_backbone):
            other.lora, other.optimizer_settings = LoraSettings(), replace(self.optimizer_settings, vision_rate=0)
            options = "--model.lora.rank 16 --model.dtype bfloat16 --model.optimizer.vision_rate 0"
            yield f"LoRA, as in configs/hardware/24gb.yaml: {options}", other.footprint(data, True, cuda)

    def configure_model(self) -> None:
        """Every mistake that can be known without the backbone is reported before its download starts."""
        if hasattr(self, "learner"):
            return
        if self.flex and not self.on_cuda:
            raise InputError("model.attention: flex_attention has no backward pass on a CPU. Use auto or sdpa.")
        if self.veme:
            self.veme.check_installed()
        if self.needs.points and self.veme and self.veme.points == "sonata" and not self.on_cuda:
            raise InputError("veme.points: sonata needs a CUDA GPU. On other devices, set it to plain.")
        scaffold = self.scaffold
        tokenizer = read_tokenizer(scaffold.tokenizer) if scaffold and scaffold.needs_tokenizer else None
        start = read_checkpoint(self.init_from, POLICY) if self.init_from else None

        backbone = self.backbone_settings.build(getattr(torch, self.weights_dtype))
        veme = self.veme and self.veme.described()
        self.learner = self._learner(backbone, self.data.rig, self.dialogue, veme, tokenizer[0] if tokenizer else None)
        policy = self.learner.policy
        self._load_exported_methods()
        self._inherited = self._exported_record()
        if start:
            self._load_start(weights_of(start))
            self._inherited |= TrainedOn.in_checkpoint(start)
        weights = self.backbone_settings.weights or type(backbone).published
        if self.trainer.is_global_zero and weights != SMALL and not Path(weights).exists():  # it has just been fetched
            for name, content in model_inputs(weights).items():
                self.origin.add({name: content}, name)
        if tokenizer:
            self.learner.supervision["scaffold"].tokenizer.load_state_dict(tokenizer[1])
        if self.veme:
            self.learner.supervision["veme"].load_encoders(policy.methods["veme"])
        if self.needs.digests:
            cache, trainer, policy.frozen_tower = self.cache_settings, self.trainer, self._caches_tower
            policy.recall = FeatureCache(
                cache, Path(trainer.default_root_dir), policy, trainer.precision, trainer.world_size
            )
        prepare_for_training(self, self.learner, self.checkpointing or 0, self._compiles(self.on_cuda))

    def _learner(
        self, backbone: Backbone, rig: Rig, dialogue: DialogueSettings, veme: Any, tokenizer: dict[str, Any] | None
    ) -> Learner:
        tower = self._tower_parameters(backbone)
        methods = {name: settings for name, settings in {"scaffold": self.scaffold, "veme": veme}.items() if settings}
        policy = PolicySettings(self.backbone_settings.name, backbone.frame_size, rig, dialogue, methods)
        learner = Learner(backbone, Structure(policy, self.lora, tokenizer, self.weights_dtype)).train()
        for parameter in tower:
            parameter.requires_grad_(self.optimizer_settings.vision_rate != 0 and learner.policy.uses_tower)
        if self.freeze_backbone:
            backbone.requires_grad_(False)
        return learner

    def loss(self, batch: Batch, plain: bool = False) -> Tensor:
        return self.learner(replace(batch, digests=()), self.flex and not plain).windows.sum()

    def reserve_disk(self, size: int) -> None:
        if isinstance(cache := self.learner.policy.recall, FeatureCache):
            cache.reserved = size

    def configure_optimizers(self) -> Any:
        model = self.learner.policy.backbone.model
        hidden = {module.weight for module in model.modules() if isinstance(module, nn.Linear)}
        hidden.discard(model.get_output_embeddings().weight)
        return self.optimizer_settings.build(self._rated_parameters(), self.trainer.estimated_stepping_batches, hidden)

    def on_train_start(self) -> None:
        super().on_train_start()
        self.on_train_epoch_end()

    def on_train_epoch_end(self) -> None:
        if isinstance(cache := self.learner.policy.recall, FeatureCache):
            cache.refresh()

    def training_step(self, batch: Batch, index: int) -> Tensor:
        losses = self._losses(batch)
        return self.summed(losses.windows, losses.labels, lambda row: batch.samples[row].name)

    def validation_step(self, batch: Batch, index: int) -> None:
        self._losses(batch)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[HEADER]["backbone_files"] = self.learner.backbone_files
        checkpoint[HEADER]["training"] = {
            "backbone": asdict(self.backbone_settings),
            "optimizer": asdict(self.optimizer_settings),
            "precision": self.trainer.precision,
            "steps": self.global_step,
            "data": self.data.summary(),
        }
        checkpoint[trained_on.KEY] = {name: torch.tensor(array) for name, array in self.record.arrays().items()}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        if trained_on.KEY in checkpoint:  # without it, this run's own data and start say the same
            self._inherited |= TrainedOn.in_checkpoint(checkpoint)

    def _losses(self, batch: Batch) -> Losses:
        losses = self.learner(batch, self.flex)
        for name, term in losses.terms.items():
            self.log_mean(name, term.values, term.known)
        return losses

    def _rated_parameters(self) -> Iterator[tuple[nn.Parameter, float | None]]:
        backbone, settings = self.learner.policy.backbone, self.optimizer_settings
        tower, own = set(self._tower_parameters(backbone)), set(backbone.parameters())
        for parameter in self.parameters():
            yield (
                parameter,
                settings.vision_rate if parameter in tower else None if parameter in own else settings.method_rate,
            )

    @staticmethod
    def _tower_parameters(backbone: Any) -> list[nn.Parameter]:
        projecting = {parameter for module in backbone.projectors for parameter in module.parameters()}
        return [p for p in backbone.vision_tower.parameters() if p.requires_grad and p not in projecting]

    def _load_exported_methods(self) -> None:
        """Training that goes on from an export keeps what its methods have learned."""
        path, methods = Path(self.backbone_settings.weights or "", bundle.METHOD_WEIGHTS), self.learner.policy.methods
        if self.backbone_settings.weights and path.is_file():
            methods.load_state_dict(_fitting(load_file(path), methods.state_dict()), strict=False)

    def _exported_record(self) -> TrainedOn:
        """What the backbone's weights were trained on, if they are an export of ours."""
        weights = self.backbone_settings.weights
        if weights is None or weights == SMALL or not bundle.file_of(weights, bundle.HEADER):
            return trained_on.NOTHING
        path = bundle.file_of(weights, bundle.TRAINED_ON)
        return TrainedOn.read(path) if path else trained_on.UNKNOWN

    def _load_start(self, weights: dict[str, Tensor]) -> None:
        """Every weight of the backbone must be there. A method that the earlier run lacked starts afresh."""
        ours = self.learner.state_dict()
        fitting = _fitting(weights, ours)
        unmatched = (ours.keys() | weights.keys()) - fitting.keys()
        if wrong := sorted(name for name in unmatched if name.startswith("policy.backbone.")):
            raise InputError(
                f"{self.init_from}: holds another model than this config builds ({wrong[0]} does not match). "
                "Export it and give the export as model.backbone.weights instead."
            )
        self.learner.load_state_dict(fitting, strict=False)


def _fitting(weights: dict[str, Tensor], ours: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: values for name, values in weights.items() if name in ours and ours[name].shape == values.shape}
