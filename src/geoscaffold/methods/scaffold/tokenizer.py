"""Stage I's networks: depth maps to a 10x10 grid of latents, and back."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from geoscaffold.targets import FAR

GRID = 10
NEAR = 0.01  # the least normalised depth that is told apart


def normalise(metres: Tensor) -> Tensor:
    """Depth in 0 to 1. Invalid pixels stay 0."""
    return (metres / FAR).clamp(0, 1)


def valid_mean(errors: Tensor, depth: Tensor) -> Tensor:
    """For each map, the mean of `errors` over the pixels where `depth` is valid."""
    valid = depth > 0
    return (errors * valid).sum((1, 2)) / valid.sum((1, 2)).clamp(min=1)


def depth_errors(predicted: Tensor, depth: Tensor) -> dict[str, Tensor]:
    error = (predicted - depth).abs()
    return {
        "error_metres": FAR * valid_mean(error, depth),
        "relative_error": valid_mean(error / depth.clamp(min=NEAR), depth),
    }


class _Residual(nn.Sequential):
    def __init__(self, width: int) -> None:
        super().__init__(
            nn.GroupNorm(1, width), nn.Conv2d(width, width, 3, padding=1), nn.SiLU(), nn.Conv2d(width, width, 1)
        )

    def forward(self, maps: Tensor) -> Tensor:
        return maps + super().forward(maps)


class DepthTokenizer(nn.Module, ABC):
    """Takes normalised `(maps, SIZE, SIZE)` depth. The defaults give the paper's 0.74M parameters."""

    channels: int  # what a head predicts for each cell of the grid

    def __init__(self, width: int, latent: int, encoded: int) -> None:
        super().__init__()
        half = width // 2
        self.encoder = nn.Sequential(
            nn.Conv2d(2, half, 4, stride=4),
            nn.SiLU(),
            nn.Conv2d(half, width, 4, stride=2, padding=1),
            _Residual(width),
            _Residual(width),
            nn.Conv2d(width, encoded, 1),
        )
        self.decoder = nn.Sequential(
            nn.Conv2d(latent, width, 3, padding=1),
            _Residual(width),
            _Residual(width),
            nn.Conv2d(width, 4 * half, 1),
            nn.PixelShuffle(2),
            nn.SiLU(),
            nn.Conv2d(half, 16, 3, padding=1),
            nn.PixelShuffle(4),
        )

    def encode(self, depth: Tensor) -> Tensor:
        """`(maps, cells, channels)`. The logarithm gives near and far surfaces the same relative precision."""
        valid = depth > 0
        maps = torch.stack([(depth.clamp(min=NEAR).log() + 1.5) * valid, (~valid).to(depth.dtype)], dim=3)
        return self.encoder(maps.permute(0, 3, 1, 2)).flatten(2).transpose(1, 2).float()

    @torch.no_grad()
    def targets(self, depth: Tensor) -> Tensor:
        """`encode` in float32 whatever the run's precision, so that a map always has the same labels."""
        with torch.autocast(depth.device.type, enabled=False):
            return self.encode(depth)

    def decode(self, latents: Tensor) -> Tensor:
        return squash(self.decoder(latents.transpose(1, 2).unflatten(2, (GRID, GRID)))[:, 0])

    def forward(self, depth: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """The reconstruction, and Stage I's weighted losses for each map."""
        latents, losses = self.bottleneck(self.encode(depth))
        decoded = self.decode(latents)
        error = (decoded.log() - depth.clamp(min=NEAR).log()).abs()
        return decoded, {"reconstruction": valid_mean(error, depth), **losses}

    @abstractmethod
    def bottleneck(self, encoded: Tensor) -> tuple[Tensor, dict[str, Tensor]]: ...

    @abstractmethod
    def token_loss(self, predicted: Tensor, depth: Tensor) -> Tensor:
        """`(maps, cells)`: how far a head's `(maps, cells, channels)` is from the latents of `depth`."""

    @abstractmethod
    def render(self, predicted: Tensor) -> Tensor:
        """A head's prediction as depth, differentiably."""


def squash(raw: Tensor) -> Tensor:
    """Network outputs to normalised depth. It reaches a little past 1, so that 1 needs no infinite output."""
    return 1.2 * torch.sigmoid(raw.float() - 1.5) + 1e-4


class DepthVQVAE(DepthTokenizer):
    """Codes lie on a low-dimensional sphere, and unused ones are moved onto data: both keep the codebook in use."""

    usage: Tensor

    def __init__(self, width: int = 120, latent: int = 8, entries: int = 128) -> None:
        super().__init__(width, latent, latent)
        self.channels = entries
        self.entries = nn.Parameter(F.normalize(torch.randn(entries, latent), dim=1))
        self.register_buffer("usage", torch.zeros(entries))  # moving share of each code, where 1 is an even share

    @property
    def codebook(self) -> Tensor:
        return F.normalize(self.entries, dim=1)

    def nearest(self, encoded: Tensor) -> Tensor:
        with torch.autocast(encoded.device.type, enabled=False):
            return (encoded @ self.codebook.T).argmax(-1)

    def codes(self, depth: Tensor) -> Tensor:
        """Equation 4: `(maps, cells)` code indices."""
        return self.nearest(self.targets(depth))

    def bottleneck(self, encoded: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        encoded = F.normalize(encoded, dim=-1)
        codes = self.nearest(encoded)
        quantised = F.embedding(codes, self.codebook)
        if self.training:
            counts = torch.bincount(codes.flatten(), minlength=self.channels)
            self.usage.lerp_(counts * self.channels / codes.numel(), 0.05)
        return encoded + (quantised - encoded).detach(), {
            "codebook": (quantised - encoded.detach()).square().mean((1, 2)),
            "commitment": 0.25 * (encoded - quantised.detach()).square().mean((1, 2)),
        }

    @torch.no_grad()
    def revived(self, depth: Tensor) -> Tensor:
        """The entries, with those that are hardly used moved onto random cells of `depth`."""
        cells = F.normalize(self.encode(depth).flatten(0, 1), dim=1)
        unused = self.usage < 0.03
        self.usage[unused] = 0.1
        return torch.where(unused[:, None], cells[torch.randint(len(cells), (self.channels,))], self.entries)

    def token_loss(self, predicted: Tensor, depth: Tensor) -> Tensor:
        return F.cross_entropy(predicted.flatten(0, 1), self.codes(depth).flatten(), reduction="none").view(-1, GRID**2)

    def render(self, predicted: Tensor) -> Tensor:
        return self.decode(predicted.softmax(-1) @ self.codebook)


class DepthVAE(DepthTokenizer):
    """The paper's continuous ablation: the same networks and grid, with a Gaussian in place of the codebook."""

    def __init__(self, width: int = 120, latent: int = 8, kl_weight: float = 1e-3) -> None:
        super().__init__(width, latent, 2 * latent)
        self.channels, self.kl_weight = latent, kl_weight

    def bottleneck(self, encoded: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        mean, log_variance = encoded.chunk(2, dim=-1)
        noise = torch.randn_like(mean) * (log_variance / 2).exp() if self.training else 0
        divergence = (mean.square() + log_variance.exp() - 1 - log_variance).mean((1, 2)) / 2
        return mean + noise, {"divergence": self.kl_weight * divergence}

    def token_loss(self, predicted: Tensor, depth: Tensor) -> Tensor:
        return (predicted - self.targets(depth)[..., : self.channels]).square().mean(-1)

    def render(self, predicted: Tensor) -> Tensor:
        return self.decode(predicted)
