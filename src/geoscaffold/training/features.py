"""Frozen encoders' features on disk, so that no frame goes through such an encoder twice."""

import hashlib
import json
import shutil
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from uuid import uuid4

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from geoscaffold.errors import InputError
from geoscaffold.files import atomic, check_format
from geoscaffold.ledger import Ledger
from geoscaffold.policy import Policy

KIND, VERSION = "features", 1
SPARE = 2**30  # bytes of the disk that a cache never takes


@dataclass
class CacheSettings:
    """Where the features of frozen encoders are kept.

    Args:
        folder: Runs may share one; null for `features` in the run's folder.
        gigabytes: Once it holds this much, or the checkpoints need the rest of the disk, further frames are encoded
            each time. 0 turns the cache off.
    """

    folder: Path | None = None
    gigabytes: float = 100.0

    def __post_init__(self) -> None:
        if not self.gigabytes >= 0:
            raise InputError(f"feature_cache.gigabytes must be at least 0, not {self.gigabytes}.")


class FeatureCache:
    """Frames are known by their pixels, and encoders by their weights, so no entry is ever stale.

    Each batch's new frames go into a file of their own, which lets ranks and runs share the folder without locks.
    """

    def __init__(self, cache: CacheSettings, run: Path, policy: Policy, precision: str, ranks: int) -> None:
        folder, gigabytes = cache.folder or run / "features", cache.gigabytes
        settings = policy.settings
        digest = hashlib.sha1(repr((precision, settings.rig.width, policy.backbone.grid)).encode())
        named = dict(policy.methods.named_parameters())
        if policy.frozen_tower:
            digest.update(repr((type(policy.backbone), policy.backbone.frame_size)).encode())
            decoding = set(policy.backbone.decoder.parameters())
            named |= {name: weight for name, weight in policy.backbone.named_parameters() if weight not in decoding}
        for name, parameter in named.items():
            if not parameter.requires_grad:
                digest.update(name.encode())
                digest.update(parameter.detach().cpu().flatten().view(torch.uint8).numpy())
        self.folder, self.limit, self.ranks = folder / digest.hexdigest()[:16], gigabytes * 1e9, ranks
        self._places: dict[str, tuple[Path, int]] = {}
        self._sizes: dict[Path, int] = {}
        self._held = 0
        self.reserved = 0  # bytes of the disk that it leaves free
        self.ledger = None if cache.folder else Ledger(run)  # a shared folder outlasts any one run

    def refresh(self) -> None:
        """Learn what other ranks and earlier runs have stored."""
        present = set(self.folder.glob("[!.]*.safetensors"))
        for path in sorted(present - self._sizes.keys()):
            try:
                with safe_open(path, "pt") as file:
                    header = json.loads(file.metadata()["header"])
            except (OSError, SafetensorError, KeyError, TypeError) as error:
                raise InputError(f"{path}: is damaged ({error}). Delete it, and it will be made again.") from None
            check_format(path, header, KIND, VERSION)
            self._note(path, header["digests"])
        self._held = sum(self._sizes[path] for path in present)

    def __call__(
        self, digests: Sequence[str], frames: Tensor, compute: Callable[[Tensor], dict[str, Tensor]]
    ) -> dict[str, Tensor]:
        rows = self._read({digest for digest in digests if digest in self._places}, frames.device)
        if missing := {digest: index for index, digest in enumerate(digests) if digest not in rows}:
            computed = compute(frames[list(missing.values())])
            rows |= {digest: {name: computed[name][row] for name in computed} for row, digest in enumerate(missing)}
            if self._held < self.limit and self._free() > self.reserved + SPARE:
                self._write(list(missing), computed)
        return {name: torch.stack([rows[digest][name] for digest in digests]) for name in rows[digests[0]]}

    def _free(self) -> int:
        self.folder.mkdir(parents=True, exist_ok=True)
        return shutil.disk_usage(self.folder).free

    def _read(self, digests: set[str], device: torch.device) -> dict[str, dict[str, Tensor]]:
        by_file, rows = defaultdict(list), {}
        for digest in digests:
            by_file[self._places[digest][0]].append(digest)
        for path, wanted in by_file.items():
            if not path.exists():  # a cache may be emptied at any time
                continue
            with safe_open(path, "pt") as file:
                stored = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
                for digest in wanted:
                    rows[digest] = {name: values[self._places[digest][1]].to(device) for name, values in stored.items()}
        return rows

    def _write(self, digests: list[str], features: dict[str, Tensor]) -> None:
        path, header = (
            self.folder / f"{uuid4().hex}.safetensors",
            {"kind": KIND, "version": VERSION, "digests": digests},
        )
        if self.ledger:
            self.ledger.expect(path)
        with atomic(path) as scratch:
            tensors = {name: values.contiguous() for name, values in features.items()}
            scratch.write_bytes(save(tensors, {"header": json.dumps(header)}))
        self._note(path, digests)
        self._held += self._sizes[path] * self.ranks  # the others write about as much

    def _note(self, path: Path, digests: Sequence[str]) -> None:
        self._sizes[path] = path.stat().st_size
        self._places |= {digest: (path, row) for row, digest in enumerate(digests)}
