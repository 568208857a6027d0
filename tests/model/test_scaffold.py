"""The depth tokenizer, the heads and Equations 7 to 9."""

import math
from dataclasses import replace

import pytest
import torch
from building import FAMILIES, INSTRUCTION, SCAFFOLD, batch_of, random_walk, settings_for, small_backbone

from geoscaffold.data.augment import augment_colour
from geoscaffold.methods.scaffold.heads import mask_loss
from geoscaffold.methods.scaffold.tokenizer import DepthVAE, DepthVQVAE
from geoscaffold.training.learner import Learner, Structure
from geoscaffold.training.lora import LoraSettings, merge_lora

LOSSES = ["depth_tokens", "depth_reconstruction", "connectivity", "traversability"]


def learner_and_batch(name="qwen3-vl", scaffold=SCAFFOLD, lora=None, **dialogue):
    backbone = small_backbone(name)
    tokenizer = {"network": "depth-vqvae", "options": {"width": 16}} if scaffold.needs_tokenizer else None
    settings = settings_for(name, backbone, scaffold, **dialogue)
    learner = Learner(backbone, Structure(settings, lora, tokenizer, "float32"))
    batch = batch_of(settings.dialogue, (INSTRUCTION, random_walk(5), 0), ("Stop.", random_walk(1, 1), 0))
    turns = len(batch.frames)
    for target, side in scaffold.target_sizes.items():
        values = torch.rand(turns, side, side)
        batch.targets[target] = 0.5 + 5 * values if target == "depth" else values > 0.5
        batch.known[target] = torch.ones(turns, dtype=torch.bool)
    return learner, batch


def test_the_tokenizer_has_the_papers_size():
    tokenizer = DepthVQVAE()
    for network in (tokenizer, DepthVAE()):
        assert sum(parameter.numel() for parameter in network.parameters()) == pytest.approx(0.74e6, rel=0.01)
    assert tokenizer.codes(torch.rand(2, 80, 80)).shape == (2, 100)
    assert len(tokenizer.codebook) == 128


@pytest.mark.parametrize("name", FAMILIES)
def test_each_geometric_loss_reaches_the_backbone_and_not_the_tokenizer(name):
    learner, batch = learner_and_batch(name)
    terms, backbone = learner(batch).terms, learner.policy.backbone
    for loss in LOSSES:
        learner.zero_grad()
        terms[loss].values.sum().backward(retain_graph=True)
        for part in (backbone.vision_tower, backbone.decoder.layers[0], learner.policy.methods):
            assert next(part.parameters()).grad.abs().max() > 0, loss
        assert all(parameter.grad is None for parameter in learner.supervision["scaffold"].tokenizer.parameters())


@pytest.mark.parametrize("name", FAMILIES)
def test_every_trained_parameter_gets_a_gradient(name):
    learner, batch = learner_and_batch(name)
    learner(batch).windows.sum().backward()
    assert [key for key, p in learner.named_parameters() if p.requires_grad and p.grad is None] == []


def test_the_objective_is_equation_9():
    learner, batch = learner_and_batch()
    losses, weights = learner(batch), [1, 0.25, 50, 0.25, 0.25]
    expected = sum(w * losses.terms[name].values for w, name in zip(weights, ["policy", *LOSSES], strict=True))
    torch.testing.assert_close(losses.windows, torch.stack([expected[:3].sum(), expected[3]]))


def test_the_mask_loss_by_hand():
    logits, mask = torch.tensor([[[0.0, math.log(3)]]]), torch.tensor([[[0.0, 1.0]]])  # probabilities 1/2 and 3/4
    expected = -(math.log(1 / 2) + math.log(3 / 4)) / 2 + 2 * (1 - (2 * 0.75 + 1) / (1.25 + 1 + 1))
    assert mask_loss(logits, mask, dice_weight=2).item() == pytest.approx(expected)


def test_sure_codes_render_as_the_tokenizers_own_reconstruction():
    tokenizer, depth = DepthVQVAE(width=16).eval(), torch.rand(2, 80, 80)
    logits = 100.0 * torch.nn.functional.one_hot(tokenizer.codes(depth), 128)
    torch.testing.assert_close(tokenizer.render(logits), tokenizer(depth)[0])
    assert tokenizer.token_loss(logits, depth).max() < 1e-6
    assert tokenizer.token_loss(0 * logits, depth).mean().item() == pytest.approx(math.log(128))


def test_invalid_pixels_and_missing_targets_count_in_no_loss():
    learner, batch = learner_and_batch(scaffold=replace(SCAFFOLD, depth_target="pixels"))
    batch.targets["depth"][:, :40] = 0
    batch.known["connectivity"][:] = False
    learner(batch).windows.sum().backward()
    heads = learner.supervision["scaffold"].heads
    rows = heads["depth"][-1].bias.grad.view(80, 80)
    assert not rows[:40].any() and rows[40:].all()
    assert not heads["connectivity"][-1].bias.grad.any()


@pytest.mark.parametrize(("source", "span"), [("queries", "queries"), ("image", "frame"), ("action", "answer")])
def test_the_heads_read_only_their_source(source, span):
    learner, batch = learner_and_batch(scaffold=replace(SCAFFOLD, source=source), actions_per_turn=2)
    outputs = learner.policy(batch)
    total = sum(logits.square().sum() for logits in learner.supervision["scaffold"].predict(outputs).values())
    (gradient,) = torch.autograd.grad(total, outputs.states)
    read = outputs.layout.spans[span][[0, 2, 4, 5]] if source == "action" else outputs.layout.spans[span]
    assert gradient.flatten(0, 1).any(1).nonzero()[:, 0].tolist() == read.tolist()


@pytest.mark.parametrize("name", ["qwen3-vl", "smolvlm"])  # tied and untied
@torch.no_grad()
def test_merging_lora_leaves_the_logits_unchanged(name):
    learner, batch = learner_and_batch(name, lora=LoraSettings(targets=["q_proj", "v_proj", "lm_head"]))
    policy = learner.policy.eval()
    plain = policy.vocabulary_logits(policy(batch))
    for key, parameter in policy.named_parameters():
        if "lora_B" in key:
            parameter.normal_(std=0.1)
    adapted = policy.vocabulary_logits(policy(batch))
    merge_lora(policy.backbone.model)
    assert (adapted - plain).abs().max() > 0.1
    torch.testing.assert_close(policy.vocabulary_logits(policy(batch)), adapted, atol=1e-4, rtol=0)


@pytest.mark.parametrize("draws", [(0.9, 0.1, 1, 1, 1), (0.5, 0.5, 0, 1, 1), (0.5, 0.5, 1, 0, 1), (0.2, 0.5, 1, 1, 0)])
def test_augmentation_matches_torchvision(draws):
    from torchvision.transforms.v2 import functional as T

    frames = torch.from_numpy(random_walk(2)[0]) // 2 + 20
    expected = T.adjust_brightness(frames.permute(0, 3, 1, 2), 0.8 + 0.4 * draws[0])
    expected = T.adjust_saturation(expected, 0.8 + 0.4 * draws[1])
    steps = [lambda x: T.posterize(x, 4), lambda x: T.adjust_sharpness(x, 1.5), T.autocontrast]
    for draw, step in zip(draws[2:], steps, strict=True):
        expected = step(expected) if draw < 0.5 else expected
    found = augment_colour(frames, torch.tensor([draws] * 2)).permute(0, 3, 1, 2)
    assert (found.int() - expected)[..., 1:-1, 1:-1].abs().max() <= 3  # it rounds down after every step
    assert not torch.equal(found, frames.permute(0, 3, 1, 2))
