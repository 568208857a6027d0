"""`python -m benchmarks.digests [SHARE]`: what knowing inputs by content costs, at a share of the full sizes."""

import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image

from geoscaffold import digests
from geoscaffold.data.packs import Recording
from geoscaffold.data.store import StoreWriter, claim_store
from geoscaffold.data.trajectories import Trajectory
from geoscaffold.ledger import Ledger
from geoscaffold.rig import RIGS
from geoscaffold.simulators.scenes import scene_contents
from geoscaffold.training.inputs import content_of

STEPS = 100


def sparse(path: Path, size: int) -> Path:
    """It takes no room, and reading it measures the hashing and not the disk."""
    with path.open("wb") as file:
        file.truncate(size)
    return path


def scenes(folder: Path, share: float) -> tuple[str, Callable[[], object]]:
    names = [sparse(folder / f"{number}.glb", 10**8).name for number in range(round(300 * share))]
    return f"{len(names):,} scenes, {len(names) / 10:g} GB", lambda: scene_contents(folder, names, navmeshes=True)


def frames(folder: Path, share: float) -> tuple[str, Callable[[], object]]:
    Image.new("RGB", (64, 48)).save(folder / "frame.jpg")
    data, records = (folder / "frame.jpg").read_bytes(), []
    for number in range(round(10_000 * share)):
        (folder / str(number) / "rgb").mkdir(parents=True)
        for step in range(1, STEPS + 1):
            (folder / str(number) / "rgb" / f"{step:03}.jpg").write_bytes(data)
        records.append({"id": number, "video": str(number), "instructions": "Go.", "actions": [-1] + [1] * (STEPS - 1)})
    (folder / "annotations.json").write_text(json.dumps(records))
    return f"{STEPS * len(records):,} JPEG files in StreamVLN's layout", lambda: content_of(folder)


def store(folder: Path, share: float) -> tuple[str, Callable[[], object]]:
    recording, count, actions = Recording(), round(10_000 * share), np.ones(STEPS, int)
    for rgb in np.random.default_rng(0).integers(256, size=(STEPS, 24, 32, 3), dtype=np.uint8):
        recording.append(rgb)
    with claim_store(folder, RIGS["small"], None, count, {}), StoreWriter(folder) as writer:
        for key in range(count):
            writer.add(key, Trajectory(str(key), "house", ("Go.",), actions, actions), recording, "benchmark")
    size = sum(path.stat().st_size for path in folder.iterdir()) / 1e9
    return f"A store of {count:,} trajectories, {size:.1f} GB", lambda: content_of(folder)


def checkpoint(folder: Path, share: float) -> tuple[str, Callable[[], object]]:
    path = sparse(folder / "last.ckpt", round(50e9 * share))
    return f"Recording a checkpoint of {50 * share:g} GB in the ledger", lambda: Ledger(folder).add(path)


def main(share: float) -> None:
    print("| Input | First time, CPU s | Unchanged, CPU s |\n|---|--:|--:|")
    for case in scenes, frames, store, checkpoint:
        with TemporaryDirectory() as folder, TemporaryDirectory() as cache:
            os.environ[digests.CACHE_VARIABLE] = cache
            title, work = case(Path(folder), share)
            time.sleep(digests.SETTLED)
            times = []
            for _ in range(2):
                start = time.process_time()
                work()
                times.append(time.process_time() - start)
            print(f"| {title} | {times[0]:.3g} | {times[1]:.3g} |", flush=True)


if __name__ == "__main__":
    main(float(sys.argv[1]) if sys.argv[1:] else 1)
