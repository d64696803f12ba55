"""Attention's heads are neither repeated nor copied, and gradients need no copy either."""

import functools

import pytest
import torch
from inductor.harness import assert_same_results, with_gradients
from support import randn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from pypto_ops._torch.compiler import aot_autograd, make_boxed_func
from pypto_ops.inductor.backend import compile_graph
from pypto_ops.inductor.patterns import matmuls
from pypto_ops.inductor.patterns.claims import claim_attention
from pypto_ops.inductor.report import Explanation

ATTENTION = torch.ops.pypto.attention.default, torch.ops.pypto._attention_forward.default


def qkv(batch=2, length=9):
    return [randn(batch, length, heads, 24).transpose(1, 2) for heads in (4, 2, 2)]


def repeat_kv(x):
    batch, heads, length, size = x.shape
    x = x[:, :, None, :, :].expand(batch, heads, 2, length, size)
    return x.reshape(batch, heads * 2, length, size)


def changed_copy(x):
    x = repeat_kv(x)
    x[:, 1] *= 2
    return x


def changed_source(x, change=lambda x: x.mul_(2)):
    x = x.clone()
    repeated = repeat_kv(x)
    change(x)
    return repeated


def changed_on_the_way(x):
    x = x.repeat_interleave(2, 1)
    x[:, 1] *= 2
    return x.clone()


def detached_source(x):
    x = x.clone()
    repeated = x.repeat_interleave(2, 1)
    x.detach_()
    return repeated


def without_gradient(x):
    with torch.no_grad():
        return repeat_kv(x)


REPEATS = {
    "transformers": (repeat_kv, 2),
    "interleaved": (lambda x: torch.repeat_interleave(x, 2, dim=1), 2),
    "flattened": (lambda x: x.unsqueeze(2).repeat(1, 1, 2, 1, 1).flatten(1, 2), 2),
    "one head": (lambda x: x[:, :1].expand(-1, 4, -1, -1), 1),
    "tiled": (lambda x: x.repeat(1, 2, 1, 1), 4),
    "outer axis": (lambda x: x[:, None].expand(-1, 2, -1, -1, -1).flatten(1, 2), 4),
    "batch": (lambda x: x[:1, :, None].expand(2, -1, 2, -1, -1).flatten(1, 2), 4),
    "positions": (lambda x: x.repeat_interleave(2, 2).reshape(2, 4, -1, 24), 4),
    "changed copy": (changed_copy, 4),
    "changed source": (changed_source, 4),
    "changed data": (lambda x: changed_source(x, lambda x: x.data.mul_(2)), 4),
    "changed in a list": (lambda x: changed_source(x, lambda x: torch._foreach_mul_([x], 2)), 4),
    "changed on the way": (changed_on_the_way, 4),
    "detached source": (detached_source, 4),
    "without gradient": (without_gradient, 4),
}


def claiming(function, **options):
    """Also returns the number of K/V heads in each call of our op."""
    heads = []

    def backend(module, _):
        claim_attention(module.graph, None)
        module.recompile()
        nodes = [node for node in module.graph.nodes if node.target in ATTENTION]
        heads.extend(node.args[1].meta["example_value"].size(1) for node in nodes)
        return module

    return torch.compile(function, backend=backend, fullgraph=True, **options), heads


def by_hand(q, k, v):
    return (q @ k.transpose(2, 3) * 0.2).softmax(-1) @ v


@pytest.mark.parametrize(
    "attend",
    [F.scaled_dot_product_attention, pytest.param(by_hand, marks=pytest.mark.slow)],
    ids=["sdpa", "hand"],
)
@pytest.mark.parametrize("name", REPEATS)
def test_repeated_heads(name, attend):
    repeat, expected = REPEATS[name]

    def function(q, k, v):
        return attend(q, repeat(k), repeat(v))

    (compiled, heads), args = claiming(function), qkv()
    assert_same_results(with_gradients(compiled)(*args), with_gradients(function), *args)
    assert heads == [expected]


def _transposes_the_keys_later(q, k, v):
    k = k.clone()
    transposed = k.mT
    k.transpose_(0, 1)
    return (q @ transposed).softmax(-1) @ v


@pytest.mark.parametrize(
    "function",
    [
        lambda *x: F.scaled_dot_product_attention(*(y[:1] for y in x)).squeeze_(0),
        lambda *x: F.scaled_dot_product_attention(*x).unsqueeze_(0),
        lambda *x: by_hand(*x).transpose_(1, 2),
        _transposes_the_keys_later,
    ],
)
def test_a_tensor_that_is_reshaped_in_place(function):
    args = [randn(2, 2, 9, 24) for _ in range(3)]
    ours = claiming(function)[0](*args)
    assert_same_results(ours, function, *args)
    assert ours.stride() == function(*args).stride()


def test_an_operand_that_was_reshaped_earlier_is_read():
    def function(q, k, v):
        q = q[0] * 2
        q.unsqueeze_(0)
        return F.scaled_dot_product_attention(q, k[:1], v[:1], enable_gqa=True)

    (compiled, heads), args = claiming(function), qkv()
    assert_same_results(compiled(*args), function, *args)
    assert heads == [2]


@pytest.mark.slow
def test_a_checkpoints_result_that_is_reshaped_in_place(op_by_op):
    def function(q, k, v):
        return checkpoint(by_hand, q, k, v, use_reentrant=False).squeeze_(0)

    args = [randn(1, 2, 9, 24) for _ in range(3)]
    assert_same_results(torch.compile(function, backend="pypto")(*args), function, *args)


def layer(q, k, v):
    out = F.scaled_dot_product_attention(q, repeat_kv(k), repeat_kv(v))
    out = out.reshape(out.shape[0], -1, q.size(2), v.size(3))
    return out.transpose(1, 2).contiguous().flatten(2).sin()


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_layer_makes_no_copy_and_no_sum(dynamic, op_by_op):
    graphs = []

    def backend(module, inputs):
        claim_attention(module.graph, None)
        module.recompile()
        keep = lambda part, _: graphs.append(part) or make_boxed_func(part)  # noqa: E731
        return aot_autograd(fw_compiler=keep)(module, inputs)

    ours = with_gradients(torch.compile(layer, backend=backend, dynamic=dynamic))
    for args in [qkv(3, 9), qkv(5, 11)][: 1 + dynamic]:
        assert_same_results(ours(*args), with_gradients(layer), *args)
    called = {str(node.target) for part in graphs for node in part.graph.nodes}
    assert len(graphs) == 2 and not {"aten.clone.default", "aten.sum.dim_IntList"} & called


def test_the_caller_may_overwrite_the_merged_heads(op_by_op):
    def merged(q, k, v):
        return by_hand(q, repeat_kv(k), repeat_kv(v)).transpose(1, 2).contiguous()

    compiled, args = torch.compile(merged, backend="pypto"), qkv()
    ours = with_gradients(lambda *x: compiled(*x).mul_(2))(*args)
    assert_same_results(ours, with_gradients(lambda *x: merged(*x) * 2), *args)


@pytest.mark.parametrize("batch", [(), (3,)])
def test_the_gradient_of_a_weight_has_its_layout(batch):
    x, grad = randn(3, 5, 7), randn(3, 5, 9)
    decomposition = matmuls.DECOMPOSITIONS[torch.ops.aten.matmul_backward.default]
    for weight in (randn(*batch, 7, 9), randn(*batch, 9, 7).mT):
        _, ours = decomposition(grad, x, weight, [True, True])
        torch.testing.assert_close(ours, (x.mT @ grad).sum_to_size(weight.shape))
        assert ours.stride() == weight.stride()


RESIDUALS = {
    "around": (lambda x, w: x + F.rms_norm(x, w.shape, w).sin(), 1),
    "two norms": (lambda x, w: x + F.layer_norm(x, w.shape, w) + F.rms_norm(x, w.shape).sin(), 2),
    "computed later": (lambda x, w: x.sin() * F.rms_norm(x, w.shape, w), 1),
    "its own weight": (lambda x, w: F.rms_norm(w, w.shape, w), 0),
    "in the weight": (lambda x, w: F.rms_norm(x, w.shape, x.sum((0, 1)) * w), 0),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", RESIDUALS)
def test_a_norms_backward_op_adds_the_residuals_gradient(name, op_by_op):
    (function, expected), args = RESIDUALS[name], (randn(2, 5, 40), randn(40))
    report = Explanation()
    compiled = torch.compile(function, backend=functools.partial(compile_graph, report=report))
    assert_same_results(with_gradients(compiled)(*args), with_gradients(function), *args)
    assert [op for op, _ in report.ops].count("norm's backward") == expected
