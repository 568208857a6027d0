"""Colour augmentation, on a batch and on its device. It moves no pixel, so the geometric targets stay true."""

import torch
from torch import Tensor
from torch.nn import functional as F

DRAWS = 5


def augment_colour(frames: Tensor, draws: Tensor) -> Tensor:
    """StreamVLN's recipe for `(frames, height, width, 3)` uint8, given `(frames, DRAWS)` uniform numbers.

    Brightness and saturation change by up to 20%. Then, each half of the time: 4-bit posterising, sharpening by 1.5,
    and stretching each channel's contrast.
    """
    brightness, saturation, posterise, sharpen, stretch = draws.T[..., None, None, None]
    images = (frames.permute(0, 3, 1, 2).contiguous() * (0.8 + 0.4 * brightness)).clamp_(max=255)
    grey = 0.299 * images[:, :1] + 0.587 * images[:, 1:2] + 0.114 * images[:, 2:]
    images = torch.lerp(grey, images, 0.8 + 0.4 * saturation).clamp_(0, 255).round_()
    level = torch.where(posterise < 0.5, 16, 1)
    images = images.div_(level).floor_().mul_(level)

    padded = F.pad(images, (1, 1, 1, 1), mode="replicate")
    rows = padded[:, :, :-2] + padded[:, :, 1:-1] + padded[:, :, 2:]
    smooth = (rows[..., :-2] + rows[..., 1:-1] + rows[..., 2:] + 4 * images) / 13
    images = torch.lerp(smooth, images, torch.where(sharpen < 0.5, 1.5, 1.0)).clamp_(0, 255)

    low, high = images.amin((2, 3), keepdim=True), images.amax((2, 3), keepdim=True)
    stretched = (stretch < 0.5) & (high > low)
    images = (images - low * stretched) * torch.where(stretched, 255 / (high - low), 1.0)
    return images.round_().to(torch.uint8).permute(0, 2, 3, 1)
