"""`python tests/formats/record.py FOLDER`: store one of everything, with the values that it gives.

`v1` was recorded by the first release and is never recorded again. A new format version gets a folder beside it.
"""

import hashlib
import io
import json
import os
import shutil
import sys
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import torch

from geoscaffold.cli import run

PLACE = "--episodes", "houses/train/train.json.gz", "--scenes", "houses/scenes"
FIT = "--data.sources", "[store]", "--data.workers", 0, "--trainer.enable_progress_bar", "false"
COMMANDS = {
    "houses": (
        *("houses", "--out", "houses", "--routes", "short", "--train-houses", 1, "--unseen-houses", 1),
        *("--episodes-per-house", 2, "--tours", 0, "--grounding-questions", 3),
    ),
    "store": ("collect", *PLACE, "--out", "store", "--rig", "small,width=32,height=24", "--noise", 0.2, "--workers", 1),
    # Frames this large are stored as JPEG, and their depth as PNG.
    "large": ("collect", *PLACE, "--out", "large", "--rig", "small,width=132,height=99", "--limit", 1, "--no-targets"),
    "targets": ("annotate", "large", "--scenes", "houses/scenes", "--workers", 1),
    "tokenizer": (
        *("fit", "--config", "configs/tokenizer.yaml", "--out", "tokenizer", *FIT, "--data.batch_size", 4),
        *("--model.options", "{width: 8, entries: 16}", "--trainer.max_steps", 3, "--trainer.val_check_interval", 3),
    ),
    "policy": (
        *("fit", "--config", "configs/geoscaffold.yaml", "--config", "configs/hardware/cpu.yaml", "--out", "policy"),
        *(*FIT, "--data.batch_size", 1, "--model.backbone.weights", "backbone", "--trainer.max_steps", 3),
        *("--model.backbone.frame_size", "[32, 32]", "--model.scaffold.tokenizer", "tokenizer"),
        *("--model.scaffold.head_width", 4, "--model.scaffold.mask_size", 8, "--trainer.max_epochs", 3),
    ),
    "int8": ("export", "policy/export", "--out", "int8", "--weights", "int8", "--data", "store", "--steps", 4),
    "results": ("evaluate", "policy/export", *PLACE, "--out", "results", "--max-steps", 12, "--no-report"),
    "oracle": ("evaluate", "oracle", *PLACE, "--out", "oracle", "--rig", "small", "--no-report", "--no-baselines"),
    "answers": (
        *("answer", "policy/export", "--questions", "houses/train/train_grounding.jsonl", "--videos", "houses/videos"),
        *("--out", "answers", "--max-tokens", 2),
    ),
}
FURTHER = "--trainer.max_steps", 6


def copy_of(stored, folder):
    """With one date for every file. The first release's results go by dates, which a checkout sets in any order."""
    for path in Path(shutil.copytree(stored, folder)).rglob("*"):
        os.utime(path, (1e9, 1e9))
    return folder


def printed(*arguments):
    with redirect_stdout(io.StringIO()) as said:
        run(list(map(str, arguments)))
    return said.getvalue()


def probabilities(export):
    return json.loads(printed("navigate", export, "frames", "--instruction", "Go to the bed.", "--json"))[
        "probabilities"
    ]


def contents(name):
    """All that training reads of each trajectory. JPEG decoders differ a little, so frames get a mean as well."""
    from geoscaffold.data.sources import open_trajectories

    source, found = open_trajectories(Path(name)), []
    for index in range(len(source)):
        walk, steps = source[index], range(source.lengths[index])
        maps = {target: source.target(target, index, steps) for target in ("depth", "connectivity", "traversability")}
        maps |= {"rgb": source.rgb(index, steps), "poses": source.poses(index)}
        found.append(
            {"id": walk.id, "scene": walk.scene, "instructions": list(walk.instructions)}
            | {"actions": walk.actions.tolist(), "labels": walk.labels.tolist()}
            | {key: hashlib.sha256(np.stack(values).tobytes()).hexdigest()[:16] for key, values in maps.items()}
            | {"colours": np.mean(maps["rgb"], axis=(1, 2)).round(2).ravel().tolist()}
        )
    return found


def movement(name):
    """How far three more steps move each matrix, which depends on the optimiser's state and the data order."""
    before = torch.load(f"{name}/checkpoints/last.ckpt")["state_dict"]
    printed(*COMMANDS[name], *FURTHER)
    after = torch.load(f"{name}/checkpoints/last.ckpt")["state_dict"]
    return {key: float((after[key] - before[key]).norm()) for key in before if before[key].ndim > 1}


def save_backbone(folder):
    """A Qwen3-VL far narrower than `small`, which spells all but the actions in bytes."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    from geoscaffold.backbones.qwen3_vl import Qwen3VL

    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "stop", "forward", "left", "right"]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, [], ignore_merges=True))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(list(Qwen3VL.special_tokens))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend)
    text = {"vocab_size": len(tokenizer), "hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 2}
    text |= {"num_attention_heads": 1, "num_key_value_heads": 1, "initializer_range": 0.2}
    text |= {"rope_parameters": {"rope_type": "default", "rope_theta": 1000.0}}
    vision = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = Qwen3VL.small_config(text, vision | {"patch_size": 8}, tokenizer.get_added_vocab())
    config.text_config.rope_parameters["mrope_section"] = [2, 1, 1]
    torch.manual_seed(0)
    Qwen3VL.model_class(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def record():
    from PIL import Image

    from geoscaffold.data.sources import open_trajectories

    save_backbone("backbone")
    for command in COMMANDS.values():
        printed(*command)
    Path("frames").mkdir()
    for step, frame in enumerate(open_trajectories(Path("store")).rgb(0, range(10))):
        Image.fromarray(frame).save(f"frames/{step}.png")
    # These name the machine.
    for name in ("tokenizer", "policy"):
        shutil.rmtree(f"{name}/tensorboard")
    origin = Path("large/targets/source.json")
    origin.write_text(origin.read_text().replace(str(Path.cwd()), "/moved"))
    for needless in [*Path().rglob(".lock"), *Path().rglob(".gate"), origin.with_name("sheet.png")]:
        needless.unlink()

    values = {name: contents(name) for name in ("store", "large")}
    values |= {name: probabilities(name) for name in ("policy/export", "int8")}
    kept, copy = Path.cwd(), shutil.copytree(".", "../further")
    os.chdir(copy)
    values |= {name: movement(name) for name in ("policy", "tokenizer")}
    os.chdir(kept)
    shutil.rmtree(copy)
    Path("recorded.json").write_text(json.dumps(values) + "\n")


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    os.chdir(sys.argv[1])
    record()
