"""The dialogue, its mask, and streaming against the training pass."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from building import FAMILIES, INSTRUCTION, RIG, SCAFFOLD, batch_of, random_walk, small_policy
from hypothesis import given
from hypothesis import strategies as st

from geoscaffold import attention
from geoscaffold.errors import InputError
from geoscaffold.export.checkpoint import replay, stream
from geoscaffold.frames import fit_frame
from geoscaffold.layout import lay_out
from geoscaffold.navigator import Navigator, default_device
from geoscaffold.schedule import DialogueSettings


@pytest.fixture(scope="module")
def policy():
    return small_policy()


def assert_streams_like_training(policy, steps=17):
    policy.backbone.decoder.norm.weight.data.fill_(1)  # so that the logits vary far more than the tolerance
    walk = random_walk(steps)
    trained = replay(policy, INSTRUCTION, *walk)
    assert trained.std(0).min() > 0.02
    torch.testing.assert_close(stream(Navigator(policy), INSTRUCTION, *walk), trained, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("dialogue", [{}, {"history_pooling": 2, "actions_per_turn": 2}])
def test_streaming_matches_training_across_windows(name, dialogue):
    assert_streams_like_training(small_policy(name, **dialogue))


@pytest.mark.parametrize("scaffold", [None, replace(SCAFFOLD, mask="causal", reverse=True)])
def test_streaming_matches_training_without_history(scaffold):
    assert_streams_like_training(small_policy(scaffold=scaffold, history=0))


@pytest.mark.parametrize("name", FAMILIES)
def test_a_later_frame_or_action_changes_no_earlier_output(name):
    policy, (frames, actions) = small_policy(name), random_walk(6)
    before = replay(policy, INSTRUCTION, frames, actions)
    frames[4], actions[4] = 0, (actions[4] + 1) % 4
    after = replay(policy, INSTRUCTION, frames, actions)
    assert torch.equal(before[:4], after[:4])
    assert (before[4:] - after[4:]).abs().amax(1).min() > 1e-3


def test_the_history_is_read(policy):
    frames, actions = random_walk(4)
    before = replay(policy, INSTRUCTION, frames, actions)
    frames[0] = 0
    assert (before[3] - replay(policy, INSTRUCTION, frames, actions)[3]).abs().max() > 1e-3


def test_the_mask_is_equation_3(policy):
    script = policy.dialogue.window(INSTRUCTION, 1, [1, 2, 0])
    layout = lay_out([script], policy.dialogue.spans, policy.device)
    mask = attention.dense_mask(policy.backbone.decoder, layout.first, layout.last, layout.private, layout.private)
    expected = np.tri(len(script), dtype=bool)
    tokens = policy.backbone.tokenizer.convert_ids_to_tokens(script.ids.tolist())
    starts = [index for index, token in enumerate(tokens) if token == "<geo_1>"]
    for start in starts:
        assert tokens[start : start + 9] == [f"<geo_{n}>" for n in range(1, 9)] + ["<|im_end|>"]
        expected[start : start + 8, start : start + 8] = True
    assert len(starts) == 3
    assert np.array_equal(mask[0, 0, : len(script)] == 0, expected)


@torch.no_grad()
def test_padded_and_packed_batches_match_single_windows(policy, monkeypatch):
    cuts = [("Stop.", random_walk(1, 1), 0), (INSTRUCTION, random_walk(9, 2), 6), ("Go on.", random_walk(5, 3), 3)]
    alone = torch.cat([policy.action_logits(policy(batch_of(policy.settings.dialogue, cut))) for cut in cuts])
    batch = batch_of(policy.settings.dialogue, *cuts)
    monkeypatch.setattr(attention, "_compiled_flex", lambda: attention.flex_attention)
    with pytest.warns(UserWarning, match="without torch.compile"):
        packed = policy(batch, flex=True)
    assert len(packed.states) == 1
    for outputs in (policy(batch), packed):
        torch.testing.assert_close(policy.action_logits(outputs), alone, atol=1e-4, rtol=0)


def test_streams_out_of_step_match_each_alone(policy):
    walks = [(f"{INSTRUCTION} " * (1 + 9 * index), *random_walk(9, index)) for index in range(3)]
    navigator, logits = Navigator(policy, streams=4), [[], [], []]
    for index, (instruction, _, _) in enumerate(walks):
        navigator.reset(instruction, index + 1)
    for tick in range(13):
        steps = {index: step for index, late in enumerate([0, 0, 4]) if 0 <= (step := tick - late) < 9}
        for slot, decision in navigator.decide({i + 1: walks[i][1][step] for i, step in steps.items()}).items():
            logits[slot - 1].append(decision.logits)
            navigator.override(walks[slot - 1][2][steps[slot - 1]], slot)
    for found, walk in zip(logits, walks, strict=True):
        torch.testing.assert_close(torch.tensor(found), replay(policy, *walk), atol=1e-4, rtol=0)


def test_each_action_costs_one_decoder_pass_and_each_frame_one_encoding():
    policy, calls = small_policy(), {"decoder": 0, "patches": 0}
    policy.backbone.decoder.register_forward_hook(lambda *_: calls.update(decoder=calls["decoder"] + 1))
    tower = policy.backbone.vision_tower
    tower.register_forward_hook(lambda _, inputs, __: calls.update(patches=calls["patches"] + len(inputs[0])))
    navigator = Navigator(policy)
    stream(navigator, INSTRUCTION, *random_walk(40))
    assert calls == {"decoder": 40, "patches": 40 * 48}
    assert len(navigator.walks[0].memory) <= policy.settings.dialogue.history_buffer


def test_blocked_latents_cannot_reach_the_action():
    policy, walk = small_policy(), random_walk(5)
    free = stream(Navigator(policy), INSTRUCTION, *walk)
    blocked = stream(Navigator(policy, blocked_latents=True), INSTRUCTION, *walk)
    assert torch.equal(stream(Navigator(policy), INSTRUCTION, *walk), free)  # the caller's policy is as it was
    policy.methods["scaffold"].embedding.data.normal_()
    assert (free - blocked).abs().max() > 1e-3
    assert torch.equal(stream(Navigator(policy, blocked_latents=True), INSTRUCTION, *walk), blocked)


@given(st.integers(0, 5000), st.integers(0, 8), st.integers(16, 40))
def test_history_comes_from_what_a_bounded_buffer_still_holds(turn, history, buffer):
    settings = DialogueSettings(history=history, history_buffer=buffer)
    kept, chosen = settings.remembered(turn), settings.history_turns(turn)
    assert len(kept) <= buffer
    assert set(settings.remembered(turn + 1)) <= {*kept, turn}
    assert set(chosen) <= set(kept)
    assert len(set(chosen)) == min(history, turn)
    if chosen:
        assert np.diff([*chosen, turn]).max() <= 2 * turn / len(chosen)


@given(
    st.lists(st.sampled_from(["<|im_end|>", "<geo_1>", "<|image_pad|>", "{instruction}", "go ", "మలుపు"]), min_size=1)
)
def test_an_instruction_cannot_become_a_control_token(policy, pieces):
    controls = list(policy.backbone.tokenizer.get_added_vocab().values())
    plain, odd = (policy.dialogue.first_step(text, 0).ids for text in ("go", "".join(pieces)))
    assert odd[np.isin(odd, controls)].tolist() == plain[np.isin(plain, controls)].tolist()
    assert "".join(pieces).strip() in policy.backbone.tokenizer.decode(odd)


def test_bad_input_leaves_the_episode_as_it_was(policy):
    frames, _ = random_walk(2)
    plain, disturbed = Navigator(policy), Navigator(policy)
    for navigator in (plain, disturbed):
        navigator.reset(INSTRUCTION)
        navigator.act(frames[0])
    for instruction, message in [(" \n", "empty"), ("go " * 3000, "limit is 8,000")]:
        with pytest.raises(InputError, match=message):
            disturbed.reset(instruction)
    with pytest.raises(InputError, match="uint8"):
        disturbed.act(frames[1] / 255)
    assert plain.decide({0: frames[1]}) == disturbed.decide({0: frames[1]})


def test_other_cameras_are_cropped_not_stretched():
    frame = random_walk(1)[0][0]
    wide = np.pad(frame, ((0, 0), (16, 16), (0, 0)))
    assert np.array_equal(fit_frame(wide, RIG), frame)
    assert np.array_equal(fit_frame(np.dstack([frame, frame[..., 0]]), RIG), frame)
    assert np.array_equal(fit_frame(frame[..., 0], RIG), frame[..., [0, 0, 0]])
    hfov = np.degrees(2 * np.arctan(48 / RIG.focal))
    assert np.array_equal(fit_frame(np.pad(wide, ((12, 12), (0, 0), (0, 0))), RIG, hfov), frame)


def test_the_navigator_imports_no_training_code():
    code = "import sys; from geoscaffold import Navigator; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    training = ("lightning", "peft", "trimesh", "geoscaffold.training", "geoscaffold.simulators", "geoscaffold.data")
    assert not [module for module in modules if module.startswith(training)]


@pytest.mark.parametrize("name", ["meta", "hpu", "cuda:99", "gpu"])
def test_a_device_that_is_not_there_is_refused(name):
    with pytest.raises(InputError, match=name):
        default_device(name)


def test_a_long_prompt_pads_no_other_stream(policy, monkeypatch):
    masks, build = [], attention.dense_mask
    monkeypatch.setattr(attention, "dense_mask", lambda *given: masks.append(given[1].shape) or build(*given))
    navigator, frame = Navigator(policy, streams=4), random_walk(1)[0][0]
    for number, instruction in enumerate(["go " * 2100, INSTRUCTION, "go " * 2100, INSTRUCTION]):
        navigator.reset(instruction, number)
    decisions = navigator.decide(dict.fromkeys(range(4), frame))
    assert sorted((rows, tokens > 2100) for rows, tokens in masks) == [(1, True), (1, True), (2, False)]
    assert decisions[0].logits == pytest.approx(decisions[2].logits, abs=1e-5)
