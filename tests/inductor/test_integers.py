"""Integers in generated kernels, which must be exact, and tensors that are made from no other."""

import pytest
import torch
from inductor.test_pointwise import fused, one_kernel
from support import randn, slow

import pypto_ops
from pypto_ops.generate.spec import DTYPES, Input, Output, Spec

pytestmark = pytest.mark.usefixtures("poisoned_allocations")


def pairs(dtype):
    """Every pair of the values at which a carry, a sign or fp32's precision could go wrong."""
    edges = [
        sign * 2**bits + off
        for bits in (0, 24, 31, 32, 53, 63)
        for sign in (1, -1)
        for off in (-1, 0, 1)
    ]
    limits = torch.iinfo(dtype)
    values = torch.tensor([x for x in edges if limits.min <= x <= limits.max], dtype=dtype)
    values = torch.cat([values, torch.randint(limits.min, limits.max, (9,), dtype=dtype)])
    return [x.contiguous() for x in torch.meshgrid(values, values, indexing="ij")]


def assert_same(ours, eager):
    torch.testing.assert_close(ours, eager, rtol=0, atol=0, check_stride=True)


def arithmetic(x, y):
    z = x * y - 3
    return z, torch.add(-z, y, alpha=-7), z.abs(), (z | y) ^ (~x & 0xFF00), (2 - z) ** 3


def choices(x, y):
    z = x + 1
    ordered = torch.maximum(z, y), torch.minimum(z, y), z.clamp(-5, 2**31 - 1)
    return *ordered, torch.where(z < y, z, 7), z.masked_fill(z == y, -1)


def comparisons(x, y):
    z = x + 1
    return z == y, z != y, z < y, z <= y, z > y, z >= y, z > 2**24, z < 0.5


def casts(x, y):
    z = x - y
    return z.int().long() + 1, z.float(), z.bfloat16(), z.bool(), (z > 0).long() + y, z / 4


@pytest.mark.parametrize(
    "function, dtype",
    [
        *[(arithmetic, torch.int64), (choices, torch.int64)],
        *[slow(comparisons, torch.int64), slow(casts, torch.int64)],
        *[slow(arithmetic, torch.int32), slow(choices, torch.int32)],
    ],
)
def test_exact_for_every_value(function, dtype):
    x, y = pairs(dtype)
    module, report = fused(function, x, y)
    with pypto_ops.target("sim"), pypto_ops.findings("raise"):
        assert_same(module(x, y), function(x, y))
    assert not report.skipped and left(module) == []


def left(module):
    """The ATen ops that still compute."""
    ops = (node.target for node in module.graph.nodes)
    ops = (x for x in ops if getattr(x, "namespace", "") == "aten" and not x.is_view)
    return [str(x) for x in ops if not str(x).startswith(("aten.empty", "aten.sym_size"))]


@pytest.mark.slow
def test_reals_are_truncated_and_int32_wraps():
    def function(x, wide):
        whole = (x * 2).int()
        return (x * 2**20).long(), (whole * whole + wide) < 5

    x, wide = randn(70) * 1e6, torch.tensor(2**40 + 3)
    module, _ = fused(function, x, wide)
    assert_same(module(x, wide), function(x, wide))
    assert left(module) == []


def test_a_length_with_no_axes():
    length = torch.tensor(2**53)
    assert_same(one_kernel(lambda x: x + 1, length)(length), length + 1)


@pytest.mark.parametrize("dtype", ["int64", slow("int32"), slow("bool")])
def test_a_copy(dtype):
    x = pairs(torch.int64)[1].to(DTYPES[dtype])
    spec = Spec(None, (Input(dtype, 0),), (), (), (Output("x0", dtype, 0),))
    assert_same(torch.ops.pypto.fused([x], [], spec.to_text()), [x])


def causal_mask(padding, past):
    queries = torch.arange(67) + past
    keys = torch.arange(padding.size(-1))[None, None]
    is_seen = padding.new_ones((), dtype=torch.bool) & (keys <= queries[None, :, None])
    return torch.where(is_seen & (padding[:, None] != 0), torch.zeros(()), -torch.inf)


@pytest.mark.parametrize("length", [21, slow(4500)])
def test_a_mask_is_built_in_kernels(length):
    args = torch.randint(0, 2, (2, length)), torch.tensor(length - 70)
    module, _ = fused(causal_mask, *args)
    with pypto_ops.target("sim"), pypto_ops.findings("raise"):
        assert_same(module(*args), causal_mask(*args))
    assert left(module) == []


FACTORIES = {
    "larger than the rest": lambda x: x[0] + torch.full((5, 7), 2),
    "alone": lambda x: (torch.zeros_like(x.t()), x.new_full((3,), 2**40, dtype=torch.int64)),
    "counting down": lambda x: x * torch.arange(9, -5, -2),
    "down the columns": lambda x: x[:, :5] * torch.arange(5)[:, None],
    "of one element": lambda x: x + torch.arange(3, 4, dtype=torch.float32),
    "empty": lambda x: torch.arange(0) + 1,
}


@pytest.mark.parametrize("name", [*list(FACTORIES)[:1], *map(slow, list(FACTORIES)[1:])])
def test_factories(name):
    x = randn(5, 7)
    module, _ = fused(FACTORIES[name], x)
    assert_same(module(x), FACTORIES[name](x))
    assert left(module) == []


LEFT = {
    "no aten.remainder": lambda x: x % 3,
    "does not hold the scalar": lambda x: x < 2**40,
    "only in whole numbers": lambda x: torch.arange(0, 1, 0.3),
    "int16": lambda x: x.short() + 1,
}


@pytest.mark.parametrize("reason", LEFT)
def test_what_cannot_be_exact_is_left(reason):
    _, report = fused(LEFT[reason], torch.ones(4, dtype=torch.int32))
    assert any(reason in text for _, text in report.skipped), report.skipped


def test_triton_is_given_no_integers():
    pytest.importorskip("triton")
    with pypto_ops.target("triton"):
        _, report = fused(lambda x: x + 1, torch.ones(4, dtype=torch.int64))
    assert not report.kernels and "on a GPU" in report.skipped[0][1]
