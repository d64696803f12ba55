"""Losses, grouped products, rotary embeddings and norms that a graph spells out."""

import functools
import math
import operator

import pytest
import torch
from inductor.claiming import (
    check_dynamic,
    check_training,
    claims_alone,
    compiled_and_report,
    ops_of,
    reasons_of,
    trained,
    with_slow,
)
from inductor.harness import assert_same_results, profiled
from support import randn
from torch.nn import functional as F

import pypto_ops
from pypto_ops.inductor.backend import compile_graph
from pypto_ops.inductor.graph.nodes import copy_of
from pypto_ops.kernels.losses.row_parts import MAX_WIDTH


def wide(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


def check_exported(function, op, *args):
    module = type("Module", (torch.nn.Module,), {"forward": lambda self, *x: function(*x)})()
    program = pypto_ops.fuse(torch.export.export(module, args))
    assert op in str(program)
    assert_same_results(program.module()(*args), function, *args)


# Losses


def scored(batch=3, tokens=5, classes=70, dtype=torch.float32):
    target = torch.randint(classes, (batch, tokens))
    target[0, 1] = -100
    return randn(batch, tokens, classes, dtype=dtype), target


def language_loss(x, t):
    return F.cross_entropy(wide(x).view(-1, x.size(-1)), t.view(-1))


def changes_the_logits(x, t):
    x = x.clone()
    logits = x.flatten(0, 1).clone()
    x *= 2
    return F.cross_entropy(logits, t.flatten()) + x[0, 0, 0]


LOSSES = {
    "language": language_loss,
    "classes second": lambda x, t: F.cross_entropy(x.mT, t, reduction="none"),
    "one row": lambda x, t: F.cross_entropy(x[0, 0], t[0, 0]),
    "smoothed": lambda x, t: F.cross_entropy(x[0], t[0], reduction="sum", label_smoothing=0.1),
    "module": lambda x, t: torch.nn.CrossEntropyLoss(ignore_index=3)(x[1], t[1].clamp(max=4)),
    "in two steps": lambda x, t: F.nll_loss(x[0].log_softmax(-1), t[0], reduction="none"),
    "changed": changes_the_logits,
}
LOSSES_LEFT = {
    "no weights": lambda x, t: F.cross_entropy(x[0], t[0], x[1, 0].detach().abs()),
    "class numbers": lambda x, t: F.cross_entropy(x[0], x[1].abs()),
    "next to one another": lambda x, t: F.cross_entropy(x.mT.contiguous(), t),
    "not over the classes": lambda x, t: F.nll_loss(x[0].log_softmax(0), t[0]),
    "used elsewhere": lambda x, t: F.nll_loss(y := x[0].log_softmax(1), t[0]) + y[0, 0],
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss(name):
    assert ops_of(check_training(LOSSES[name], *scored())) == ["cross_entropy"]


@pytest.mark.parametrize("reason", LOSSES_LEFT)
def test_a_loss_that_is_left(reason):
    report = check_training(LOSSES_LEFT[reason], *scored())
    assert not report.ops and reason in reasons_of(report)


@pytest.mark.slow
def test_a_loss_reads_narrow_logits_as_they_are():
    args = scored(dtype=torch.bfloat16)
    assert len(check_training(language_loss, *args).ops[0][1]) == 3  # with the cast and the view
    assert ops_of(check_training(LOSSES["smoothed"], *args)) == ["cross_entropy"]


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_a_loss_of_values_that_are_not_finite(reduction):
    def function(x, t):
        return F.cross_entropy(x, t, reduction=reduction)

    x, t = randn(6, 70), torch.tensor([-100, 1, 2, 3, 4, 5])
    x[0, 0], x[1, 1], x[2, 0], x[3, 0], x[4] = math.nan, -math.inf, -math.inf, math.inf, -math.inf
    compiled = compiled_and_report(function)[0]
    for target in (t, torch.full_like(t, -100)):
        ours, eager = trained(compiled)(x, target), trained(function)(x, target)
        torch.testing.assert_close(ours, eager, equal_nan=True)


@pytest.mark.slow
def test_the_caller_may_overwrite_the_logits(op_by_op):
    def function(x, weight, t):
        logits = F.linear(x, weight)
        return language_loss(logits, t), logits

    def overwriting(*args):
        loss, logits = compiled(*args)
        logits.detach().mul_(3)
        return loss

    (x, t), (compiled, report) = scored(classes=20), compiled_and_report(function, compile_graph)
    args = x, randn(70, 20), t
    assert_same_results(trained(overwriting)(*args), trained(function), *args)
    assert ops_of(report) == ["cross_entropy"]


@pytest.mark.skipif(not hasattr(torch._dynamo.config, "trace_autograd_ops"), reason="old torch")
def test_the_graph_may_take_the_gradient_of_its_logits():
    def function(x, t):
        logits = x.view(-1, x.size(-1))
        return torch.autograd.grad(F.cross_entropy(logits, t.view(-1)), logits)[0].detach()

    (x, t), (compiled, report) = scored(), compiled_and_report(function)
    with torch._dynamo.config.patch(trace_autograd_ops=True):
        assert torch.equal(compiled(x.requires_grad_(), t), function(x, t))
    assert "by a tensor that it computes" in reasons_of(report)


def test_a_target_out_of_range_is_an_error():
    x, t = scored()
    with pytest.raises(pypto_ops.PyptoError):
        compiled_and_report(language_loss)[0](x, t + 200)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("classes", "keeps_logits", "expected"),
    [(MAX_WIDTH + 9, False, 1), (MAX_WIDTH + 9, True, 0), (70, False, 0)],
)
def test_logits_that_nothing_else_needs_are_not_stored(classes, keeps_logits, expected):
    def function(x, weight, t):
        logits = F.linear(x, weight)
        return (language_loss(logits, t), *[logits] * keeps_logits)

    x, t = scored(classes=20)
    args = x, randn(classes, 20) / 4, t
    ours, calls = profiled(trained(compiled_and_report(function)[0]), *args)
    assert_same_results(ours, trained(function), *args)
    assert calls["pypto::_linear_cross_entropy_backward"] == expected


@pytest.mark.slow
def test_a_loss_with_dynamic_sizes_and_exported(op_by_op):
    assert ops_of(check_dynamic(language_loss, scored(), scored(4, 7, 90))) == ["cross_entropy"]
    check_exported(LOSSES["smoothed"], "_cross_entropy_forward", *scored())


# Grouped products


def grouped(rows=21, experts=3, dtype=torch.bfloat16):
    offs = torch.tensor([*[5] * (experts - 1), rows], dtype=torch.int32)
    return randn(rows, 32, dtype=dtype), randn(experts, 48, 32, dtype=dtype), offs


def grouped_mm(a, b, offs):
    if a.dtype is torch.float64:
        return torch.cat([x @ w.T for x, w in zip(a.tensor_split(offs.tolist()), b, strict=False)])
    return F.grouped_mm(a, b.mT, offs=offs)


@pytest.mark.slow
def test_a_grouped_product():
    assert ops_of(check_training(grouped_mm, *grouped())) == ["grouped_mm"]


@pytest.mark.slow
def test_a_grouped_product_with_dynamic_sizes_and_exported(op_by_op):
    assert ops_of(check_dynamic(grouped_mm, grouped(), grouped(30, 4))) == ["grouped_mm"]
    check_exported(grouped_mm, "pypto.grouped_mm", *grouped())


@pytest.mark.slow
def test_autocast_does_not_lower_the_grouped_product_of_transformers():
    pytest.importorskip("transformers.integrations.moe")

    def function(a, b, offs):
        with torch.autocast("cpu"):
            return torch.ops.transformers.grouped_mm_fallback(a, b.mT, offs=offs)

    assert ops_of(check_training(function, *grouped(dtype=torch.float32))) == ["grouped_mm"]


def test_a_batch_of_products_is_not_grouped():
    compiled, report = compiled_and_report(lambda b: F.grouped_mm(b, b.mT))
    b = grouped()[1]
    assert torch.equal(compiled(b), F.grouped_mm(b, b.mT))
    assert not report.ops and "groups of rows" in reasons_of(report)


def routed(tokens=9):
    return randn(tokens, 40), randn(tokens, 5)


def mixture(
    x, logits, bins=5, descending=False, gather=operator.floordiv, sums_tokens=False, clamps=False
):
    """An expert scales a row by a number that the running totals give it."""
    weights, experts = logits.softmax(-1).topk(2, dim=-1)
    keys, order = torch.sort(experts.reshape(-1), descending=descending)
    rows = x[gather(order, 2)]
    keys = keys.float()
    if clamps:
        keys.clamp_(max=2)
    counts = torch.histc(keys, bins=bins, min=0, max=bins - 1)
    offs = torch.cumsum(counts, dim=0, dtype=torch.int32)
    rows = rows * ((torch.arange(rows.size(0))[:, None] >= offs).sum(1, keepdim=True) + 1)
    rows = torch.empty_like(rows).index_copy_(0, order, rows)
    return (
        (rows.view(x.size(0), 2, -1) * weights.unsqueeze(-1))
        .sum(dim=0 if sums_tokens else 1)
        .to(x.dtype)
    )


ROUTING = "moe_permute and moe_unpermute"


@pytest.mark.slow
def test_routing():
    assert ROUTING in ops_of(check_training(mixture, *routed()))


@pytest.mark.slow
def test_routing_with_dynamic_sizes_and_in_inference_mode(op_by_op):
    assert ROUTING in ops_of(check_dynamic(mixture, routed(), routed(14)))
    compiled, report = compiled_and_report(mixture)
    with torch.inference_mode():
        args = routed()
        assert_same_results(compiled(*args), mixture, *args)
    assert ROUTING in ops_of(report)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"bins": 4}, "does not count"),
        ({"descending": True}, "does not count"),
        ({"gather": operator.mod}, "needed for more"),
        ({"gather": lambda order, k: order // 3}, "needed for more"),
        ({"sums_tokens": True}, "needed for more"),
        ({"clamps": True}, "changed in place"),
    ],
)
def test_routing_that_is_left(options, reason):
    report = check_training(functools.partial(mixture, **options), *routed())
    assert ROUTING not in ops_of(report) and reason in reasons_of(report)


# Rotary embeddings


def rotated(batch=3, tokens=5, dtype=torch.float32):
    x = randn(batch, tokens, 4, 26, dtype=dtype).transpose(1, 2)
    return x, randn(tokens, 26, dtype=dtype), randn(1, 1, tokens, 26, dtype=dtype)


def pairs(x):
    return torch.stack([-x[..., 1::2], x[..., ::2]], dim=-1).flatten(-2)


def rope(x, cos, sin):
    y, cos, sin = wide(x), cos.detach(), sin.detach()
    return (y * cos + pairs(y) * sin).to(x.dtype)


def with_fixed_tables(function):
    return lambda x, cos, sin: function(x, cos.detach(), sin.detach())


ROPES = {
    "usual": (rope, 1),
    "swapped": (lambda x, c, s: s * pairs(x) + c * x, 1),
    "backwards": (lambda x, c, s: x * c - pairs(x) * s, 0),
    "of another tensor": (lambda x, c, s: x.sin() * c + pairs(x) * s, 0),
    "one angle": (lambda x, c, s: x * c[:, :1] + pairs(x) * s, 0),
    "used twice": (lambda x, c, s: (x * c + (y := pairs(x)) * s) * y, 0),
    "other sign": (
        lambda x, c, s: x * c + torch.stack([-x[..., ::2], x[..., 1::2]], -1).flatten(-2) * s,
        0,
    ),
}


@pytest.mark.parametrize("name", with_slow(ROPES, "usual", "swapped"))
def test_interleaved_rope(name):
    function, expected = ROPES[name]
    assert ops_of(check_training(with_fixed_tables(function), *rotated())) == ["rope"] * expected


@pytest.mark.slow
def test_interleaved_rope_needs_no_cast_or_copy(op_by_op):
    args = rotated(dtype=torch.bfloat16)
    compiled = compiled_and_report(rope)[0]
    compiled(*args)
    ours, calls = profiled(compiled, *args)
    assert_same_results(ours, rope, *args)
    assert calls["pypto::_rope"] == 1 and not {"aten::clone", "aten::_to_copy"} & calls.keys()
    assert ops_of(check_dynamic(rope, rotated(), rotated(2, 7))) == ["rope"]
    check_exported(rope, "pypto._rope", *args)


@pytest.mark.slow
def test_a_nan_reaches_only_its_own_angles_in_the_gradients():
    args = rotated()
    args[0][0, 0, 0, 0] = math.nan

    def learned(x, cos, sin):
        return x * cos + pairs(x) * sin

    ours = trained(compiled_and_report(learned)[0])(*args)
    torch.testing.assert_close(ours, trained(learned)(*args), equal_nan=True)


def test_an_empty_index_is_no_slice():
    compiled, x = compiled_and_report(lambda x: torch.cat([-x[()], x[()]], -1))[0], randn(3, 4)
    assert torch.equal(compiled(x), torch.cat([-x, x], -1))


def halves(x, cut=64):
    return torch.cat([-x[..., cut:], x[..., :cut]], -1)


HALVES = {
    "large": (lambda x, c, s: x * c + halves(x) * s, 1),
    "small": (lambda x, c, s: x[:, :1] * c + halves(x[:, :1]) * s, 0),
    "uneven": (lambda x, c, s: x * c + halves(x, 32) * s, 0),
    "not swapped": (lambda x, c, s: x * c + torch.cat([-x[..., :64], x[..., 64:]], -1) * s, 0),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", HALVES)
def test_halves_go_to_the_op_where_that_is_quicker(name):
    function, expected = HALVES[name]
    args = randn(2, 300, 9, 128).transpose(1, 2), randn(300, 128), randn(300, 128)
    assert ops_of(check_training(with_fixed_tables(function), *args)) == ["rope"] * expected


# Norms


def normalized(x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


def cohere(x, w):
    y = wide(x)
    mean = y.mean(-1, keepdim=True)
    y = (y - mean) * torch.rsqrt((y - mean).pow(2).mean(-1, keepdim=True) + 1e-5)
    return (wide(w) * y).to(x.dtype)


def gemma(x, w):
    return (normalized(wide(x)) * (1.0 + wide(w))).type_as(x)


NORMS = {
    "olmo": (lambda x, w: (w * normalized(wide(x))).to(x.dtype), "rms_norm"),
    "gemma": (gemma, "rms_norm"),
    "plus two": (lambda x, w: normalized(x) * (w + 2), "rms_norm"),
    "cohere": (cohere, "layer_norm"),
    "with a bias": (lambda x, w: normalized(x - x.mean(-1, True)) * w + w, "layer_norm"),
    "bias first": (lambda x, w: (normalized(x - x.mean(-1, True)) + w) * w, "layer_norm"),
    "mean of columns": (lambda x, w: normalized(x - x.mean(-2, True)) * w, "rms_norm"),
    "mean of another": (lambda x, w: normalized(x - w.mean(-1, True)) * w, "rms_norm"),
}


def heads(batch=3, tokens=5):
    x = randn(batch, tokens, 4, 40, dtype=torch.bfloat16).transpose(1, 2)
    return x, randn(40, dtype=torch.bfloat16)


@pytest.mark.parametrize("name", with_slow(NORMS, "cohere", "with a bias", "bias first"))
def test_a_norm_in_training(name):
    function, op = NORMS[name]
    assert ops_of(check_training(function, *heads())) == [op]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["olmo", "gemma", "cohere"])
def test_a_norm_needs_no_cast_or_copy(name, op_by_op):
    (function, op), args = NORMS[name], heads()
    compiled, weight = compiled_and_report(function)[0], torch.nn.Parameter(args[1])
    with torch.no_grad():
        compiled(args[0], weight)
        calls = profiled(compiled, args[0], weight)[1]
    assert not {"aten::clone", "aten::_to_copy", "aten::add", "aten::mul"} & calls.keys()
    assert ops_of(check_dynamic(function, args, heads(2, 7))) == [op]


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(70, 40), (3, 9000)])
def test_one_is_added_once_to_each_weight_in_the_simulator(shape):
    with pypto_ops.target("sim"):
        check_training(gemma, randn(*shape), randn(shape[1]))


def test_a_weight_that_is_cast_without_gradients_gets_none():
    def function(x, w):
        y = wide(x)
        with torch.no_grad():
            scale = 1 + wide(w)
        return (normalized(y) * scale).type_as(x)

    check_training(function, *heads())


def _cast_without_gradients(x):
    with torch.no_grad():
        return x, wide(x)


def _changed_after_the_cast(x):
    x = x.clone()
    y = wide(x)
    x.add_(1)
    return x, y


@pytest.mark.parametrize("split", [_cast_without_gradients, _changed_after_the_cast])
def test_a_norm_whose_cast_differs_from_its_source_is_left(split):
    def function(x):
        x, y = split(x)
        return x * torch.rsqrt(y.pow(2).mean(-1, keepdim=True) + 1e-6)

    report = check_training(function, heads()[0])
    assert not report.ops and "in the midst" in reasons_of(report)


def test_a_result_that_is_reshaped_in_place_is_left():
    def function(x, w):
        return F.rms_norm(x, w.shape, w).softmax(-1).transpose_(0, 1).unsqueeze_(0)

    (compiled, report), args = compiled_and_report(function), heads()
    assert_same_results(compiled(*args), function, *args)
    assert ops_of(report) == ["rms_norm"] and "reshaped or detached" in reasons_of(report)


def test_in_inference_a_norm_joins_its_neighbours(op_by_op):
    def function(x, w):
        return x + NORMS["olmo"][0](x, w)

    args = [x.contiguous() for x in heads()]
    compiled, report = compiled_and_report(function, compile_graph)
    assert_same_results(compiled(*args), function, *args)
    assert (len(report.kernels), report.ops) == (1, []) and "together with" in reasons_of(report)


@pytest.mark.parametrize(
    ("function", "inputs", "op"),
    [
        (grouped_mm, grouped, "grouped_mm"),
        (mixture, routed, ROUTING),
        (rope, rotated, "rope"),
        (cohere, heads, "layer_norm"),
    ],
)
def test_a_pattern_is_recognized(function, inputs, op):
    """This builds no kernel. The slow tests check these patterns' numbers."""

    def backend(module, inputs, report):
        original = copy_of(module)
        claims_alone(module, inputs, report)
        return original.forward

    compiled, report = compiled_and_report(function, backend)
    compiled(*inputs())
    assert op in ops_of(report)
