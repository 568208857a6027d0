"""The deployed agent: an instruction and RGB frames in, actions out. It imports no training code."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from geoscaffold.acceleration import compile_blocks, require_agreement
from geoscaffold.bundle import load_policy
from geoscaffold.dialogue import FRAME, HISTORY
from geoscaffold.errors import InputError
from geoscaffold.frames import fit_frame
from geoscaffold.memory import INSTRUCTION_TOKENS
from geoscaffold.methods.base import Past
from geoscaffold.policy import Outputs, Policy
from geoscaffold.rig import Action, Rig
from geoscaffold.scans import NOTHING, Scan, Sensors, scan
from geoscaffold.schedule import check_instruction
from geoscaffold.streaming import Streams

PROBE = "Walk past the sofa, turn left at the door and stop beside the bed."
LONG_INSTRUCTION = "go " * INSTRUCTION_TOKENS
SHARED_TOKENS = 2048  # a longer prompt gets a pass of its own, since each row's mask grows with the longest's square


@dataclass(frozen=True)
class Decision:
    action: Action
    logits: tuple[float, ...]  # in the order of `Action`
    geometry: dict[str, np.ndarray] = field(default_factory=dict)  # only from a checkpoint's heads

    @property
    def probabilities(self) -> tuple[float, ...]:
        weights = np.exp(np.array(self.logits) - max(self.logits))
        return tuple((weights / weights.sum()).tolist())


@dataclass
class Walk:
    """All that a stream needs to open its next window."""

    instruction: str
    long: bool
    actions: bytearray = field(default_factory=bytearray)
    memory: dict[int, Tensor] = field(default_factory=dict)  # turn to its features, kept from when it was seen
    scans: dict[int, Scan] = field(default_factory=dict)  # of the turns in `memory`, if the policy senses
    shown: list[Scan] = field(default_factory=list)  # of the frames in this window


class Navigator:
    """Follows one instruction in each of its `streams`, and batches those that step together."""

    def __init__(
        self, policy: Policy, streams: int = 1, blocked_latents: bool = False, compile: bool | None = False
    ) -> None:
        """With `compile`, blocks are compiled, on a GPU replayed as CUDA graphs, and checked against the plain path.

        With None, that is done on a GPU only.
        """
        compile = policy.device.type == "cuda" if compile is None else compile
        if blocked_latents:
            if "scaffold" not in policy.methods or not policy.methods["scaffold"].turn:
                raise InputError("This policy has no query tokens, so it has no latents to block.")
            policy = policy.hiding("scaffold")
        if compile:
            compile_blocks(policy)
        self.policy, self.streams = policy, streams
        self.rig, self.device = policy.settings.rig, policy.device
        self.senses = policy.points is not None  # whether each frame must come with depth and pose
        self.walks: dict[int, Walk] = {}
        self._decoder = Streams(policy, streams, graphs=compile and self.device.type == "cuda")
        self.fast_path_difference = self._warm_up() if compile else None

    @classmethod
    def load(
        cls,
        export: str | Path,
        device: str | torch.device | None = None,
        streams: int = 1,
        blocked_latents: bool = False,
        compile: bool | None = None,
    ) -> "Navigator":
        """Open an export. By default it runs on a GPU if there is one, and is compiled if it does."""
        return cls(load_policy(export, default_device(device)), streams, blocked_latents, compile)

    def reset(self, instruction: str, stream: int = 0) -> None:
        if not 0 <= stream < self.streams:
            raise IndexError(f"This navigator has streams 0 to {self.streams - 1}, not {stream}.")
        prompt = self.policy.dialogue.first_step(instruction, 0)  # refuses a bad one now, not in a batch with others
        self.walks[stream] = Walk(check_instruction(instruction), len(prompt) > SHARED_TOKENS)

    def act(self, rgb: np.ndarray, stream: int = 0, sensors: Sensors | None = None) -> Action:
        """The action for a `(height, width, 3)` uint8 frame. The next call assumes that it was taken."""
        return self.decide({stream: rgb}, {stream: sensors} if sensors else None)[stream].action

    def override(self, action: int, stream: int = 0) -> None:
        """Say that `action` was taken instead of the last one returned."""
        self.walks[stream].actions[-1] = Action(action)

    @torch.inference_mode()
    def decide(
        self, frames: Mapping[int, np.ndarray], sensors: Mapping[int, Sensors] | None = None
    ) -> dict[int, Decision]:
        """One step of each stream in `frames`. Bad input leaves every stream as it was.

        `sensors` is read only by a policy that `senses`.
        """
        if idle := frames.keys() - self.walks.keys():
            raise RuntimeError(f"Call reset(instruction) before the first frame of stream {min(idle)}.")
        settings = self.policy.settings.dialogue
        fitted = {stream: fit_frame(rgb, self.rig) for stream, rgb in frames.items()}
        steps = {stream: len(self.walks[stream].actions) for stream in frames}
        looking = [stream for stream, step in steps.items() if step % settings.actions_per_turn == 0]
        scans = self._scan({stream: fitted[stream] for stream in looking}, sensors or {})
        features: dict[int, Tensor] = {}
        if looking:
            seen = torch.from_numpy(np.stack([fitted[stream] for stream in looking]))
            encoded = self._decoder.encode(seen.contiguous())  # another order in memory would be compiled anew
            features = dict(zip(looking, encoded, strict=True))

        # Streams whose new tokens are about as many share a pass, so that little of it is padding.
        passes = defaultdict(list)
        for stream, step in steps.items():
            opens = step % settings.window_steps == 0
            alone = stream if opens and self.walks[stream].long else None
            passes[opens, step == 0, stream in features, alone].append(stream)
        decisions = {}
        for (opens, *_), streams in passes.items():
            outputs = self._advance(streams, features, scans, opens)
            logits = self.policy.action_logits(outputs).cpu().numpy()
            if not np.isfinite(logits).all():
                raise FloatingPointError("The policy's output is not finite; its weights are damaged.")
            geometry = self._geometry(outputs, len(streams)) if streams[0] in features else [{}] * len(streams)
            for stream, row, maps in zip(streams, logits, geometry, strict=True):
                decisions[stream] = Decision(Action(int(row.argmax())), tuple(row.tolist()), maps)

        for stream, decision in decisions.items():
            self.walks[stream].actions.append(decision.action)
            if stream in features:
                turn = steps[stream] // settings.actions_per_turn
                self._remember(self.walks[stream], turn, features[stream], scans.get(stream))
        return decisions

    def _warm_up(self) -> float:
        """Go through each kind of pass, so that none is compiled in the middle of an episode.

        Returns by what share of their size the logits differ from the plain path's, and refuses too large a one.
        """
        settings, streams = self.policy.settings.dialogue, min(2, self.streams)
        # PyTorch compiles a size of 1 apart: one stream or several, one token or several.
        walks = [(PROBE, count, settings.window_steps + 1) for count in range(1, streams + 1)]
        with torch.compiler.set_stance("force_eager"):
            plain = Navigator(self.policy, streams)._probe(walks)
        if self.device.type == "cuda":  # the first walk sizes the cache, and the second captures one stream's graphs
            steps = (1 + -(-settings.history // settings.window)) * settings.window_steps
            self._probe([(LONG_INSTRUCTION, 1, steps), ("go", 1, steps)])
        half = self.policy.backbone.decoder.dtype != torch.float32
        setting = "Navigator.load(..., compile=False), or --no-compile"
        return require_agreement("logits", plain, self._probe(walks), 0.15 if half else 0.01, setting)

    def _probe(self, walks: Sequence[tuple[str, int, int]]) -> Tensor:
        """The logits of made-up walks, each an instruction, a number of streams and a number of steps."""
        logits = []
        for instruction, streams, steps in walks:
            frames, actions = probe_walk(self.rig, steps)
            for stream in range(streams):
                self.reset(instruction, stream)
            for step in range(steps):
                seen = {stream: frames[step - stream] for stream in range(streams)}
                for stream, decision in self.decide(seen, dict.fromkeys(seen, NOTHING)).items():
                    logits.append(decision.logits)
                    self.override(actions[step], stream)
        self.walks.clear()
        return torch.tensor(logits)

    def _scan(self, frames: Mapping[int, np.ndarray], sensors: Mapping[int, Sensors]) -> dict[int, Scan]:
        if not (points := self.policy.points):
            return {}
        if frames.keys() - sensors.keys():
            raise InputError(
                "This policy reads a point cloud, so each frame must come with depth and pose: "
                "call act(rgb, sensors=Sensors(depth, pose)). A policy trained without append_episodic needs RGB alone."
            )
        return {stream: scan(rgb, sensors[stream], self.rig, points.side) for stream, rgb in frames.items()}

    def _advance(
        self, streams: list[int], features: Mapping[int, Tensor], scans: Mapping[int, Scan], opens: bool
    ) -> Outputs:
        dialogue, settings = self.policy.dialogue, self.policy.settings.dialogue
        scripts, history, shown, pasts = [], [], [], []
        for stream in streams:
            walk = self.walks[stream]
            step = len(walk.actions)
            if opens:
                turns = settings.history_turns(step // settings.actions_per_turn)
                history += [walk.memory[turn] for turn in turns]
                walk.shown = [walk.scans[turn] for turn in turns if self.senses]
                scripts.append(dialogue.first_step(walk.instruction, len(turns)))
            else:
                scripts.append(dialogue.later_step(step, walk.actions[-1]))
            if stream in features:
                shown.append(features[stream])
                pasts.append(Past(walk.actions, [*walk.shown, scans[stream]] if self.senses else ()))
        visual = {name: torch.stack(seen) for name, seen in ((HISTORY, history), (FRAME, shown)) if seen}
        return self._decoder.extend(streams, scripts, visual, pasts, opens)

    def _remember(self, walk: Walk, turn: int, features: Tensor, scanned: Scan | None) -> None:
        kept = self.policy.settings.dialogue.remembered(turn + 1)
        walk.memory = {earlier: stored for earlier, stored in walk.memory.items() if earlier in kept}
        if turn in kept:
            walk.memory[turn] = self.policy.pool(features[None])[0].clone()  # a view would keep its whole batch alive
        if scanned:
            walk.shown.append(scanned)
            walk.scans = {seen: stored for seen, stored in (walk.scans | {turn: scanned}).items() if seen in kept}

    def _geometry(self, outputs: Outputs, turns: int) -> list[dict[str, np.ndarray]]:
        return [{} for _ in range(turns)]


def probe_walk(rig: Rig, steps: int) -> tuple[np.ndarray, np.ndarray]:
    """Frames that are blocks of colour, and moves, on which two ways of running a policy are compared."""
    random = np.random.default_rng(0)
    blocks = random.integers(0, 256, (steps, 6, 8, 3), dtype=np.uint8)
    rows, columns = np.arange(rig.height) * 6 // rig.height, np.arange(rig.width) * 8 // rig.width
    return blocks[:, rows][:, :, columns], random.integers(1, 4, steps)


def default_device(device: str | torch.device | None = None) -> torch.device:
    try:
        chosen = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError:
        raise InputError(f"{device!r} is not a device. Try cpu, cuda or cuda:1.") from None
    if chosen.type != "cpu":
        present = torch.accelerator.current_accelerator(check_available=True)
        count = torch.accelerator.device_count() if present and present.type == chosen.type else 0
        if (chosen.index or 0) >= count:
            raise InputError(f"There is no device {chosen}: PyTorch sees {count} of that kind.")
    return chosen
