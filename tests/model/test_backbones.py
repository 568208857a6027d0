"""Each family against stock transformers."""

import json
import re

import numpy as np
import pytest
import torch
from building import FAMILIES, INSTRUCTION, RIG, batch_of, random_walk, settings_for, small_backbone, small_policy
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor, AutoTokenizer, SiglipVisionConfig
from transformers.core_model_loading import revert_weight_conversion

from geoscaffold.backbones.loading import BackboneSettings, family_of
from geoscaffold.backbones.registry import ENTRY_POINTS
from geoscaffold.dialogue import Dialogue
from geoscaffold.errors import InputError
from geoscaffold.policy import Policy, PolicySettings
from geoscaffold.rig import RIGS
from geoscaffold.schedule import DialogueSettings


def save(backbone, folder):
    backbone.model.save_pretrained(folder)
    backbone.tokenizer.save_pretrained(folder)
    return str(folder)


def stock_inputs(name, backbone, ids, frames):
    pixels = backbone.preprocess(frames)
    if name == "smolvlm":
        return {"input_ids": ids, "pixel_values": pixels[None]}
    if name == "llava-video":  # one video, whose closing newline goes after everything that is compared
        newline = torch.tensor([[backbone.model.config.video_token_id]])
        return {"input_ids": torch.cat([ids, newline], dim=1), "pixel_values_videos": pixels[None]}
    return {
        "input_ids": ids,
        "pixel_values": pixels.flatten(0, 1),
        "image_grid_thw": torch.tensor([[1, 2 * backbone.grid[0], 2 * backbone.grid[1]]] * len(frames)),
        "mm_token_type_ids": (ids == backbone.model.config.image_token_id).int(),
    }


@pytest.mark.parametrize("name", FAMILIES)
@torch.no_grad()
def test_logits_match_the_stock_forward(name, tmp_path):
    policy = small_policy(name, scaffold=None)
    stock = AutoModelForImageTextToText.from_pretrained(save(policy.backbone, tmp_path))
    batch = batch_of(policy.settings.dialogue, (INSTRUCTION, random_walk(6), 3))
    outputs = policy(batch)
    ours = policy.backbone.model.lm_head(outputs.states)
    theirs = stock(**stock_inputs(name, policy.backbone, outputs.layout.ids, batch.frames)).logits
    assert ours.abs().max() > 1
    torch.testing.assert_close(ours, theirs[:, : ours.shape[1]], atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", FAMILIES)
@torch.no_grad()
def test_a_saved_folder_loads_as_the_same_backbone(name, tmp_path):
    backbone = small_backbone(name).eval()
    loaded = BackboneSettings(name, save(backbone, tmp_path)).build()
    batch = batch_of(settings_for(name, backbone).dialogue, (INSTRUCTION + " Zürich", random_walk(3), 0))
    first, second = (Policy(b, settings_for(name, b, None))(batch) for b in (backbone, loaded))
    assert torch.equal(first.states, second.states)


@torch.no_grad()
def test_llava_loads_the_original_layout(tmp_path):
    backbone = small_backbone("llava-video").eval()
    config = backbone.model.config
    original = {
        "model.vision_tower.": "model.vision_tower.vision_tower.vision_model.",
        "model.multi_modal_projector.linear_1": "model.mm_projector.0",
        "model.multi_modal_projector.linear_2": "model.mm_projector.2",
        "model.language_model.": "model.",
    }
    pattern = re.compile("|".join(map(re.escape, original)))
    weights = {pattern.sub(lambda m: original[m[0]], k): v for k, v in backbone.model.state_dict().items()}
    save_file(weights, tmp_path / "model.safetensors", metadata={"format": "pt"})
    tower = config.vision_config.to_dict() | {"num_hidden_layers": config.vision_config.num_hidden_layers + 1}
    SiglipVisionConfig(**tower).save_pretrained(tmp_path / "tower")
    flat = config.text_config.to_dict()
    flat["rope_theta"] = flat.pop("rope_parameters")["rope_theta"]
    flat |= {"model_type": "llava", "architectures": ["LlavaQwenForCausalLM"], "mm_vision_tower": f"{tmp_path}/tower"}
    backbone.tokenizer.save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(flat))

    loaded = BackboneSettings("llava-video", str(tmp_path)).build()
    batch = batch_of(settings_for("llava-video", backbone).dialogue, (INSTRUCTION, random_walk(3), 0))
    first, second = (Policy(b, settings_for("llava-video", b, None))(batch) for b in (backbone, loaded))
    assert torch.equal(first.states, second.states)


def full_size(name, folder, tokenizer_folder=None):
    family = family_of(name)
    with torch.device("meta"):
        model = family.model_class._from_config(AutoConfig.from_pretrained(folder))
    return family(model, AutoTokenizer.from_pretrained(tokenizer_folder or folder))


@pytest.mark.parametrize(
    ("name", "folder"),
    [
        ("qwen2.5-vl", "Qwen2.5-VL-3B-Instruct"),
        ("qwen2.5-vl", "Qwen2.5-VL-7B-Instruct"),
        ("qwen3-vl", "Qwen3-VL-8B-finetune-keys-only"),
    ],
)
def test_full_size_models_have_the_published_weight_names(name, folder, shared):
    configs = shared / "model-configs"
    backbone = full_size(name, configs / folder, configs / "Qwen3-VL-4B-Instruct")
    listed = json.loads((configs / folder / "model.safetensors.index.json").read_text())["weight_map"]
    assert revert_weight_conversion(backbone.model, dict(backbone.model.named_parameters())).keys() == listed.keys()
    assert backbone.grid == (14, 14)


def assert_same_as_processor(backbone, processor, images):
    """Returns our pixels and the processor's, for frames of the paper's camera."""
    settings = DialogueSettings()
    dialogue = Dialogue(backbone, settings, [], [])
    instruction = "Exit the bedroom. बाएं मुड़ें, and stop near the rug."
    frames = np.random.default_rng(0).integers(0, 256, (5, 48, 64, 3), dtype=np.uint8).repeat(10, 1).repeat(10, 2)
    image = {"type": "image"}

    def say(role, *parts):
        return {"role": role, "content": [p if p is image else {"type": "text", "text": p} for p in parts]}

    opening = settings.prompt.format(instruction=instruction) + settings.history_label
    messages = [say("user", opening, image, image, settings.frame_label, image)]
    messages += [say("assistant", "left"), say("user", image), say("assistant", "forward"), say("user", image)]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    theirs = processor(text=[text], return_tensors="pt", **images(frames))
    assert dialogue.window(instruction, 2, [2, 1, 0]).ids.tolist() == theirs["input_ids"][0].tolist()
    return backbone.preprocess(torch.from_numpy(frames)), theirs["pixel_values"]


@pytest.mark.parametrize(
    ("name", "folder"), [("qwen3-vl", "Qwen3-VL-4B-Instruct"), ("qwen2.5-vl", "Qwen2.5-VL-3B-Instruct")]
)
def test_tokens_and_pixels_match_the_stock_qwen_processor(name, folder, shared, tmp_path):
    from torchvision.transforms.v2.functional import InterpolationMode, resize

    for path in (shared / "model-configs" / folder).iterdir():  # both families have one vocabulary, kept once
        home = "Qwen3-VL-4B-Instruct" if path.name in ("vocab.json", "merges.txt") else folder
        (tmp_path / path.name).symlink_to(shared.resolve() / "model-configs" / home / path.name)
    backbone = full_size(name, tmp_path)

    def images(frames):  # the processor keeps the aspect ratio, so it gets frames of our size, by its own resizing
        planes = torch.from_numpy(frames).permute(0, 3, 1, 2)
        return {"images": list(resize(planes, backbone.frame_size, InterpolationMode.BICUBIC))}

    processor = AutoProcessor.from_pretrained(tmp_path)
    ours, theirs = assert_same_as_processor(backbone, processor, images=images)
    torch.testing.assert_close(ours.flatten(0, 1), theirs, atol=1e-5, rtol=0)


def test_query_tokens_do_not_shrink_the_padded_qwen_table(shared):
    backbone = full_size("qwen3-vl", shared / "model-configs" / "Qwen3-VL-4B-Instruct")
    assert backbone.add_tokens(["<geo_1>"]) == [151669]
    assert backbone.model.get_input_embeddings().num_embeddings == 151936


@pytest.mark.pretrained
@pytest.mark.parametrize("weights", ["SmolVLM-256M-Instruct", "SmolVLM2-256M-Video-Instruct"])
@torch.no_grad()
def test_real_smolvlm_matches_its_processor_and_forward(weights):
    backbone = BackboneSettings("smolvlm", weights := f"HuggingFaceTB/{weights}").build()
    processor = AutoProcessor.from_pretrained(weights, do_image_splitting=False)
    ours, theirs = assert_same_as_processor(backbone, processor, images=lambda frames: {"images": [list(frames)]})
    assert (ours - theirs[0]).abs().mean() < 0.03  # it resizes twice with Lanczos, and we once, bicubically

    stock = AutoModelForImageTextToText.from_pretrained(weights, dtype=torch.float32)
    policy = Policy(backbone, PolicySettings("smolvlm", (512, 512), RIGS["paper"], DialogueSettings(), {}))
    batch = batch_of(policy.settings.dialogue, (INSTRUCTION, random_walk(1), 0))
    outputs = policy(batch)
    expected = stock(**stock_inputs("smolvlm", backbone, outputs.layout.ids, batch.frames)).logits[:, -1]
    torch.testing.assert_close(policy.vocabulary_logits(outputs), expected, atol=1e-4, rtol=0)


def test_an_outside_package_adds_a_backbone(tmp_path, monkeypatch):
    (tmp_path / "outside.py").write_text(
        "from geoscaffold.backbones.smolvlm import SmolVLM\nclass Mine(SmolVLM):\n    mean = (0.1, 0.2, 0.3)\n"
    )
    info = tmp_path / "outside-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: outside\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[{ENTRY_POINTS}]\nmine = outside:Mine\n")
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("mine", "outside:Mine"):
        black = torch.zeros(1, RIG.height, RIG.width, 3, dtype=torch.uint8)
        assert small_backbone(name).preprocess(black)[0, :, 0, 0].tolist() == pytest.approx([-0.2, -0.4, -0.6])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"name": "qwen3vl"}, "Did you mean 'qwen3-vl'"),
        ({"name": "my-vlm"}, "If another package adds it, install that"),
        ({"name": "depth-vqvae"}, "is not a Backbone"),
        ({"name": "no.such:Thing"}, "cannot be imported"),
        ({"weights": "small", "frame_size": (50, 64)}, "multiples of 16"),
        ({"weights": "/no/such/folder"}, "/no/such/folder"),
        ({"width": 64}, "only with `weights: small`"),
    ],
)
def test_a_wrong_backbone_is_named(settings, message):
    with pytest.raises(InputError, match=message):
        BackboneSettings(**settings).build()


def test_weights_of_another_family_are_refused(tmp_path):
    with pytest.raises(InputError, match="holds a idefics3 model, but this backbone is qwen3_vl"):
        BackboneSettings("qwen3-vl", save(small_backbone("smolvlm"), tmp_path)).build()
