"""Compiled blocks, graphs and the block mask, against the plain path."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext

import pytest
import torch
from building import FAMILIES, INSTRUCTION, batch_of, random_walk, small_policy
from hypothesis import given
from hypothesis import strategies as st
from ranks import slow
from torch.nn.attention import flex_attention
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from geoscaffold import attention
from geoscaffold.acceleration import Graphs, compile_blocks, compiled, recompute_blocks
from geoscaffold.errors import InputError
from geoscaffold.navigator import Navigator
from geoscaffold.streaming import Streams
from geoscaffold.training.lora import LoraSettings

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
aten = torch.ops.aten


def tour(navigator, steps=10):
    """Logits of streams that join at different times, with instructions long enough to make the cache grow."""
    frames, logits = random_walk(steps)[0], []
    for stream in range(navigator.streams):
        navigator.reset(INSTRUCTION * (1 + 20 * stream), stream)
    for step in range(steps):
        walking = [stream for stream in range(navigator.streams) if step >= (stream == 3)]
        for stream, decision in navigator.decide({stream: frames[step - stream] for stream in walking}).items():
            logits.append(decision.logits)
            navigator.override(1 + step % 3, stream)
    return torch.tensor(logits)


def in_bf16(policy):
    for parameter in policy.backbone.parameters():
        parameter.data = parameter.data.bfloat16()
    return policy


def gradients(policy, repeats, flex=False, autocast=False, backward=torch.Tensor.backward):
    cuts = [(INSTRUCTION * (repeats + index), random_walk(5 + index, index), 3) for index in range(repeats)]
    policy.zero_grad()
    with torch.autocast(policy.device.type, torch.bfloat16) if autocast else nullcontext():
        outputs = policy(batch_of(policy.settings.dialogue, *cuts).to(policy.device), flex)
        loss = policy.action_logits(outputs).float().square().sum()
    backward(loss)
    return torch.cat([p.grad.flatten().float().cpu() for p in policy.parameters() if p.grad is not None])


def assert_near(found, expected, tolerance):
    assert (found - expected).norm() < tolerance * expected.norm()


class Tape(TorchDispatchMode):
    """Stands in for a CUDA graph: it replays its operations on the same memory, and refuses what a capture does."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        waits = operation.overloadpacket in (aten._local_scalar_dense, aten.item, aten.is_nonzero, aten.nonzero)
        masks = operation.overloadpacket in (aten.index, aten.index_put_, aten.index_put) and any(
            index is not None and index.dtype == torch.bool for index in arguments[1]
        )
        assert not (waits or masks), f"{operation} would wait for the GPU"
        assert operation is not aten.lift_fresh.default, "a tensor is made from values on the host"
        result = operation(*arguments, **options or {})
        self.operations.append((operation, arguments, options or {}, result))
        return result

    def replay(self):
        for operation, arguments, options, result in self.operations:
            for place, value in zip(tree_leaves(result), tree_leaves(operation(*arguments, **options)), strict=True):
                if isinstance(place, torch.Tensor) and place.data_ptr() != value.data_ptr():
                    place.copy_(value)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_compiled_navigator_matches_the_plain_one_and_compiles_nothing_once_warm(name, compiler):
    policy = small_policy(name, actions_per_turn=1 + (name == "smolvlm"))
    expected = tour(Navigator(policy, 4))
    navigator = Navigator(policy, 4, compile=True)
    warm, room = compiler.frame_count, navigator._decoder.cache.private.shape[1]
    torch.testing.assert_close(tour(navigator), expected, atol=1e-4, rtol=0)
    assert 4 <= warm == compiler.frame_count <= 6
    assert navigator._decoder.cache.private.shape[1] > room


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("streams", [1, 4])
def test_replayed_graphs_match_the_plain_path(name, streams, monkeypatch):
    tapes = []

    def capture(self, run, device):
        run()
        with Tape() as tape:
            output = run()
        tapes.append(tape)
        output.fill_(torch.nan)  # a capture computes nothing
        return tape.replay, output

    monkeypatch.setattr(Graphs, "_capture", capture)
    policy = small_policy(name)
    navigator = Navigator(policy, streams)
    navigator._decoder = Streams(policy, streams, graphs=True)
    expected = tour(Navigator(policy, streams))
    for _ in range(2):  # the second tour captures again what the cache's growth dropped
        torch.testing.assert_close(tour(navigator), expected, atol=1e-4, rtol=0)
    captured = len(tapes)
    tour(navigator)
    assert 2 <= captured == len(tapes)


@pytest.mark.parametrize("name", [FAMILIES[0], *(pytest.param(name, marks=slow) for name in FAMILIES[1:])])
@pytest.mark.filterwarnings("ignore:.*flex_attention called without")
def test_packed_compiled_training_gives_the_plain_gradients_at_any_length(name, compiler, monkeypatch):
    """FlexAttention's reference implementation has a backward pass on a CPU, although its kernels have none."""
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None)
    policy, half = small_policy(name).train(), name == "qwen3-vl"
    if half:  # as the recipe for one 24 GB card does
        LoraSettings().apply(in_bf16(policy).backbone)
    expected = [gradients(policy, repeats, autocast=half) for repeats in (2, 3, 4)]
    compile_blocks(policy)
    recompute_blocks(policy, 0.5)
    counts = []
    for repeats, plain in zip((2, 3, 4), expected, strict=True):
        assert_near(gradients(policy, repeats, flex=True, autocast=half), plain, 0.05 if half else 1e-4)
        counts.append(compiler.frame_count)
    assert counts[0] == counts[-1] <= 4


@pytest.fixture
def device_thread():
    """As CUDA's backward pass has: started after the loader's pinning thread, from which it gets one thread to use."""
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    with ThreadPoolExecutor(1) as pinning:
        pinning.submit(torch.set_num_threads, 1).result()
    with ThreadPoolExecutor(1, initializer=torch.init_num_threads) as thread:
        yield thread
    torch.set_num_threads(threads)


@pytest.mark.compiles
def test_compiled_lora_recomputes_in_the_thread_of_a_gpus_backward_pass(device_thread):
    torch._dynamo.reset()
    policy = small_policy().train()
    LoraSettings().apply(in_bf16(policy).backbone)
    expected = [gradients(policy, repeats, autocast=True) for repeats in (2, 3)]
    compile_blocks(policy)
    recompute_blocks(policy, 1)
    for repeats, plain in zip((2, 3), expected, strict=True):
        found = gradients(policy, repeats, autocast=True, backward=lambda x: device_thread.submit(x.backward).result())
        assert_near(found, plain, 0.05)


def test_a_servers_thread_compiles_as_the_main_one_does(compiler):
    """Sizes that are equal at the first call would otherwise be taken for one, and a second call compile again."""
    double = compiled(lambda first, second: (2 * first, 2 * second))
    before = torch._dynamo.config.specialize_float
    with ThreadPoolExecutor(1) as thread:
        for size in (5, 7):
            thread.submit(double, torch.ones(5), torch.ones(size)).result()
    assert compiler.frame_count == 1
    assert torch._dynamo.config.specialize_float == before


@pytest.fixture
def broken_compiler(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda block, **_: lambda *a, **k: spoiled(block(*a, **k)))
    stance, plain = torch.compiler.set_stance, []

    @contextmanager
    def noted(name):
        plain.append(name == "force_eager")
        with stance(name):
            yield
        plain.pop()

    def spoiled(states):
        return states if any(plain) else states.roll(1, -2)

    monkeypatch.setattr(torch.compiler, "set_stance", noted)


def test_a_fast_path_that_differs_stops_with_the_setting_that_turns_it_off(
    broken_compiler, cli, fit_arguments, trained, tmp_path
):
    with pytest.raises(InputError, match=r"logits differ from the plain path's.*compile=False"):
        Navigator.load(trained / "export", compile=True)
    with pytest.raises(InputError, match=r"gradients differ from the plain path's.*--model.compile false"):
        cli(*fit_arguments(tmp_path, "--model.compile", "true"))
    assert not list(tmp_path.glob("checkpoints/*"))


def test_recomputed_blocks_keep_less():
    def kept(share):
        policy, sizes = small_policy().train(), []
        recompute_blocks(policy, share)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
            gradients(policy, 2)
        return sum(sizes)

    assert kept(1) < 0.7 * kept(0.5) < 0.5 * kept(0)


@given(st.lists(st.integers(1, 400), min_size=1, max_size=5), st.integers(0, 99), st.booleans())
def test_the_block_mask_hides_exactly_what_the_dense_one_does(lengths, seed, hidden):
    random, tokens = torch.Generator().manual_seed(seed), -(-sum(lengths) // 128) * 128
    first, last, private, start = torch.arange(tokens), torch.arange(tokens), torch.zeros(tokens, dtype=torch.bool), 0
    for length in lengths:
        queries = start + int(torch.randint(length, (), generator=random))
        end = min(queries + 8, start + length)
        first[start : start + length], last[queries:end], private[queries:end] = start, end - 1, hidden
        start += length
    dense = attention.visible(torch.arange(tokens), first[:, None], last[:, None], private[:, None], private)
    mask = attention.block_mask(first[None], last[None], private[None])
    tiles = dense.view(-1, 128, tokens // 128, 128)
    whole = flex_attention.BlockMask.from_kv_blocks(mask.full_kv_num_blocks, mask.full_kv_indices).to_dense()[0, 0]
    assert torch.equal(mask.to_dense()[0, 0].bool(), tiles.any((1, 3)))
    assert tiles.all((1, 3))[whole.bool()].all()
    assert hidden or torch.equal(whole.bool(), tiles.all((1, 3)))


@needs_gpu
@pytest.mark.parametrize("name", FAMILIES)
def test_the_fast_path_on_a_gpu_matches_the_plain_one(name):
    torch._dynamo.reset()
    policy = in_bf16(small_policy(name)).cuda()
    expected = tour(Navigator(policy, 4))
    navigator = Navigator(policy, 4, compile=True)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_near(tour(navigator), expected, 0.05)


@needs_gpu
@pytest.mark.parametrize("name", FAMILIES)
def test_packed_training_on_a_gpu_gives_the_plain_gradients(name):
    torch._dynamo.reset()
    policy = small_policy(name).cuda().train()
    expected = gradients(policy, 3, autocast=True)
    compile_blocks(policy)
    recompute_blocks(policy, 0.5)
    assert_near(gradients(policy, 3, flex=True, autocast=True), expected, 0.05)
