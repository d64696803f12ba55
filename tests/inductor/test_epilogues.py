"""Chains of pointwise ops after a product."""

import math

import pytest
import torch
from inductor.harness import check, explain_and_check
from support import FLOATS, randn
from torch.nn import functional as F

import pypto_ops

pytestmark = pytest.mark.usefixtures("each_device")
M, K, N = 37, 45, 70


def operands(dtype=torch.float32):
    return randn(2, M, K, dtype=dtype), (randn(N, K) / 4).to(dtype), randn(N, dtype=dtype)


def gpt2_gelu(x):
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))


ACTIVATIONS = {
    "gelu": F.gelu,
    "bert's gelu": lambda x: x * 0.5 * (1.0 + torch.erf(x / math.sqrt(2.0))),
    "tanh gelu": lambda x: F.gelu(x, approximate="tanh"),
    "gpt2's gelu": gpt2_gelu,
    "quick gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "silu": F.silu,
    "squared relu": lambda x: F.relu(x).square(),
    "leaky relu": lambda x: F.leaky_relu(x, 0.2),
    "elu": F.elu,
    "mish": F.mish,
    "hardswish": F.hardswish,
    "soft cap": lambda x: torch.tanh(x / 30) * 30,
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(name):
    report = explain_and_check(lambda *args: ACTIVATIONS[name](F.linear(*args)), *operands())
    assert (len(report.kernels), report.skipped) == (1, [])


@pytest.mark.parametrize("name", ["gelu", "bert's gelu"])
def test_gelu_is_recognized(name):
    report = pypto_ops.explain(lambda *args: ACTIVATIONS[name](F.linear(*args)), *operands())
    assert report.kernels[0].formula == "y0 = gelu((a @ b) + x0)"


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_gated_mlp(dtype):
    def mlp(x, gate, up, down):
        return x + F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)

    (x, gate, _), (_, up, _) = operands(dtype), operands(dtype)
    report = explain_and_check(mlp, x, gate, up, randn(K, N, dtype=dtype))
    assert (len(report.kernels), report.skipped) == (3, [])


def test_several_outputs_of_several_dtypes_and_shapes():
    def function(x, w, b):
        h = F.linear(x, w, b)
        return h, h.relu().flatten(), (h * h).to(x.dtype), h.clone(), h.view(2, M, 7, 10) + 1

    report = explain_and_check(function, *operands())
    assert (len(report.kernels), report.skipped) == (1, [])


def test_masks_come_in_and_go_out():
    def function(a, b, mask):
        h = (a @ b).masked_fill(mask, -1e9)
        return torch.where(~mask & (h > 1), h, 0.25 * h), h <= 0

    a, b, mask = randn(M, K).round(), randn(K, N).round(), randn(M, N) > 0
    ours = torch.compile(function, backend="pypto")(a, b, mask)
    torch.testing.assert_close(ours, function(a, b, mask), atol=0, rtol=0)
    assert pypto_ops.explain(function, a, b, mask).skipped == []


@pytest.mark.parametrize("dtype", FLOATS[1:])
def test_an_explicit_cast_rounds(dtype):
    def function(a, b):
        return (a @ b).to(dtype).float() * 3

    a, b = (10 * randn(M, K)).round(), (10 * randn(K, N)).round()  # so that the product is exact
    assert torch.equal(torch.compile(function, backend="pypto")(a, b), function(a, b))


def test_a_comparison_sees_the_rounded_product():
    a, b = (10 * randn(2, K, K)).round().bfloat16()
    assert torch.compile(lambda a, b, c: a @ b == c, backend="pypto")(a, b, a @ b).all()


@pytest.mark.parametrize("rows", [5, 130])
def test_inputs_that_broadcast_in_different_views(rows):
    def function(x, w, b, positions, per_head):
        h = F.linear(x, w, b) + positions
        return (torch.unflatten(h, -1, (7, 10)) * per_head).flatten(0, 1) - b[:10]

    _, w, b = operands()
    args = randn(3, rows, K), w, b, randn(rows, N), randn(7, 1)
    assert len(explain_and_check(function, *args).kernels) == 1
    check(function, *args, dynamic=True)


def test_what_feeds_the_epilogue_joins_it():
    report = explain_and_check(
        lambda a, b, g: (a @ b) * torch.sigmoid(2 * g), randn(M, K), randn(K, N), randn(M, N)
    )
    assert report.kernels[0].formula == "y0 = (a @ b) * sigmoid(x0 * c0)"


@pytest.mark.parametrize(("count", "chunk_rows"), [(2, 16), (6, 8), (14, 4)])
def test_the_chunk_shrinks_to_fit(count, chunk_rows):
    terms = [randn(300, 260) for _ in range(count)]
    report = explain_and_check(lambda a, b, *x: sum(x, a @ b), randn(300, K), randn(K, 260), *terms)
    assert f"chunk_shape({chunk_rows}, Split)" in report.kernels[0].source
    assert report.skipped == []


def test_a_chain_that_cannot_fit_is_split():
    terms = [randn(M, N) for _ in range(17)]
    report = explain_and_check(lambda a, b, *x: sum(x, a @ b), randn(M, K), randn(K, N), *terms)
    assert len(report.kernels[0].nodes) == 1 + 14
    assert len(report.skipped) == 3 and "would not fit the UB" in report.skipped[0][1]


def test_a_long_chain_is_split():
    def function(a, b):
        x = a @ b
        for i in range(70):
            x = x * 0.75 + i
        return x

    report = explain_and_check(function, randn(M, K), randn(K, N))
    assert len(report.kernels[0].nodes) == 1 + 128
    assert "at most 128 steps" in report.skipped[0][1]


def test_a_node_that_waits_for_the_kernels_result_joins_the_next():
    def function(a, b, c):
        h = a @ b
        return h * (h @ c)

    report = explain_and_check(function, randn(M, K), randn(K, N), randn(N, N))
    assert [kernel.nodes for kernel in report.kernels] == [["mm"], ["mm_1", "mul"]]


def test_a_norm_after_the_product_costs_no_second_output():
    def function(x, w, b):
        h = F.linear(x, w, b).float()
        return (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)

    x, w, b = operands(torch.bfloat16)
    report = pypto_ops.explain(function, x, w, b)
    assert report.kernels[0].formula == "y0 = (a @ b) + x0"
    assert "y0: pl.Ptr[pl.DT_BF16]" in report.kernels[0].source
    assert any("Inductor fuses norms" in reason for _, reason in report.skipped)


def test_an_op_without_a_kernel_is_named():
    report = explain_and_check(lambda a, b: torch.atan(a @ b + 1), randn(M, K), randn(K, N))
    assert report.skipped == [("atan", "kernels have no aten.atan that gives fp32")]
