"""What users choose, and what is stored with the weights."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

from geoscaffold.backbones.loading import SMALL
from geoscaffold.errors import InputError
from geoscaffold.methods.veme.encoders import encoder_class
from geoscaffold.scans import PointSettings

HEADS, LAYERS = 8, 4  # of the trajectory encoder; the cross-attentions have as many heads
SEMANTIC, GEOMETRY, POINTS = "semantic", "geometry", "points"  # the roles of the encoders
PAPER = {SEMANTIC: "dinov2", GEOMETRY: "vggt", POINTS: "sonata"}
LIGHT = {SEMANTIC: "backbone", GEOMETRY: "depth-anything", POINTS: "plain"}
CLOUDS = {"sonata": PointSettings(side=128, voxel=0.02, limit=65536), "plain": PointSettings(16, 0.1, 512)}


@dataclass
class Shape:
    """The deployed half's shape.

    Args:
        world: Rows of the world embedding; 0 leaves it out.
        grounding: Ground each frame in its geometry by cross-attention.
        trajectory: Add a token for the actions so far to each turn.
        trajectory_length: Most recent actions that the trajectory encoder reads.
        trajectory_width: Its hidden width; null for the backbone's.
        append_episodic: Add the episodic feature to each turn. Navigating then needs depth and pose.
        point_side: Side of the grid of depth pixels taken from each frame; null to suit the point encoder.
        voxel: Metres between the points of a cloud; null to suit the point encoder.
        max_points: Most points in a cloud; null to suit the point encoder.
    """

    world: int = 32
    grounding: bool = True
    trajectory: bool = True
    trajectory_length: int = 512
    trajectory_width: int | None = None
    append_episodic: bool = False
    point_side: int | None = None
    voxel: float | None = None
    max_points: int | None = None

    def __post_init__(self) -> None:
        least = {"world": 0, "trajectory_length": 1, "trajectory_width": 1, "point_side": 2, "max_points": 1}
        self._require(least | {"voxel": 0.005})
        if (self.trajectory_width or 0) % HEADS:
            raise InputError(f"veme.trajectory_width must be a multiple of {HEADS}, not {self.trajectory_width}.")

    def cloud(self, encoder: str) -> PointSettings:
        usual = CLOUDS[encoder]
        return PointSettings(self.point_side or usual.side, self.voxel or usual.voxel, self.max_points or usual.limit)

    def _require(self, least: dict[str, Any]) -> None:
        for name, bound in least.items():
            if getattr(self, name) is not None and not getattr(self, name) >= bound:
                raise InputError(f"veme.{name} must be at least {bound}, not {getattr(self, name)}.")


@dataclass
class MemorySettings(Shape):
    """All that an export needs: `encoders` maps each role to what builds its encoder with no other file."""

    encoders: dict[str, Any] = field(default_factory=dict)


@dataclass
class VemeSettings(Shape):
    """VEME's encoders, memories and loss weights.

    An encoder left at `auto` is the paper's. With a `small` backbone it is a light one, trained from scratch.

    Args:
        semantic: What encodes a frame's content; `backbone` is the backbone's own tower.
        semantic_weights: A hub name or folder; `small` to train a small one from scratch; null for the published ones.
        geometry: What encodes a frame's geometry. With null, the semantic features attend to themselves.
        geometry_weights: As `semantic_weights`.
        points: What encodes the point cloud. The `plain` transformer is trained from scratch, and needs no CUDA.
        points_weights: Sonata's name for its weights, or their `.pth` file; null for `sonata`.
        spatial_weight: Weight of the spatial contrastive loss.
        episodic_weight: Weight of the episodic contrastive loss.
        temperature: Of both losses.
        spare_negatives: Frames of earlier batches kept as negatives for a batch that offers none.
    """

    semantic: Literal["auto", "backbone", "dinov2", "siglip"] = "auto"
    semantic_weights: str | None = None
    geometry: Literal["auto", "vggt", "depth-anything"] | None = "auto"
    geometry_weights: str | None = None
    points: Literal["auto", "sonata", "plain"] = "auto"
    points_weights: str | None = None
    spatial_weight: float = 0.1
    episodic_weight: float = 0.1
    temperature: float = 0.07
    spare_negatives: int = 256

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require({"spatial_weight": 0, "episodic_weight": 0, "temperature": 0.001, "spare_negatives": 1})
        if self.spatial_weight and not self.grounding:
            raise InputError("veme.spatial_weight trains the grounding, which is off. Set it to 0.")

    def chosen(self, small: bool) -> "VemeSettings":
        """With `auto` decided for a backbone that is or is not `small`."""
        names: dict[str, Any] = {r: n for r, n in (LIGHT if small else PAPER).items() if getattr(self, r) == "auto"}
        if small and GEOMETRY in names and self.grounding:
            names["geometry_weights"] = self.geometry_weights or SMALL
        chosen = replace(self, **names)
        for role in PAPER:
            if getattr(chosen, f"{role}_weights") and (role not in chosen.used or getattr(chosen, role) == "plain"):
                raise InputError(f"veme.{role}_weights: these settings use no {role} encoder that takes weights.")
        return chosen

    def check_installed(self) -> None:
        for name, _ in self.used.values():
            encoder_class(name).check_installed()

    @property
    def used(self) -> dict[str, tuple[str, str]]:
        """For each role that is filled, the encoder's name and weights."""
        filled = {
            SEMANTIC: self.semantic != "backbone",
            GEOMETRY: self.grounding and self.geometry,
            POINTS: self.episodic_weight or self.append_episodic,
        }
        names = {role: getattr(self, role) for role in filled if filled[role]}
        return {r: (name, getattr(self, f"{r}_weights") or encoder_class(name).published) for r, name in names.items()}

    @property
    def frozen_roles(self) -> set[str]:
        return {role for role, (_, weights) in self.used.items() if weights != SMALL}

    def described(self, sketched: bool = False) -> "TrainedSettings":
        """Reads each encoder's configuration, though not yet its weights. A `sketched` published one needs neither."""

        def config(kind: Any, weights: str) -> dict[str, Any] | None:
            known = weights != SMALL and (weights == kind.published or kind.package)
            return None if sketched and known else kind.configuration(weights)

        encoders = {
            role: {"name": name, "frozen": weights != SMALL, "config": config(encoder_class(name), weights)}
            for role, (name, weights) in self.used.items()
        }
        deployed = {role: encoder for role, encoder in encoders.items() if role != POINTS or self.append_episodic}
        return TrainedSettings(**asdict(self), encoders=deployed, point_encoder=encoders.get(POINTS))


@dataclass
class TrainedSettings(VemeSettings, MemorySettings):
    """All that a checkpoint needs."""

    point_encoder: dict[str, Any] | None = None
