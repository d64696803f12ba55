"""The backend on the graphs that torch_npu gives. `test_without_inductor.py` runs this."""

import os

import pytest
import torch
from inductor.harness import assert_same_results, profiled, with_gradients
from support import randn
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.autograd import forward_ad
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import pypto_ops

slow = pytest.mark.slow


def npu(*shape):
    return randn(*shape).npu()


def calls_of(function, *args, wrap=with_gradients, **options):
    """Checks that the compiled function matches eager, and leaves no product to torch_npu."""
    compiled = wrap(torch.compile(function, backend="pypto", fullgraph=True, **options))
    compiled(*args)
    ours, calls = profiled(compiled, *args)
    assert_same_results(ours, wrap(function), *args)
    assert not [op for op in calls if op.endswith(("mm", "matmul", "matmul_backward", "::mv"))]
    assert not [op for op in calls if op.startswith(("npu::npu_fusion", "aten::_native_multi"))]
    return calls


def without_gradients(function):
    return torch.inference_mode()(function)


def block(x, up, down):
    return x + F.linear(F.silu(F.linear(x, up)), down)


def test_matmul_stays_whole_and_is_fused_all_the_same():
    seen = set()

    def note(module, inputs):
        seen.update(node.target for node in module.graph.nodes)
        return module

    args = npu(2, 8, 64), npu(96, 64), npu(64, 96)
    torch.compile(block, backend=aot_autograd(fw_compiler=note))(*args)
    is_compatible = os.environ.get("TORCH_NPU_USE_COMPATIBLE_IMPL") == "1"
    assert (torch.ops.aten.matmul.default in seen) != is_compatible
    assert len(pypto_ops.explain(block, *args).kernels) == 2


@slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_block_trains_on_fused_kernels(dynamic):
    calls = calls_of(block, npu(2, 8, 64), npu(96, 64), npu(64, 96), dynamic=dynamic)
    assert calls["pypto::fused"] >= 6 and "aten::silu_backward" not in calls


@slow
@pytest.mark.parametrize(
    ("a", "b"),
    [
        *[((5, 7), (7, 3)), ((2, 5, 7), (7, 3)), ((5, 7), (2, 7, 3)), ((1, 5, 7), (2, 7, 3))],
        *[((2, 1, 5, 7), (3, 7, 4)), ((7,), (7, 3))],
    ],
)
def test_matmul_broadcasts_in_both_passes(a, b):
    calls_of(lambda a, b: (a @ b).tanh(), npu(*a), npu(*b))


@slow
@pytest.mark.parametrize(
    ("a", "b"), [((7,), (7,)), ((5, 7), (7,)), ((2, 5, 7), (7,)), ((7,), (2, 7, 3))]
)
def test_a_product_with_a_vector(a, b):
    """In torch_npu's compatible mode these become `dot` and `mv`, which are left to it."""
    args, function = (npu(*a), npu(*b)), lambda a, b: (a @ b).tanh()
    ours = with_gradients(torch.compile(function, backend="pypto"))(*args)
    assert_same_results(ours, with_gradients(function), *args)


@slow
def test_inference_mode():
    def function(x, w):
        q = F.linear(x, w).repeat_interleave(2, 1)
        return F.scaled_dot_product_attention(q, q, q, is_causal=True)

    calls = calls_of(function, npu(2, 1, 5, 8), npu(8, 8), wrap=without_gradients)
    assert calls["pypto::fused"] == calls["pypto::_attention_forward"] == 1


@slow
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_mask_that_torch_npu_refuses_is_refused(mode):
    x, compiled = npu(1, 2, 5, 8).bfloat16(), torch.compile(sdpa, backend="pypto")
    with mode(), pytest.raises(Exception, match="attn_mask must be bool or"):
        compiled(x, x, x, npu(5, 5))


def sdpa(*args):
    return F.scaled_dot_product_attention(*args)


@slow
def test_tangents_inside_a_graph():
    def function(x, w):
        with forward_ad.dual_level():
            product = forward_ad.make_dual(x + 1, x * 2) @ w
            return forward_ad.unpack_dual(product.repeat_interleave(2, 0)).tangent

    args = npu(5, 7), npu(7, 3)
    compiled = torch.compile(function, backend="pypto", fullgraph=True)
    assert_same_results(compiled(*args), lambda x, w: (x * 2 @ w).repeat_interleave(2, 0), *args)


def multi_head(module, **options):
    options.setdefault("need_weights", False)

    def function(x):
        weights = {name: weight.to(x.dtype) for name, weight in module.named_parameters()}
        return torch.func.functional_call(module, weights, (x, x, x), options)[0]

    module.npu().requires_grad_(False)
    return function


PADDING = torch.arange(9) >= torch.tensor([[9], [4]])
FUTURE = torch.ones(9, 9, dtype=torch.bool).triu(1)


@pytest.mark.parametrize(
    "options",
    [
        {"key_padding_mask": PADDING},
        pytest.param({}, marks=slow),
        pytest.param({"attn_mask": FUTURE, "is_causal": True}, marks=slow),
        pytest.param({"attn_mask": FUTURE, "key_padding_mask": PADDING}, marks=slow),
    ],
)
def test_attention_inside_a_torch_module(options):
    options = {name: x.npu() if torch.is_tensor(x) else x for name, x in options.items()}
    function = multi_head(nn.MultiheadAttention(32, 2, batch_first=True), **options)
    calls = calls_of(function, npu(2, 9, 32))
    assert calls["pypto::_attention_forward"] == calls["pypto::_attention_backward"] == 1


@slow
def test_a_torch_module_in_evaluation():
    function = multi_head(nn.MultiheadAttention(32, 2, 0.5, batch_first=True).eval())
    calls = calls_of(function, npu(2, 9, 32), wrap=without_gradients)
    assert calls["pypto::_attention_forward"] == 1


@slow
def test_a_torch_module_that_drops_weights():
    function, x = multi_head(nn.MultiheadAttention(32, 2, 0.5)), npu(9, 2, 32)
    assert [op for op, _ in pypto_ops.explain(function, x).ops] == ["attention"]
    compiled = torch.compile(function, backend="pypto")
    assert not torch.equal(compiled(x), compiled(x))


@slow
def test_a_torch_module_that_is_left():
    function = multi_head(nn.MultiheadAttention(32, 2), need_weights=True)
    report = pypto_ops.explain(function, npu(9, 2, 32))
    assert not report.ops and "need_weights" in dict(report.skipped)["multi_head_attention_forward"]


@pytest.mark.parametrize("is_checkpointed", [pytest.param(False, marks=slow), True])
def test_the_backward_pass_reads_dropouts_packed_mask(is_checkpointed):
    def dropped(x, weight):
        return F.dropout(x @ weight, 0.5)

    def function(*args):
        return (
            checkpoint(dropped, *args, use_reentrant=False) if is_checkpointed else dropped(*args)
        )

    x, weight = npu(12, 16).requires_grad_(), npu(16, 24).requires_grad_()
    result = torch.compile(function, backend="pypto", fullgraph=True)(x, weight)
    result.sum().backward()
    torch.testing.assert_close(x.grad, 2.0 * (result != 0) @ weight.t(), atol=1e-4, rtol=1e-4)


def test_dynamo_does_not_trace_the_stand_in():
    def function(x):
        for _ in range(2):
            x = x.sin().view(-1).softmax(0)
            torch._dynamo.graph_break()  # in a loop, so the whole frame runs eagerly
        return x

    counters = torch._dynamo.utils.counters
    counters.clear()
    torch.compile(function, backend="pypto")(npu(4))
    assert counters["stats"]["unique_graphs"] == 0


@slow
def test_a_compiled_function_is_captured():
    compiled, graph = torch.compile(block, backend="pypto"), torch.npu.NPUGraph()
    args = npu(2, 8, 64), npu(96, 64), npu(64, 96)
    compiled(*args)
    with torch.npu.graph(graph):
        result = compiled(*args)
    assert not torch.equal(result, compiled(*args))
    args[0].mul_(-2)
    graph.replay()
    assert_same_results(result, block, *args)


def reduce_overhead(function):
    return torch.no_grad()(torch.compile(function, backend="pypto", mode="reduce-overhead"))


def test_reduce_overhead_replays_and_keeps_earlier_results():
    up, down = (nn.Parameter(npu(*shape)) for shape in ((96, 64), (64, 96)))
    compiled, xs = reduce_overhead(block), [npu(2, 8, 64) for _ in range(4)]
    results = [compiled(x, up, down) for x in xs]
    with torch.no_grad():
        for x, result in zip(xs, results, strict=True):
            assert_same_results(result, block, x, up, down)
        up.mul_(-1)
        result, calls = profiled(compiled, xs[0], up, down)
        assert "pypto::fused" not in calls
        assert_same_results(result, block, xs[0], up, down)
        up = nn.Parameter(npu(96, 64))
        assert_same_results(compiled(xs[0], up, down), block, xs[0], up, down)


@pytest.fixture
def replays(monkeypatch):
    seen, replay = [], torch.npu.NPUGraph.replay
    monkeypatch.setattr(torch.npu.NPUGraph, "replay", lambda x: seen.append(x) or replay(x))
    return seen


def test_a_replay_writes_the_tensor_that_it_is_given(replays):
    def step(total, x):
        total[1:].add_(x)
        return x * 2, total[2:]

    compiled, x, totals = reduce_overhead(step), npu(3, 8), [npu(4, 8), npu(4, 8) + 1]
    expected = [total.clone() for total in totals]
    for i in (0, 0, 0, 1, 0, 1, 1):
        version = totals[i]._version
        torch.testing.assert_close(compiled(totals[i], x), step(expected[i], x))
        torch.testing.assert_close(totals, expected)
        assert totals[i]._version > version
    assert len(replays) == 5 and len(set(replays)) == 2


def test_the_capture_that_was_used_longest_ago_makes_room(replays, monkeypatch):
    monkeypatch.setattr("pypto_ops.inductor.captures.MAX_CAPTURES", 2)
    compiled, totals = reduce_overhead(lambda x: x.add_(1)), [npu(8) * 0 for _ in range(3)]
    replayed = []
    for i in (0, 0, 1, 1, 0, 2, 2, 0, 1):
        count = len(replays)
        assert compiled(totals[i]) is totals[i]
        replayed.append(len(replays) - count)
    assert replayed == [0, 1, 0, 1, 1, 0, 1, 1, 0]
    assert [x.tolist() for x in totals] == [[4] * 8, [3] * 8, [2] * 8]


def test_a_plan_reads_a_weight_that_turns_up_in_a_private_format():
    import torch_npu

    compiled, x, weight = torch.compile(torch.mm, backend="pypto"), npu(16, 32), npu(32, 32)
    for w in (weight, weight, torch_npu.npu_format_cast(weight, 29), weight):
        assert_same_results(compiled(x, w), torch.mm, x, weight)


@slow
@pytest.mark.filterwarnings("ignore:this graph is not captured")  # of the prompt
@pytest.mark.parametrize("compiles_prompt", [False, True])
def test_generate_replays_each_step(replays, compiles_prompt, monkeypatch):
    monkeypatch.setenv("PYPTO_TARGET", "cpu")  # whose kernels build sooner
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        vocab_size=64,
        num_attention_heads=2,
        num_key_value_heads=1,
        initializer_range=0.3,
        eos_token_id=None,
        pad_token_id=0,
    )
    torch.manual_seed(0)
    model, prompt = transformers.LlamaForCausalLM(config).eval().npu(), torch.randint(64, (2, 5))
    mask = torch.arange(5) >= torch.tensor([[2], [0]])
    options = {"attention_mask": mask.long().npu(), "do_sample": False, "max_new_tokens": 6}
    expected = model.generate(prompt.npu(), **options)
    if compiles_prompt:
        model.forward = torch.compile(model.forward, backend="pypto", mode="reduce-overhead")
    else:
        options["compile_config"] = transformers.CompileConfig(backend="pypto")
        options["compile_config"]._compile_all_devices = True
    tokens = model.generate(prompt.npu(), cache_implementation="static", **options)
    assert tokens.tolist() == expected.tolist()
    assert len(replays) == 4  # all but the prompt and the first step


@slow
def test_reduce_overhead_with_sizes_that_change_and_a_cache_that_is_written():
    def step(x, weight, cache, at):
        return cache.index_add_(0, at, (x @ weight).sum(0, keepdim=True)).tanh()

    compiled, weight = reduce_overhead(step), npu(16, 16)
    ours, theirs = torch.zeros(2, 4, 16).npu().unbind()
    for i, rows in enumerate([3, 3, 3, 5, 7, 5, 7, 5, 3]):
        x, at = npu(rows, 16), torch.tensor([i % 4]).npu()
        results = compiled(x, weight, ours, at), step(x, weight, theirs, at)
        torch.testing.assert_close((results[0], ours), (results[1], theirs), atol=1e-4, rtol=1e-4)


@slow
@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: F.dropout(x), "random numbers"),
        (lambda x: (x * 2).cpu(), "not on the NPU"),
        (lambda x: ((y := x.sin()), y.t()), "shares its memory"),
        (lambda x: x.as_strided((2,), (1,), 3) * 2, "depends on memory"),
    ],
)
def test_reduce_overhead_says_what_it_cannot_capture(function, reason):
    compiled, x = reduce_overhead(function), npu(8, 8)
    with pytest.warns(UserWarning, match=reason):
        results = [(torch.manual_seed(1), compiled(x))[1] for _ in range(3)]
    torch.manual_seed(1)
    torch.testing.assert_close(results, [function(x)] * 3)


@slow
def test_reduce_overhead_carries_on_if_a_capture_fails():
    @pypto_ops.custom_op("replay_test::scaled")
    def scaled(x: torch.Tensor) -> torch.Tensor:
        return x * x.sum().item()

    scaled.register_fake(torch.empty_like)
    compiled, x = reduce_overhead(lambda x: scaled(x) + 1), npu(8)
    with pytest.warns(UserWarning, match="not captured.*waits for the device"):
        torch.testing.assert_close([compiled(x) for _ in range(3)], [scaled(x) + 1] * 3)


@slow
@pytest.mark.filterwarnings("error:this graph is not captured")
def test_a_profile_sees_the_launches_of_a_captured_graph():
    compiled, x = reduce_overhead(lambda x: tuple((x @ x).max(1))), npu(16, 16)
    for _ in range(3):
        compiled(x)
    with pypto_ops.profile() as profile:
        compiled(x)
    assert "limited by" in str(profile)


@pytest.fixture
def second_of_two_ranks():
    """The stand-in has one device, so the other rank is a fake. Attention sends it nothing."""
    from torch.distributed.tensor import DeviceMesh, Replicate, Shard
    from torch.distributed.tensor.experimental import register_sharding
    from torch.testing._internal.distributed.fake_pg import FakeStore

    @register_sharding(torch.ops.npu.npu_fusion_attention.default)
    def as_torch_npu_does(*args, **kwargs):
        def layout(placement):
            inputs = [placement] * 3 + [
                Replicate() if hasattr(x, "mesh") else None for x in args[3:]
            ]
            return [*[placement] * 3, Replicate(), None, None, None], inputs

        return [layout(x) for x in (Replicate(), Shard(0), Shard(1))]

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=1, world_size=2)
    yield DeviceMesh("npu", [0, 1])
    torch.distributed.destroy_process_group()


@slow
@pytest.mark.parametrize(("axis", "has_mask"), [(1, False), (1, True), (0, True)])
def test_attention_on_dtensors(second_of_two_ranks, axis, has_mask):
    from torch.distributed.tensor import DTensor, Replicate, Shard

    mask = (npu(2 if axis else 4, 1, 9, 9) > -1) if has_mask else None

    def sharded(*qkv):
        qkv = [DTensor.from_local(x, second_of_two_ranks, [Shard(axis)]) for x in qkv]
        whole = DTensor.from_local(mask, second_of_two_ranks, [Replicate()]) if has_mask else None
        return F.scaled_dot_product_attention(*qkv, whole, is_causal=not has_mask).to_local()

    def local(*qkv):
        return F.scaled_dot_product_attention(
            *qkv, mask[-2:] if has_mask else None, 0, not has_mask
        )

    args = [npu(2, 3, 9, 16) for _ in "qkv"]
    compiled = with_gradients(torch.compile(sharded, backend="pypto", fullgraph=True))
    ours, calls = profiled(compiled, *args)
    assert_same_results(ours, with_gradients(local), *args)
    assert calls["pypto::_attention_backward"] and "npu::npu_fusion_attention_grad" not in calls


@slow
def test_an_exported_program():
    class Block(nn.Module):
        def forward(self, *args):
            return block(*args)

    args = npu(2, 8, 64), npu(96, 64), npu(64, 96)
    ours, calls = profiled(pypto_ops.fuse(torch.export.export(Block(), args)).module(), *args)
    assert_same_results(ours, block, *args)
    assert calls["pypto::fused"] == 2 and "aten::matmul" not in calls
