"""SDPA and attention written out by hand, forward and backward."""

import math

import pytest
import torch
from inductor.harness import (
    assert_no_aten_products,
    assert_same_results,
    explain_and_check,
    profiled,
    with_gradients,
)
from support import randn
from torch import nn
from torch.nn import functional as F

import pypto_ops

pytestmark = pytest.mark.usefixtures("each_device")
B, H, S, D = 2, 4, 4, 24  # as many heads as positions, which Inductor's own rewrite gets wrong
L = 50


def qkv(dtype=torch.float32, keys=L):
    return tuple(randn(B, n, H, D, dtype=dtype).transpose(1, 2) for n in (S, keys, keys))


def hidden(*shape):
    mask = randn(*shape) > 0.5
    mask[..., 0] = False
    return mask


def claimed(report):
    return [op for op, _ in report.ops]


def in_place(q, k, v, mask):
    scores = torch.matmul(q, k.transpose(3, 2))
    scores += mask
    weights = F.softmax(scores.float().to(q.dtype), dim=-1).type_as(scores)
    return torch.matmul(F.dropout(weights, 0.1, training=False), v)


WRITTEN_OUT = {
    "divided": lambda q, k, v, m: (q @ k.mT / math.sqrt(D)).softmax(-1) @ v,
    "mask last": lambda q, k, v, m: torch.softmax(q @ k.mT * 0.37 + m, dim=3).matmul(v),
    "mask first": lambda q, k, v, m: F.softmax(m + 0.37 * (q @ k.mT), -1) @ v,
    "scaled mask": lambda q, k, v, m: ((q @ k.mT + m) / 3).softmax(-1) @ v,
    "filled": lambda q, k, v, m: (q @ k.mT).masked_fill(m > 1, -math.inf).softmax(-1) @ v,
    "kept": lambda q, k, v, m: torch.where(m < 1, q @ k.mT / 3, -math.inf).softmax(-1) @ v,
    "two masks": lambda q, k, v, m: (q @ k.mT + m + m[:1]).softmax(-1) @ v,
    "in place": in_place,
    "viewed": lambda q, k, v, m: ((q @ k.mT).softmax(-1) @ v).view(B * H, -1),
    "three axes": lambda q, k, v, m: torch.bmm((q[0].bmm(k[0].mT) + m[0]).softmax(2), v[0]),
    "two axes": lambda q, k, v, m: (q[0, 0] @ k[0, 0].T).softmax(1) @ v[0, 0],
}


@pytest.mark.parametrize("name", WRITTEN_OUT)
def test_written_out(name, op_by_op):
    report = explain_and_check(WRITTEN_OUT[name], *qkv(), randn(B, 1, 1, L))
    assert claimed(report) == ["attention"]
    assert not any("a @ b" in kernel.formula for kernel in report.kernels)


@pytest.mark.parametrize("keys", [H, L])
def test_keys_permuted_straight_to_their_transpose(keys):
    def function(q, k, v):
        scores = q.permute(0, 2, 1, 3) @ k.permute(0, 2, 3, 1) / 5
        return (scores.softmax(-1) @ v.permute(0, 2, 1, 3)).transpose(1, 2).flatten(2)

    args = (x.transpose(1, 2) for x in qkv(keys=keys))
    assert claimed(explain_and_check(function, *args)) == ["attention"]


def test_rows_that_a_finite_mask_hides_wholly(op_by_op):
    mask = torch.zeros(B, 1, S, L).masked_fill(hidden(B, 1, S, L), torch.finfo(torch.float32).min)
    mask[0, 0, 1] = mask.min()
    function = WRITTEN_OUT["mask last"]
    compiled = with_gradients(torch.compile(function, backend="pypto"))
    args = *qkv(), mask
    torch.testing.assert_close(compiled(*args), with_gradients(function)(*args))


def changes_the_keys(q, k, v):
    k = k.clone()
    scores = q @ k.mT
    k.mul_(2)
    return scores.softmax(-1) @ v + k[:, :, :S]


def also_returns_weights(q, k, v):
    weights = (q @ k.mT).softmax(-1)
    return weights @ v, weights


LEFT = {
    "may change a tensor": changes_the_keys,
    "also used elsewhere": also_returns_weights,
    "not over the keys": lambda q, k, v: (q @ k.mT).softmax(-2) @ v,
    "fill with minus infinity": (
        lambda q, k, v: (q @ k.mT).masked_fill(k.mT[:, :, :1] > 0, -2.0).softmax(-1) @ v
    ),
    "one mask": lambda q, k, v: (
        torch.where((m := k.mT[:, :, :1]) < 1, q @ k.mT + m, -math.inf).softmax(-1) @ v
    ),
    "only at run time": lambda q, k, v: (q @ k.mT / v.abs().max()).softmax(-1) @ v,
    "broadcast over the batch": lambda q, k, v: (q @ k[:1].mT).softmax(-1) @ v[:1],
}


@pytest.mark.parametrize("reason", LEFT)
def test_what_is_not_quite_attention_is_left(reason, op_by_op):
    report = explain_and_check(LEFT[reason], *qkv())
    assert claimed(report) == ["softmax"]
    assert reason in report.skipped[0][1]


@torch.library.custom_op("tests::double_", mutates_args=["x"])
def double_(x: torch.Tensor) -> torch.Tensor:
    return x.mul_(2).sum()


double_.register_fake(lambda x: x.new_empty(()))

CHANGES = {
    "foreach": lambda k: torch._foreach_mul_([k], 2.0),
    "dropout": lambda k: F.dropout(k, 1.0, inplace=True),
    "custom op": lambda k: torch.ops.tests.double_(k),
}


@pytest.mark.parametrize("name", CHANGES)
def test_the_scores_are_those_of_the_keys_before_a_change(name, op_by_op):
    def function(q, k, v):
        k = k.clone()
        scores = q @ k.mT
        CHANGES[name](k)
        return scores.softmax(-1) @ v, k

    explain_and_check(function, *qkv())


SDPA = {
    "causal": lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.37),
    "three axes": lambda q, k, v: F.scaled_dot_product_attention(q[0], k[0], v[0]),
    "grouped": lambda q, k, v: F.scaled_dot_product_attention(
        q, k[:, :2], v[:, :2], enable_gqa=True
    ),
    "empty rows": lambda q, k, v: F.scaled_dot_product_attention(
        q, k, v, (q[..., :1] > 0) & (k.mT[:, :, :1] > 0)
    ),
    "learned mask": lambda q, k, v: F.scaled_dot_product_attention(q, k, v, k.mT[:, :, :S]),
}


@pytest.mark.parametrize(
    "function", [*SDPA.values(), WRITTEN_OUT["divided"]], ids=[*SDPA, "by hand"]
)
def test_training(function, op_by_op):
    args = (*qkv(), None)[: function.__code__.co_argcount]
    ours = with_gradients(torch.compile(function, backend="pypto", fullgraph=True))
    ours(*args)
    results, calls = profiled(ours, *args)
    assert_same_results(results, with_gradients(function), *args)
    assert calls["pypto::_attention_forward"] == calls["pypto::_attention_backward"] == 1
    assert_no_aten_products(calls)


def test_the_result_may_be_overwritten_in_training(op_by_op):
    def function(q, k, v):
        return ((q @ k.mT).softmax(-1) @ v).transpose(1, 2).contiguous().mul_(2)

    args, ours = qkv(), with_gradients(torch.compile(function, backend="pypto"))
    assert_same_results(ours(*args), with_gradients(function), *args)


@pytest.mark.slow
@pytest.mark.cpu_only
def test_attention_inside_a_torch_module():
    module = nn.MultiheadAttention(H * D, H, batch_first=True).requires_grad_(False)

    def function(x):
        weights = {name: weight.to(x.dtype) for name, weight in module.named_parameters()}
        return torch.func.functional_call(module, weights, (x, x, x), {"need_weights": False})[0]

    x, ours = randn(B, L, H * D), with_gradients(torch.compile(function, backend="pypto"))
    ours(x)
    results, calls = profiled(ours, x)
    assert_same_results(results, with_gradients(function), x)
    assert calls["pypto::_attention_forward"] == calls["pypto::_attention_backward"] == 1
    assert_no_aten_products(calls)


@pytest.mark.parametrize("function", [SDPA["causal"], WRITTEN_OUT["divided"]])
@pytest.mark.cpu_only
def test_autocast(function):
    def mixed(*args):
        with torch.autocast("cpu", torch.bfloat16):
            return function(*args)

    args = (*qkv(), None)[: function.__code__.co_argcount]
    assert claimed(explain_and_check(mixed, *args)) == ["attention"]


def test_dynamic_shapes_and_a_scale_that_depends_on_them():
    def function(q, k, v):
        return (q @ k.mT / math.sqrt(q.size(-1))).softmax(-1) @ v

    compiled = torch.compile(function, backend="pypto", dynamic=True)
    compiled(*qkv())
    args = tuple(randn(3, n, 5, 40).transpose(1, 2) for n in (5, 17, 17))
    with torch.compiler.set_stance("fail_on_recompile"):
        ours, calls = profiled(compiled, *args)
    assert_same_results(ours, function, *args)
    assert calls["pypto::_attention_forward"] == 1


def test_dropout_is_left(op_by_op):
    report = pypto_ops.explain(lambda *x: F.scaled_dot_product_attention(*x, dropout_p=0.5), *qkv())
    assert report.ops == [] and "would not drop" in report.skipped[0][1]
