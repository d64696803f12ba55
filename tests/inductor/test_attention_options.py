"""Soft caps, sinks and dropout in attention that a graph spells out."""

import math
from pathlib import Path

import pytest
import torch
from inductor.claiming import (
    check_dynamic,
    check_training,
    compiled_and_report,
    ops_of,
    reasons_of,
    with_slow,
)
from inductor.harness import assert_same_results, run_python
from support import randn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import pypto_ops
from pypto_ops.inductor.backend import compile_graph

H, D = 4, 24


def inputs(batch=3, queries=5, keys=19):
    qkv = [randn(batch, H, length, D) for length in (queries, keys, keys)]
    return *qkv, randn(batch, 1, queries, keys), randn(H)


def capped(q, k, v, mask, sinks):
    return (torch.tanh(q @ k.mT * 0.3 / 2.5) * 2.5 + mask).softmax(-1) @ v


def with_sinks(q, k, v, mask, sinks, cuts_last=True, is_shifted=True):
    column = sinks.reshape(1, -1, 1, 1).expand(q.shape[0], -1, q.shape[-2], -1)
    logits = torch.cat([q @ k.mT * 0.3 + mask, column], dim=-1)
    if is_shifted:
        logits = logits - logits.max(dim=-1, keepdim=True).values
    weights = F.softmax(logits, dim=-1)
    return F.dropout(weights[..., :-1] if cuts_last else weights[..., 1:], 0.0) @ v


def with_sinks_for_each_query(q, k, v, mask, sinks):
    column = q[:1, :, :, :1].expand(q.size(0), -1, -1, -1)
    return torch.cat([q @ k.mT, column], -1).softmax(-1)[..., :-1] @ v


def with_the_sinks_weight(q, k, v, mask, sinks):
    column = sinks[:, None, None].expand(*q.shape[:3], 1)
    weights = torch.cat([q @ k.mT, column], -1).softmax(-1)
    return weights[..., :-1] @ v + weights[..., -1:]


CLAIMED = {
    "capped": capped,
    "uneven cap": lambda q, k, v, m, s: ((3 * (q @ k.mT / 7).tanh() + m) / 2).softmax(-1) @ v,
    "bare tanh": lambda q, k, v, m, s: (q @ k.mT / 7).tanh().softmax(-1) @ v,
    "sinks": with_sinks,
    "unshifted sinks": lambda *x: with_sinks(*x, is_shifted=False),
}
LEFT = {
    "masked first": (
        lambda q, k, v, m, s: (q @ k.mT + m).tanh().softmax(-1) @ v,
        "before it masks",
    ),
    "twice": (lambda q, k, v, m, s: (q @ k.mT).tanh().tanh().softmax(-1) @ v, "once"),
    "negative": (lambda q, k, v, m, s: ((q @ k.mT).tanh() * -2).softmax(-1) @ v, "capped at -2"),
    "another cut": (lambda *x: with_sinks(*x, cuts_last=False), ""),
    "for each query": (with_sinks_for_each_query, ""),
    "weight is used": (with_the_sinks_weight, ""),
}


@pytest.mark.parametrize("name", with_slow(CLAIMED, "bare tanh"))
def test_claimed(name):
    assert ops_of(check_training(CLAIMED[name], *inputs())) == ["attention"]


@pytest.mark.slow
@pytest.mark.parametrize("name", LEFT)
def test_left(name):
    function, reason = LEFT[name]
    report = check_training(function, *inputs())
    assert ops_of(report) == ["softmax"] and reason in reasons_of(report)


@pytest.mark.slow
@pytest.mark.parametrize("function", [capped, with_sinks])
def test_dynamic_sizes(function, op_by_op):
    assert ops_of(check_dynamic(function, inputs(), inputs(2, 7, 11))) == ["attention"]


@pytest.mark.parametrize("function", [capped, with_sinks])
def test_values_that_are_not_finite(function):
    q, k, _, mask, sinks = args = inputs()
    mask[0, 0, 1] = -math.inf
    q[1, 0, 2, 0], k[2, 0, 3, 0], q[1, 0, 3, 0] = math.nan, math.inf, 1e30
    sinks[1:] = torch.tensor([-math.inf, math.inf, math.nan])
    ours = compiled_and_report(function)[0](*args)
    torch.testing.assert_close(ours, function(*args), equal_nan=True)


@pytest.mark.slow
@pytest.mark.parametrize("function", [capped, with_sinks])
def test_exported(function):
    module = type("Module", (torch.nn.Module,), {"forward": lambda self, *x: function(*x)})()
    args = inputs()
    program = pypto_ops.fuse(torch.export.export(module, args))
    assert "_general_attention_forward" in str(program)
    assert_same_results(program.module()(*args), function, *args)


DROPPED = {
    "sdpa": lambda q, k, v: F.scaled_dot_product_attention(q, k, v, dropout_p=0.25, scale=0.3),
    "by hand": lambda q, k, v: F.dropout((q @ k.mT * 0.3).softmax(-1), 0.25) @ v,
    "checkpointed": lambda *x: checkpoint(DROPPED["sdpa"], *x, use_reentrant=False),
}


def check_dropout(function, device):
    """v is the identity, so the result shows the weights, and which of them were dropped."""
    q, k = (randn(3, H, D, D).to(device).requires_grad_() for _ in range(2))
    v = torch.eye(D).repeat(3, H, 1, 1).to(device).requires_grad_()
    compiled, report = compiled_and_report(function, compile_graph)
    torch.manual_seed(1)
    first, second = compiled(q, k, v), compiled(q, k, v)
    torch.manual_seed(1)
    assert ops_of(report) == ["attention"]
    assert torch.equal(first, compiled(q, k, v)) and not torch.equal(first, second)
    assert 0.2 < (first == 0).float().mean() < 0.3

    expected = ((q @ k.mT * 0.3).softmax(-1) * (first != 0) / 0.75) @ v
    grad = randn(*first.shape).to(device)
    ours, theirs = ([x, *torch.autograd.grad(x, (q, k, v), grad)] for x in (first, expected))
    torch.testing.assert_close(ours, theirs)


@pytest.mark.slow
@pytest.mark.parametrize("name", DROPPED)
def test_dropout_as_on_an_npu(name, op_by_op, monkeypatch):
    monkeypatch.setattr("pypto_ops.inductor.patterns.dropout.DEVICES", ("cpu",))
    check_dropout(DROPPED[name], "cpu")


def test_dropout_on_a_cpu_draws_what_eager_does():
    compiled, report = compiled_and_report(DROPPED["by hand"])
    args, results = inputs()[:3], []
    for function in (compiled, DROPPED["by hand"]):
        torch.manual_seed(1)
        results.append(function(*args))
    torch.testing.assert_close(*results)
    assert "would not drop" in reasons_of(report)


@pytest.mark.slow
def test_dropout_on_the_stand_in():
    script = Path(__file__).with_name("dropout_on_npu.py")
    run_python("-m", "pypto_ops", "run", "-m", "pytest", "-q", "--show-capture=no", script)
