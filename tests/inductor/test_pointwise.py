"""Each pointwise op by itself, and random chains of them, as vector kernels."""

import math
import random

import pytest
import torch
from support import check_op, randn
from torch.fx.experimental.proxy_tensor import make_fx

import pypto_ops
from pypto_ops.inductor.fusion.fuse import fuse_products_and_pointwise
from pypto_ops.inductor.report import Explanation

pytestmark = pytest.mark.usefixtures("each_device")
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.625, 1e-30, -1e-30, 100.0, -100.0, 3e38, -3e38]
SPECIAL += [math.inf, -math.inf, math.nan]


def fused(function, *args):
    """Skips Dynamo and autograd, which take far longer than the pass."""
    module, report = make_fx(function, tracing_mode="fake")(*args), Explanation()
    module.graph.eliminate_dead_code()
    fuse_products_and_pointwise(module.graph, report)
    module.graph.lint()
    module.recompile()
    return module, report


def one_kernel(function, *args):
    module, report = fused(function, *args)
    assert (len(report.kernels), report.skipped) == (1, [])
    return module


UNARY = {
    **{name: getattr(torch, name) for name in ("exp", "expm1", "sigmoid", "tanh", "erf")},
    **{name: getattr(torch, name) for name in ("log", "log1p", "sqrt", "rsqrt", "reciprocal")},
    **{name: getattr(torch, name) for name in ("neg", "abs", "relu", "sign")},
    "cube": lambda x: x**3,
    "inverse square": lambda x: x**-2,
    "scalar first": lambda x: 3 - x,
    "clamp": lambda x: x.clamp(-0.5, 2),
}


@pytest.mark.parametrize("name", UNARY)
def test_within_a_few_units_in_the_last_place(name):
    """Element by element, and from tiny arguments to huge ones, where a norm would see nothing."""
    spread = torch.logspace(-12, 1.9, 3000)
    x = torch.cat([spread, -spread, torch.linspace(-5, 5, 4001), torch.tensor(SPECIAL)])
    ours, exact = one_kernel(UNARY[name], x)(x), UNARY[name](x.double())
    tiny = torch.finfo(torch.float32).tiny
    torch.testing.assert_close(ours, exact.float(), rtol=3 * 2**-23, atol=tiny, equal_nan=True)


@pytest.mark.parametrize("name", ["sigmoid", "tanh", "erf"])
def test_helper_functions_match_eager(name):
    x = randn(10000) * 2
    check_op(one_kernel(UNARY[name], x), UNARY[name], x)


@pytest.mark.cpu_only
def test_sine_and_cosine_of_any_angle():
    def function(x):
        return (angle := x * 2).sin(), angle.cos()

    huge, zeros = torch.logspace(-30, 38, 9000), torch.arange(3000).double() * math.pi / 4
    x = torch.cat([huge, -huge, zeros.float(), torch.tensor(SPECIAL)])
    module = one_kernel(function, x)
    for ours, exact in zip(module(x), function((x * 2).double() / 2), strict=True):
        torch.testing.assert_close(ours, exact.float(), rtol=3 * 2**-23, atol=0, equal_nan=True)
    x = randn(len(x)) * 100
    check_op(lambda x: torch.stack(module(x)), lambda x: torch.stack(function(x)), x)


EXACT = {
    "lerp": lambda x, y: torch.lerp(x.clamp(-1, 1), y.clamp(-1, 1), 1.0) * 0.5,
    "xlogy": lambda x, y: torch.xlogy(x, y.sign()),
    "maximum": torch.maximum,
    "clamp": lambda x, y: x.clamp(max=y),
    "comparisons": lambda x, y: (lambda s: (s == y, s != y, s < y, s <= y, s > y, s >= 1))(-x),
    "logic": lambda x, y: (x.isnan() | (y > 0)) & ~x.bool(),
    "where": lambda x, y: torch.where(x > y, 2.0, x) / y,
    "alpha": lambda x, y: torch.rsub(torch.sub(x, y, alpha=2), y, alpha=-1),
    "huge constant": lambda x, y: torch.maximum(x * 1e300, y),
}


@pytest.mark.parametrize("name", EXACT)
def test_special_values(name):
    x, y = torch.cartesian_prod(*[torch.tensor(SPECIAL[:9] + SPECIAL[-3:])] * 2).t().contiguous()
    ours = one_kernel(EXACT[name], x, y)(x, y)
    torch.testing.assert_close(ours, EXACT[name](x, y), rtol=0, atol=0, equal_nan=True)


ODD = {
    "two results": lambda x: torch.frexp(x + 1),
    "only literals": lambda x: (torch.full((), 2.0) * 3 + 1, x * 2),
    "integers": lambda x: (x * 2).long() + 1,
    "no elements": lambda x: x[:0] * 2 + 1,
}


@pytest.mark.parametrize("name", ODD)
def test_odd_neighbours(name):
    x = randn(5, 7)
    torch.testing.assert_close(fused(ODD[name], x)[0](x), ODD[name](x))


STEPS = [
    lambda x, y: x + y,
    lambda x, y: x.tanh() * y,
    lambda x, y: 1 - x.erf(),
    lambda x, y: torch.maximum(x, y),
    lambda x, y: torch.where(x > x, x, y.sigmoid()),
    lambda x, y: (x.view(-1) / 2).view(x.shape),
    lambda x, y: x.flip(0),  # no kernel takes it
    lambda x, y: (x @ y) / 20,
    lambda x, y: x - y[0],
    lambda x, y: x.clone(),
]


@pytest.mark.parametrize(
    "seed", [*range(2), *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 12))]
)
@pytest.mark.cpu_only
def test_random_graphs_on_sim(seed):
    def function(*inputs):
        rng, values = random.Random(seed), list(inputs)
        for _ in range(14):
            values.append(rng.choice(STEPS)(rng.choice(values[-3:]), rng.choice(values)))
        return [values[-1], *rng.sample(values[3:], 3)]

    args = [randn(37, 37) for _ in range(3)]
    module, report = fused(function, *args)
    with pypto_ops.target("sim"):
        torch.testing.assert_close(module(*args), function(*args))
    assert report.kernels
