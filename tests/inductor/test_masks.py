"""Masks that a graph makes from constants."""

import math

import pytest
import torch
from inductor.harness import assert_same_results, with_gradients
from support import randn
from torch.nn import functional as F

from pypto_ops.inductor.patterns.claims import claim_attention

S, L = 9, 131  # with few keys, a causal mask is kept


def lower():
    return torch.arange(L) <= torch.arange(S)[:, None]


def changed_through_a_view():
    mask = lower()
    mask.T[3].fill_(True)
    return mask


def assigned_to():
    mask = lower()
    mask[0, 5] = True
    return mask


def changed_at_its_source():
    keys = torch.arange(L)
    keys -= 2
    return keys <= torch.arange(S)[:, None]


def used_as_running_statistics():
    mask = torch.zeros(S, L)
    F.batch_norm(torch.arange(2.0 * L).view(2, L), mask[0], torch.ones(L), training=True)
    return mask


CAUSAL, OPEN, KEPT = (False, True), (False, False), (True, False)
MASKS = {
    "compared": (lower, CAUSAL),
    "expanded": (lambda: (lower() & lower().new_ones(()))[None, None].expand(2, 1, S, L), CAUSAL),
    "added": (lambda: torch.full((S, L), -math.inf).triu(1), CAUSAL),
    "all true": (lambda: torch.ones(1, L, dtype=torch.bool), OPEN),
    "all zero": (lambda: torch.zeros(S, L), OPEN),
    "shifted": (lambda: torch.ones(S, L).tril(L - S).bool(), KEPT),
    "finite": (lambda: torch.full((S, L), -3.0).triu(1), KEPT),
    "one row": (lambda: lower()[:1], KEPT),
    "in one batch": (lambda: lower() | (torch.arange(2) > 0).view(2, 1, 1, 1), KEPT),
    "changed through a view": (changed_through_a_view, KEPT),
    "used as running statistics": (used_as_running_statistics, KEPT),
    "assigned to": (assigned_to, KEPT),
    "changed at its source": (changed_at_its_source, KEPT),
}


def compiled_and_calls(function, **options):
    """The calls are listed as whether each has a mask, and its `is_causal`."""
    found = []

    def backend(module, _):
        claim_attention(module.graph, None)
        module.recompile()
        ops = torch.ops.pypto.attention.default, torch.ops.pypto._attention_forward.default
        nodes = [node for node in module.graph.nodes if node.target in ops]
        found.extend((node.args[3] is not None, node.args[4]) for node in nodes)
        return module

    torch.compiler.reset()
    return torch.compile(function, backend=backend, fullgraph=True, **options), found


def qkv(queries=S):
    return [randn(2, 3, length, 24) for length in (queries, L, L)]


@pytest.mark.parametrize("name", MASKS)
def test_a_constant_mask(name):
    make_mask, expected = MASKS[name]

    def function(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, make_mask())

    compiled, found = compiled_and_calls(function)
    args = qkv()

    def reference(q, k, v):
        mask = make_mask()  # the fp64 run takes it in its own dtype
        return F.scaled_dot_product_attention(
            q, k, v, mask if mask.dtype is torch.bool else mask.to(q.dtype)
        )

    assert_same_results(compiled(*args), reference, *args)
    assert found == [expected]


def band(queries, lowest, highest):
    return torch.ones(queries, L, dtype=torch.bool).triu(lowest).tril(highest)


@pytest.mark.parametrize("is_added", [True, False])
@pytest.mark.parametrize(
    ("queries", "lowest", "highest", "expected"),
    [
        (L, -20, 0, (True, 20, -1)),
        (L, -7, 9, (False, 7, 9)),
        (S, L - S - 30, L - S, (False, 30, 0)),
        (1, L - 31, L, (False, 30, -1)),
        (S, 5, 20, None),  # which lies wholly before the queries
        (L, -100, 100, None),  # which hides too little
    ],
)
def test_a_window_keeps_the_nans_that_its_mask_gives(queries, lowest, highest, expected, is_added):
    def function(q, k, v):
        mask = band(queries, lowest, highest)
        if is_added:
            return (q @ k.mT + torch.where(mask, 0.0, -math.inf)).softmax(-1) @ v
        return (q @ k.mT).masked_fill(~mask, -math.inf).softmax(-1) @ v

    found = []

    def backend(module, _):
        claim_attention(module.graph, None)
        module.recompile()
        op = torch.ops.pypto._general_attention_forward.default
        found.extend((x.args[4], *x.args[6:8]) for x in module.graph.nodes if x.target is op)
        return module

    q, k, v = qkv(queries)
    v[0, 0, 3, 1], v[0, 1, L - 1, 2], k[1, 0, 3, 1] = math.inf, math.nan, math.nan
    ours = torch.compile(function, backend=backend, fullgraph=True)(q, k, v)
    torch.testing.assert_close(ours, function(q, k, v), equal_nan=True)
    assert found == [expected] * bool(expected)


def test_training_keeps_a_causal_mask():
    def function(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, lower())

    compiled, found = compiled_and_calls(function)
    args = qkv()
    assert_same_results(with_gradients(compiled)(*args), with_gradients(function), *args)
    assert found == [KEPT]


def test_attention_that_is_written_out():
    def function(q, k, v):
        return (q @ k.mT).masked_fill(~lower(), -math.inf).softmax(-1) @ v

    compiled, found = compiled_and_calls(function)
    args = qkv()
    assert_same_results(compiled(*args), function, *args)
    assert found == [CAUSAL]


def test_an_input_or_a_dynamic_size_keeps_the_mask():
    def given(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, mask & lower())

    def sized(q, k, v):
        mask = torch.ones(q.size(2), L, dtype=torch.bool).tril()
        return F.scaled_dot_product_attention(q, k, v, mask)

    for function, args in ((given, [*qkv(), lower()]), (sized, qkv())):
        compiled, found = compiled_and_calls(function, dynamic=function is sized)
        assert_same_results(compiled(*args), function, *args)
        assert found == [KEPT]
