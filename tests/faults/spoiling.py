"""Inputs changed in the ways that are hardest to notice."""

import hashlib
import os
from contextlib import contextmanager
from pathlib import Path

from geoscaffold.simulators.embedded import simulator

SCENE = Path("houses/scenes/train_0_0000.glb")


@contextmanager
def in_place(path, same_date=True):
    """Yield the file's bytes to be changed. Its inode, size and modification time stay as they were."""
    path = Path(path)
    before, data = path.stat(), bytearray(path.read_bytes())
    yield data
    assert len(data) == before.st_size and data != path.read_bytes()
    path.write_bytes(data)
    if same_date:
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def flip(path, place=-1, same_date=True):
    with in_place(path, same_date) as data:
        data[place] ^= 1


def repaint(scene=SCENE, same_date=True):
    """Turn the white ceilings red."""
    with in_place(scene, same_date) as data:
        data[:] = data.replace(bytes([241, 241, 238, 255]), bytes([200, 0, 0, 255]))
    simulator._mesh.cache_clear()  # as in a new process


def held(folder):
    """Every file that users see."""
    files = filter(Path.is_file, Path(folder).rglob("[!.]*"))
    return {path.relative_to(folder): hashlib.sha256(path.read_bytes()).hexdigest() for path in files}
