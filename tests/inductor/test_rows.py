"""Reductions along rows, and per-row values, in generated kernels."""

import math
import random

import pytest
import torch
from catalog import graphs
from inductor.harness import assert_same_results, profiled, with_gradients
from inductor.test_pointwise import fused, one_kernel
from support import randn, slow

import pypto_ops

pytestmark = pytest.mark.usefixtures("each_device", "poisoned_allocations")


def layer_norm(x, y, weight):
    centered = (total := x + y) - total.mean(-1, keepdim=True)
    rstd = (centered.square().mean(-1, keepdim=True) + 1e-5).rsqrt()
    return centered * rstd * weight, total, rstd


def log_softmax(x, y, weight):
    shifted = x - x.amax(-1, keepdim=True)
    return shifted - shifted.exp().sum(-1, keepdim=True).log()


def cosine(x, y, weight):
    return (x * y).sum(-1) / ((x * x).sum(-1) * (y * y).sum(-1)).sqrt()


def min_max(x, y, weight):
    doubled = x * 2
    low = doubled.amin(-1).unsqueeze(-1)
    return (doubled - low) / (doubled.amax(-1, keepdim=True) - low).expand_as(x)


def operands(shape, dtype=torch.float32):
    return randn(*shape, dtype=dtype), randn(*shape, dtype=dtype), randn(shape[-1], dtype=dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, slow(torch.float32)], ids=str)
@pytest.mark.parametrize(
    "shape", [(3, 67, 45), (9, 4099), slow((300, 2)), slow((9, 70001))], ids=str
)
@pytest.mark.parametrize("function", [layer_norm, log_softmax, min_max])
def test_each_is_one_kernel_that_matches_eager(function, shape, dtype):
    args = operands(shape, dtype)
    assert_same_results(one_kernel(function, *args)(*args), function, *args)


@pytest.mark.cpu_only
@pytest.mark.parametrize("shape", [(3, 67, 45), (9, 4099)], ids=str)
@pytest.mark.parametrize("function", [layer_norm, slow(cosine), slow(min_max)])
def test_clean_under_sim(function, shape):
    args = operands(shape, torch.bfloat16)
    with pypto_ops.target("sim"), pypto_ops.findings("raise"):
        ours = fused(function, *args)[0](*args)
    assert_same_results(ours, function, *args)


@pytest.mark.parametrize("width", [5, 4099])
@pytest.mark.parametrize("name", ["sum", "mean", "amax", "amin"])
def test_special_values(name, width):
    def function(x):
        return getattr(x, name)(-1)

    x = torch.randint(1, 9, (7, width)).float()
    x[0], x[1], x[2] = -math.inf, math.inf, -x[2]
    x[3, 0] = x[4, -1] = math.nan
    x[5, 0], x[5, -1] = math.inf, -math.inf
    torch.testing.assert_close(one_kernel(function, x)(x), function(x), equal_nan=True)


def test_per_row_inputs_are_read_where_they_are():
    def function(x, scale, keep):
        return torch.where(keep, x * scale, scale.expand_as(x))

    args = randn(2, 70, 33), randn(2, 70, 1).half(), randn(2, 70, 1) > 0
    (module := one_kernel(function, *args))(*args)
    ours, calls = profiled(module, *args)
    assert torch.equal(ours, function(*args)) and not calls["aten::copy_"]


# The tensor is square, so that a value which has lost its last axis still broadcasts.
NEAR_MISSES = {
    "down the columns": lambda x: (y := x * 2) - y.sum(-1),
    "against its own kind": lambda x: (y := x * 2).sum(-1) + y.amax(-1, keepdim=True),
    "with another tensor": lambda x: x.sum(-1) + x[0],
    "expanded down the columns": lambda x: x.sum(-1).expand(x.shape) + 1,
    "unsqueezed in front": lambda x: (y := x * 2) - y.sum(-1).unsqueeze(0),
    "twice": lambda x: x.sum(-1).sum(-1) * 2,
    "another axis": lambda x: (x * 2).sum(0) + 1,
    "all axes": lambda x: (x * 2).sum(dim=[], keepdim=True) + 1,
    "transposed": lambda x: (y := x.t() * 2) - y.mean(-1, keepdim=True),
    "shorter rows": lambda x: (y := (x * 2).view(-1, 4)) - y.mean(-1, keepdim=True),
    "reshaped after": lambda x: (x - x.mean(-1, keepdim=True)).view(-1, 4) * x.view(-1, 4)[0],
    "regrouped": lambda x: (x - x.mean(-1, keepdim=True)).view(2, 6, 12) * x[:6, :1],
    "larger": lambda x: x.sum(-1, keepdim=True) * x.view(2, 1, -1),
    "bool": lambda x: (x > 0).amax(-1) & (x > 1).sum(-1).bool(),
    "narrowed first": lambda x: (x * 1001).sum(-1, dtype=torch.bfloat16),
    "after a product": lambda x: (y := x @ x) - y.mean(-1, keepdim=True),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses(name):
    x = torch.randint(-9, 9, (12, 12)).float()
    ours, eager = fused(NEAR_MISSES[name], x)[0](x), NEAR_MISSES[name](x)
    torch.testing.assert_close(ours, eager, check_stride=True)


STEPS = [
    *[lambda x, y: x + y, lambda x, y: x.tanh() * y, lambda x, y: y - x.erf()],
    *[lambda x, y: torch.maximum(x, y), lambda x, y: torch.where(x > 9, 1.0, y.sigmoid())],
    *[lambda x, y: x.mean(-1, keepdim=True), lambda x, y: x.amax(-1).unsqueeze(-1)],
    *[lambda x, y: x.sum(-1, keepdim=True) / 4099, lambda x, y: x / (y.abs() + 1)],
    lambda x, y: x.flip(0),  # no kernel takes it
]


@pytest.mark.cpu_only
@pytest.mark.parametrize("seed", [0, 1, *map(slow, range(2, 24))])
def test_random_graphs_on_sim(seed):
    def function(*inputs):
        rng, values = random.Random(seed), list(inputs)
        for _ in range(14):
            values.append(rng.choice(STEPS)(rng.choice(values[-3:]), rng.choice(values)))
        return [values[-1], *rng.sample(values[3:], 3)]

    shape = (3, 4099) if seed % 2 else (70, 37)
    args = [randn(shape[0], 1), randn(*shape), randn(*shape)]
    module, report = fused(function, *args)
    with pypto_ops.target("sim"), pypto_ops.findings("raise"):
        torch.testing.assert_close(module(*args), function(*args))
    assert report.kernels


@pytest.mark.cpu_only
def test_a_norm_that_no_pattern_knows_leaves_no_row_reduction_in_training():
    def function(x, y):
        return layer_norm(x, y, 2.0)[0]

    args = operands((5, 9, 40))[:2]
    compiled = with_gradients(graphs.compiled(function))
    compiled(*args)
    ours, calls = profiled(compiled, *args)
    assert_same_results(ours, with_gradients(function), *args)
    assert not calls["aten::sum"] and not calls["aten::mean"], calls
