"""The baseline: the same dialogue through a stock transformers model, with SDPA and its own cache.

It is spared image preprocessing, data loading and the overhead of `generate`, all of which ours is charged with.
"""

from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model

from benchmarks.bench import DEVICE, clock, timed
from geoscaffold.training.lora import PROJECTIONS

HISTORY = TURNS = 8
PROMPT, LEAD_IN, CLOSING, REPLY = 96, 3, 13, 2  # tokens of text; a reply is an action and an end token
WINDOWS_A_STEP = 2


class Prompts:
    """Random token ids and pixels, in the form that a family's processor gives them."""

    def __init__(self, model: Any) -> None:
        self.config, self.dtype = model.config, model.dtype
        config, vision = model.config, model.config.vision_config
        self.qwen = config.model_type.startswith("qwen")
        if self.qwen:
            self.frame = [config.vision_start_token_id, *[config.image_token_id] * 196, config.vision_end_token_id]
        elif config.model_type == "llava_onevision":
            self.frame = [config.video_token_id] * (196 + 1)
        else:
            side = vision.image_size // vision.patch_size // config.scale_factor
            self.frame = [*self.text(2), *[config.image_token_id] * side**2, *self.text(1)]

    def text(self, tokens: int) -> list[int]:
        return torch.randint(100, 4000, (tokens,)).tolist()

    def turn(self, index: int) -> list[int]:
        opening = self.text(LEAD_IN) if index else self.text(PROMPT) + self.frame * HISTORY
        return opening + self.frame + self.text(CLOSING)

    def inputs(self, rows: list[list[int]], frames: int) -> dict[str, torch.Tensor]:
        """`frames` counts those of all rows."""
        ids, vision = torch.tensor(rows, device=DEVICE), self.config.vision_config
        if self.qwen:
            values = 3 * vision.temporal_patch_size * vision.patch_size**2
            return {
                "input_ids": ids,
                "mm_token_type_ids": (ids == self.config.image_token_id).int(),
                "pixel_values": torch.randn(frames * 28 * 28, values, dtype=self.dtype, device=DEVICE),
                "image_grid_thw": ids.new_tensor([[1, 28, 28]] * frames),
            }
        pixels = torch.randn(frames, 3, vision.image_size, vision.image_size, dtype=self.dtype, device=DEVICE)
        if self.config.model_type == "llava_onevision":
            return {"input_ids": ids, "pixel_values_videos": pixels[:, None]}
        return {"input_ids": ids, "pixel_values": pixels.unflatten(0, (len(rows), -1))}


@torch.inference_mode()
def turn_seconds(model: Any, windows: int) -> list[float]:
    """Of each turn after a first window. A turn is the two passes in which `generate` would write its reply."""
    prompts, seconds = Prompts(model.eval()), []
    for index in list(range(TURNS)) * (1 + windows):
        if index == 0:
            cache, length = None, 0
        inputs = prompts.inputs([prompts.turn(index)], 1 if index else 1 + HISTORY)
        start = clock()
        for _ in range(REPLY):
            positions = length + torch.arange(inputs["input_ids"].shape[1], device=DEVICE)[None]
            length += positions.shape[1]
            positions = positions.expand(3, 1, -1) if prompts.qwen else positions
            output = model(**inputs, position_ids=positions, past_key_values=cache, use_cache=True, logits_to_keep=1)
            cache, token = output.past_key_values, int(output.logits[0, -1].argmax())
            inputs = {"input_ids": torch.tensor([[token]], device=DEVICE)}
        seconds.append(clock() - start)
    return seconds[TURNS:]


def step_seconds(model: Any, steps: int, lora: bool) -> list[float]:
    """Of each step after the first two: gradient checkpointing, logits at every position, and fused AdamW."""
    prompts, ids, labels = Prompts(model), [], []
    for index in range(TURNS):
        asked, reply = prompts.turn(index), prompts.text(REPLY)
        ids += asked + reply
        labels += [-100] * len(asked) + reply
    inputs = prompts.inputs([ids] * WINDOWS_A_STEP, (HISTORY + TURNS) * WINDOWS_A_STEP)
    inputs["labels"] = torch.tensor([labels] * WINDOWS_A_STEP, device=DEVICE)
    model.train().gradient_checkpointing_enable()
    if lora:
        inject_adapter_in_model(LoraConfig(r=16, target_modules=f".*language_model.*({'|'.join(PROJECTIONS)})"), model)
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 2e-5, fused=True)

    def step() -> None:
        model(**inputs, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return [timed(step) for _ in range(2 + steps)][2:]
