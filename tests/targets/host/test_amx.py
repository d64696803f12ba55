"""Products of the sizes that AMX takes, and the values that its bf16 pieces cannot stand for.

On a CPU without AMX the same results are due.
"""

import itertools
import math

import pytest
import torch
from support import assert_matches_eager, poisoned
from targets.host.test_products import make_kernel

import pypto_ops.language as pl

pytestmark = pytest.mark.usefixtures("poisoned_allocations")
ops = torch.ops.pypto
INF = math.inf


def layouts(a, b):
    return itertools.product(*((x, x.t().contiguous().t()) for x in (a, b)))


def both_ways(a, b):
    """The product as it is stored by the cube core, and as it is halved for the vector cores."""
    for x, y in layouts(a, b):
        yield ops.matmul(x, y)
        yield ops.linear(x, y.t(), a.new_zeros(b.size(1)))


def assert_right(ours, a, b):
    """Each element is as close as sums in fp32 can be, however small it is beside the others."""
    exact, bound = a.double() @ b.double(), 1e-6 * a.double().abs() @ b.double().abs()
    is_finite = exact.float().isfinite()
    torch.testing.assert_close(ours[~is_finite], exact.float()[~is_finite], equal_nan=True)
    assert ((ours - exact).abs() <= bound)[is_finite].all()


# Half strips, a split inside a square, several passes along K, and a last chunk of one element.
@pytest.mark.parametrize("shape", [(48, 64, 80), (197, 97, 208), (33, 1100, 47), (256, 3105, 256)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_whole_numbers_multiply_exactly(shape, dtype):
    m, k, n = shape
    a, b = torch.randint(-9, 10, (m, k)).to(dtype), torch.randint(-9, 10, (k, n)).to(dtype)
    exact = (a.double() @ b.double()).to(dtype)
    for ours in both_ways(a, b):
        assert torch.equal(ours, exact)


def test_int8_in_several_passes():
    a, b = (torch.randint(-128, 128, shape).char() for shape in [(99, 7000), (7000, 250)])
    exact, one = (a.double() @ b.double()).float(), torch.ones(())
    for x, y in layouts(a, b):
        assert torch.equal(ops.quant_matmul(x, y, one, one, None, torch.float32), exact)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_product_with_the_identity_loses_no_bit(dtype):
    x, identity = torch.randn(96, 96).to(dtype), torch.eye(96, dtype=dtype)
    for ours in [*both_ways(x, identity), *both_ways(identity, x)]:
        assert torch.equal(ours, x)


@pytest.mark.parametrize("depth", [32, 500, 9000])
@pytest.mark.parametrize("draw", [torch.randn, torch.rand])
def test_fp32_matches_eager(depth, draw):
    a, b = draw(70, depth), draw(depth, 64)
    assert_matches_eager(ops.matmul(a, b), a @ b, a.double() @ b.double())


@pytest.mark.parametrize("value", [INF, -INF, math.nan, torch.finfo(torch.float32).max])
@pytest.mark.parametrize("depth", [40, 1100])
def test_a_value_too_large_for_pieces(value, depth):
    a, b = torch.rand(100, depth) / 2, torch.full((depth, 96), 0.5)
    a[70, -1] = value
    for x, y in [(a, b), (b.t(), a.t())]:
        for ours in both_ways(x, y):
            assert_right(ours, x, y)


def test_an_infinity_in_fp16():
    a, b = torch.ones(50, 40).half(), torch.ones(40, 32).half()
    a[40, 3] = INF
    for ours in both_ways(a, b):
        assert torch.equal(ours, (a.double() @ b.double()).half())


@pytest.mark.parametrize("scales", [(1e-42, 1e20), (1e-35, 1e10), (1e-18, 1e-18), (1e25, 1e25)])
def test_a_row_far_from_the_others_in_size(scales):
    a, b = torch.rand(100, 64) + 1, (torch.rand(64, 96) + 1) * scales[1]
    a[70] *= scales[0]
    for ours in both_ways(a, b):
        assert_right(ours, a, b)


@pytest.mark.usefixtures("host_target")
def test_rows_before_an_infinity_are_added_to_the_accumulator_once():
    a, b = torch.randint(1, 9, (96, 200)).float(), torch.randint(1, 9, (200, 80)).float()
    a[70, 100] = INF
    out = poisoned(96, 80)
    make_kernel(pl.DT_FP32, pl.DT_FP32, 0, 0)(a, b, torch.zeros(1, 80), out, 200)
    assert torch.equal(out.double(), a.double() @ b.double())


def test_an_operand_is_not_remembered_from_the_last_launch():
    q, k, v = torch.randn(3, 1, 1, 128, 64)
    k, v = k.repeat(1, 1, 3, 1), v.repeat(1, 1, 3, 1)
    for _ in range(3):
        q.normal_()
        sdpa = torch.nn.functional.scaled_dot_product_attention
        exact = sdpa(q.double(), k.double(), v.double())
        assert_matches_eager(ops.attention(q, k, v), sdpa(q, k, v), exact)


def test_pytorchs_own_products_run_between_ours():
    a, b = torch.randint(-1, 2, (2, 64, 64)).bfloat16()
    exact = (a.double() @ b.double()).bfloat16()
    for rows in (5, 64, 5):
        assert torch.equal(a[:rows] @ b, exact[:rows])
        assert torch.equal(ops.matmul(a, b), exact)
