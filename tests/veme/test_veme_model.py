"""VEME's equations, and streaming against the training pass."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from building import FAMILIES, INSTRUCTION, SCAFFOLD
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from vemes import RANKS, sensed_batch, sensed_walk, share_gradients, small_learner, streamed_logits, trained_logits

from geoscaffold.errors import InputError
from geoscaffold.methods.veme.losses import contrast
from geoscaffold.navigator import Navigator
from geoscaffold.scans import Sensors
from geoscaffold.training.lora import LoraSettings, merge_lora
from geoscaffold.window import Batch, Exchange

DINOV2 = {"semantic": "dinov2", "semantic_weights": "small"}
SIGLIP = {"semantic": "siglip", "semantic_weights": "small"}
BOTH = {"scaffold": replace(SCAFFOLD, reconstruct=False), "dialogue": {"actions_per_turn": 2, "history_pooling": 2}}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in FAMILIES),
        ("qwen3-vl", DINOV2 | {"append_episodic": True}),
        ("smolvlm", SIGLIP | {"trajectory_length": 4, "trajectory_width": 16}),
        ("qwen2.5-vl", BOTH | {"append_episodic": True}),
    ],
)
def test_streaming_matches_training(name, options):
    learner, walk = small_learner(name, **options), sensed_walk(14)
    trained = trained_logits(learner, walk)
    assert trained.std(0).min() > 0.01
    torch.testing.assert_close(streamed_logits(Navigator(learner.policy), walk), trained, atol=1e-4, rtol=0)


@pytest.mark.parametrize("changed", ["frame", "depth", "pose", "action"])
def test_nothing_later_changes_an_earlier_output(changed):
    learner, walk = small_learner(append_episodic=True), sensed_walk(6)
    (frames, actions, sensors), before = walk, trained_logits(learner, walk)
    if changed == "frame":
        frames[4] = 0
    elif changed == "action":
        actions[3] = (actions[3] + 1) % 4
    else:
        sensors[4] = sensors[4]._replace(**{changed: getattr(sensors[4], changed) + 1})
    after = trained_logits(learner, walk)
    assert torch.equal(before[:4], after[:4])
    assert (before[4] - after[4]).abs().max() > 1e-5


def test_the_trajectory_token_remembers_actions_of_earlier_windows():
    for trajectory in (True, False):
        learner, walk = small_learner(trajectory=trajectory), sensed_walk(4)
        before = trained_logits(learner, walk)
        walk[1][0] = (walk[1][0] + 1) % 4
        assert torch.equal(before[3], trained_logits(learner, walk)[3]) != trajectory


def test_the_input_is_equation_11_and_frames_are_equation_6():
    learner = small_learner()
    policy, memory, frames = learner.policy, learner.policy.methods["veme"], torch.from_numpy(sensed_walk(2)[0])
    spans = [policy.dialogue.spans[span] for span in policy.dialogue.window(INSTRUCTION, 1, [1, 0]).spans]
    named = [name for name in spans if name != "text"]
    assert named == ["world"] * 4 + ["history"] * 12 + (["frame"] * 12 + ["trajectory", "answer"]) * 2

    semantic, attention = policy.backbone.encode(policy.backbone.preprocess(frames)), memory.grounding.attention
    geometry = F.layer_norm(memory.projectors["geometry"](memory.encoders["geometry"](frames, (3, 4))), [64])
    inputs = zip(
        (F.layer_norm(semantic[:, :, 0], [64]), geometry, geometry), attention.in_proj_weight.chunk(3), strict=True
    )
    query, key, value = ((values @ weight.T).unflatten(2, (8, 8)).transpose(1, 2) for values, weight in inputs)
    attended = ((query @ key.mT / math.sqrt(8)).softmax(3) @ value).transpose(1, 2).flatten(2)
    found = policy.encode(frames)
    torch.testing.assert_close(found[:, :, 0], semantic[:, :, 0] + attention.out_proj(attended))
    assert torch.equal(found[:, :, 1], semantic[:, :, 1])  # DeepStack's level is kept


def test_the_contrast_matches_a_case_worked_by_hand():
    """Cosines of 1, 0, -1 and 0.6 at temperature 0.5. The last key is masked for the first anchor."""
    keys, anchors = torch.tensor([[2.0, 0], [0, 5], [-1, 0], [3, 4]]), torch.tensor([[7.0, 0], [1, 0], [1, 0]])
    positive = torch.tensor([[1, 0, 0, 0], [1, 0, 0, 1], [1, 0, 0, 0]]).bool()
    negative = torch.tensor([[0, 1, 1, 0], [0, 1, 0, 0], [0, 0, 0, 0]]).bool()
    expected = [0.142932, (0.126928 + 0.263282) / 2, 0]  # ln(1 + e^-2 + e^-4); ln(1 + e^-2) and ln(1 + e^-1.2)
    assert contrast(anchors, keys, positive, negative, 0.5).tolist() == pytest.approx(expected, abs=1e-6)


@torch.no_grad()
def test_both_losses_pair_the_frames_that_equations_7_and_10_name():
    learner, walk = small_learner(), sensed_walk(4, 1)
    batch = sensed_batch(learner, ("a", walk, 0), ("a", walk, 3), ("b", sensed_walk(1, 2), 0))
    # The second window's history, then all turns.
    frames = [("a", 0, 1), ("a", 1, 1), ("a", 0, 0), ("a", 1, 0), ("a", 2, 0), ("a", 3, 1), ("b", 0, 2)]
    outputs, losses = learner.policy(batch), learner(batch)
    semantic, grounded = outputs.notes["ungrounded"], outputs.notes["grounded"]
    traces = learner.supervision["veme"].traces(outputs, batch)[0]

    def loss(anchor, positive, negatives):
        scores = [math.exp(F.cosine_similarity(anchor, key, dim=0) / 0.07) for key in (positive, *negatives)]
        return -math.log(scores[0] / sum(scores))

    spatial, episodic = [], []
    for index, (episode, step, sample) in list(enumerate(frames))[2:]:
        spatial.append(loss(grounded[index], semantic[index], semantic[[f[:2] != (episode, step) for f in frames]]))
        others = grounded[[f[0] != episode for f in frames]]
        episodic.append(np.mean([loss(traces[sample], p, others) for p in grounded[[f[2] == sample for f in frames]]]))
    assert losses.terms["spatial"].values.tolist() == pytest.approx(spatial, abs=1e-4)
    assert losses.terms["episodic"].values.tolist() == pytest.approx(episodic, abs=1e-4)
    total = losses.terms["policy"].values.sum() + 0.1 * sum(spatial) + 0.1 * sum(episodic)  # Equation 12
    assert losses.windows.sum().item() == pytest.approx(total.item(), abs=1e-3)


def test_a_batch_of_one_frame_is_finite_and_then_finds_negatives_in_earlier_batches():
    learner, counted = small_learner().train(), []
    for episode in "aab":
        losses = learner(sensed_batch(learner, (episode, sensed_walk(1, ord(episode)), 0)))
        losses.windows.sum().backward()
        assert all(p.grad.isfinite().all() for p in learner.parameters() if p.requires_grad)
        learned = bool(learner.supervision["veme"].episodic.query.weight.grad.any())
        counted.append((bool(losses.terms["spatial"].known), bool(losses.terms["episodic"].known), learned))
    assert counted == [(False,) * 3, (False,) * 3, (True,) * 3]


def test_two_ranks_with_one_sample_each_get_the_gradients_of_one_batch(tmp_path):
    torch.multiprocessing.spawn(share_gradients, (tmp_path,), nprocs=2)
    learner = small_learner()
    losses = learner(sensed_batch(learner, *RANKS))
    assert losses.terms["episodic"].known.all()
    (losses.windows.sum() / 2).backward()
    expected = {name: p.grad for name, p in learner.named_parameters() if p.requires_grad}
    torch.testing.assert_close(torch.load(tmp_path / "1.pt"), expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("cloud", [None, np.random.default_rng(0).random((9, 9), np.float32)], ids=["", "room"])
def test_questions_alone_give_every_parameter_a_gradient(name, cloud):
    learner, frames = small_learner(name, append_episodic=name == "smolvlm", **DINOV2), sensed_walk(4)[0]
    exchanges = [Exchange(video, (("Why?", "no"),), video, (0, 1), cloud) for video in "ab"]
    losses = learner(Batch([], torch.from_numpy(frames[:0]), exchanges=exchanges, videos=torch.from_numpy(frames)))
    losses.windows.sum().backward()
    assert not [name for name, p in learner.named_parameters() if p.requires_grad and p.grad is None]
    assert losses.terms["spatial"].known.all()
    assert losses.terms["episodic"].known.tolist() == [cloud is not None] * losses.labels


@pytest.mark.parametrize(("name", "tied"), [("qwen2.5-vl", True), ("smolvlm", False)])
def test_merging_the_papers_lora_leaves_the_logits(name, tied):
    plain = small_learner(name).policy.backbone.model
    assert (plain.get_output_embeddings().weight is plain.get_input_embeddings().weight) == tied
    learner, walk = small_learner(name, lora=LoraSettings(8, 32, 0.1, ["q_proj", "v_proj", "lm_head"])), sensed_walk(4)
    unadapted = trained_logits(learner, walk)
    for key, parameter in learner.named_parameters():
        if "lora_B" in key:
            parameter.data.normal_(std=0.05)
    adapted = trained_logits(learner, walk)
    merge_lora(learner.policy.backbone.model)
    assert (adapted - unadapted).abs().max() > 0.01
    torch.testing.assert_close(trained_logits(learner, walk), adapted, atol=1e-4, rtol=0)


@pytest.mark.parametrize("options", [DINOV2, SIGLIP])
@torch.no_grad()
def test_encoding_a_frame_never_waits_for_the_device(options):
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
            assert operation.overloadpacket.__name__ not in ("_local_scalar_dense", "nonzero", "lift_fresh")
            return operation(*arguments, **keywords or {})

    policy, frames = small_learner(**options).policy, torch.from_numpy(sensed_walk(1)[0])
    with Watch():
        assert policy.encode(frames).shape == (1, 12, 1, 64)


def test_a_long_episode_costs_no_more_at_each_step():
    learner, lengths = small_learner(append_episodic=True, trajectory_length=8), []
    memory, navigator = learner.policy.methods["veme"], Navigator(learner.policy)
    memory.trajectory.embedding.register_forward_hook(lambda _, inputs, __: lengths.append(inputs[0].numel()))
    streamed_logits(navigator, sensed_walk(30))
    walk = navigator.walks[0]
    assert max(lengths) == 1 + 8
    assert len(walk.scans) <= 4
    assert len(walk.shown) <= 2 + 3


def test_a_policy_that_reads_points_refuses_frames_without_them_and_goes_on():
    policy, walk = small_learner(append_episodic=True).policy, sensed_walk(1)
    navigator, (frames, _, sensors) = Navigator(policy), walk
    navigator.reset(INSTRUCTION)
    millimetres, lost = Sensors(np.ones((4, 4), np.uint16), (0, 0, 0, 0)), sensors[0]._replace(pose=(0, np.nan, 0, 0))
    for bad, message in [(None, "depth and pose"), (millimetres, "metres"), (lost, "finite")]:
        with pytest.raises(InputError, match=message):
            navigator.act(frames[0], sensors=bad)
    found = navigator.decide({0: frames[0]}, {0: sensors[0]})[0].logits
    assert list(found) == streamed_logits(Navigator(policy), walk)[0].tolist()
