"""Depth and pose as points. Training and inference build their point clouds by these same rules.

A point is nine numbers: its place in metres with Z up, its colour from 0 to 1, and its unit normal.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from geoscaffold.errors import InputError
from geoscaffold.rig import Rig

CHANNELS = 9
PLACE, COLOUR, NORMAL = slice(0, 3), slice(3, 6), slice(6, 9)
FAR = 10.0  # metres; depth sensors clip here, so such readings are no surface
BITS = 16  # of a voxel's index along each axis


class Sensors(NamedTuple):
    depth: np.ndarray  # (height, width) metres along the optical axis, covering the rig's view; 0 where unknown
    pose: Sequence[float]  # the agent's x, y, z and yaw, in the conventions of `rig`


NOTHING = Sensors(np.zeros((1, 1), np.float32), (0.0, 0.0, 0.0, 0.0))  # for a step on which nothing was measured


class PointSettings(NamedTuple):
    side: int  # of the grid of pixels taken from each frame
    voxel: float  # metres
    limit: int  # points in a cloud


class Scan(NamedTuple):
    """What one frame saw."""

    points: np.ndarray  # (points, 9) from the camera's foot: X to the right, Y ahead and Z up
    pose: np.ndarray  # (4,)


def scan(rgb: np.ndarray, sensors: Sensors, rig: Rig, side: int) -> Scan:
    """The points under a `side` by `side` grid of pixels."""
    depth, pose = np.asarray(sensors.depth), np.asarray(sensors.pose, dtype=np.float64)
    if depth.ndim != 2 or depth.dtype.kind != "f" or not depth.size:
        raise InputError(f"Depth must be floats in metres of shape (height, width), not {depth.dtype} {depth.shape}.")
    if pose.shape != (4,) or not np.isfinite(pose).all():
        raise InputError(f"A pose must be four finite numbers (x, y, z and yaw), not {sensors.pose}.")
    rows, columns = ((2 * np.arange(side) + 1) * size // (2 * side) for size in depth.shape)
    down, across = (rows + 0.5) / depth.shape[0], (columns + 0.5) / depth.shape[1]
    ahead = depth[rows][:, columns]
    valid = (ahead > 0) & (ahead < FAR)
    ahead = np.where(valid, ahead, 0)
    right, up = (across - 0.5) * rig.width / rig.focal, (0.5 - down[:, None]) * rig.height / rig.focal
    place = np.stack([right * ahead, ahead, up * ahead], axis=-1)
    normal = np.cross(*np.gradient(place, axis=(0, 1)))
    normal *= -np.sign((normal * place).sum(-1, keepdims=True))  # towards the camera
    normal /= np.linalg.norm(normal, axis=-1, keepdims=True).clip(1e-12)
    colour = rgb[(down * rgb.shape[0]).astype(int)][:, (across * rgb.shape[1]).astype(int)] / 255
    place[..., 2] += rig.camera_height
    return Scan(np.concatenate([place, colour, normal], axis=-1)[valid].astype(np.float32), pose)


def fuse(scans: Sequence[Scan], voxel: float, limit: int) -> np.ndarray:
    """One cloud of all `scans`, as seen from the last one's pose. The newest point in each voxel stands for it."""
    clouds = [np.zeros((0, CHANNELS), np.float32)]
    for points, pose in reversed(scans):
        x, y, z, yaw = pose - scans[-1].pose
        turn = _about_z(yaw)
        shift = np.array([x, -z, y], np.float32) @ _about_z(-scans[-1].pose[3])
        clouds.append(np.hstack([points[:, PLACE] @ turn + shift, points[:, COLOUR], points[:, NORMAL] @ turn]))
    return voxel_sample(np.concatenate(clouds), voxel, limit)


def voxel_sample(points: np.ndarray, voxel: float, limit: int) -> np.ndarray:
    """The first point in each voxel, evenly thinned to `limit`, along a Z-order curve so that neighbours stay close."""
    cells = np.floor(points[:, PLACE] / voxel).astype(np.int64) + 2 ** (BITS - 1)
    for shift, mask in ((16, 0xFF0000FF), (8, 0xF00F00F00F), (4, 0xC30C30C30C3), (2, 0x249249249249)):
        cells = (cells | cells << shift) & mask  # two zeros come between the bits of each index
    firsts = np.unique(cells @ (1, 2, 4), return_index=True)[1]
    return points[firsts[np.arange(limit) * len(firsts) // limit] if len(firsts) > limit else firsts]


def _about_z(angle: float) -> np.ndarray:
    """Turns row vectors to the left."""
    cos, sin = math.cos(angle), math.sin(angle)
    return np.array([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]], np.float32)
