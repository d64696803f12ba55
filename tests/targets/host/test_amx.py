"""Products of the sizes that AMX takes, and the values that its bf16 pieces cannot stand for.

On a CPU without AMX the same results are due.
"""

import itertools
import math

import pytest
import torch
from support import assert_matches_eager, poisoned, threads
from targets.host.test_products import fetch, make_kernel
from targets.host.tiles import tile

import pypto_ops.language as pl
from pypto_ops.runtime.torch_dtypes import FROM_TORCH
from pypto_ops.targets.host.toolchain import uses_amx

pytestmark = pytest.mark.usefixtures("poisoned_allocations")
ops = torch.ops.pypto
INF = math.inf


@pytest.fixture(autouse=True)
def two_threads():
    """More threads would get smaller tiles, which are left to vectors."""
    with threads(2):
        yield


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
@pytest.mark.parametrize(
    "shape", [(112, 160, 176), (197, 97, 208), (67, 1100, 143), (256, 3105, 256)]
)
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
    x, identity = torch.randn(192, 192).to(dtype), torch.eye(192, dtype=dtype)
    for ours in [*both_ways(x, identity), *both_ways(identity, x)]:
        assert torch.equal(ours, x)


@pytest.mark.parametrize("depth", [96, 768, 9000])
@pytest.mark.parametrize("draw", [torch.randn, torch.rand])
@pytest.mark.parametrize("density", [1, 0.02])
def test_fp32_matches_eager(depth, draw, density):
    a, b = draw(150, depth) * (torch.rand(150, depth) < density), draw(depth, 192)
    assert_matches_eager(ops.matmul(a, b), a @ b, a.double() @ b.double())


@pytest.mark.parametrize("value", [INF, -INF, math.nan, torch.finfo(torch.float32).max])
@pytest.mark.parametrize(("depth", "column"), [(90, -1), (1100, 0), (1100, -1)])
def test_a_value_too_large_for_pieces(value, depth, column):
    a, b = torch.rand(200, depth) / 2, torch.full((depth, 192), 0.5)
    a[70, column] = value
    for x, y in [(a, b), (b.t(), a.t())]:
        for ours in both_ways(x, y):
            assert_right(ours, x, y)


def test_an_infinity_in_fp16():
    a, b = torch.ones(100, 70).half(), torch.ones(70, 96).half()
    a[40, 3] = INF
    for ours in both_ways(a, b):
        assert torch.equal(ours, (a.double() @ b.double()).half())


@pytest.mark.parametrize("scales", [(1e-42, 1e20), (1e-35, 1e10), (1e-18, 1e-18), (1e25, 1e25)])
def test_a_row_far_from_the_others_in_size(scales):
    a, b = torch.rand(200, 64) + 1, (torch.rand(64, 192) + 1) * scales[1]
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


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("addend", [None, "bias", "product"])
def test_sums_that_are_stored_as_bf16(dtype, addend):
    kind, S = FROM_TORCH[dtype], pl.MemorySpace
    Operand, Row = pl.Tensor[[96, 96], kind], pl.Tensor[[1, 96], pl.DT_FP32]

    @pl.jit()
    def kernel(a: Operand, b: Operand, bias: Row, out: pl.Tensor[[96, 96], pl.DT_BF16]):
        left = tile(S.Left, 0, [96, 96], kind, 0, compact=1)
        right = tile(S.Right, 1, [96, 96], kind, 0, compact=1)
        sums = tile(S.Acc, 2, [96, 96], pl.DT_FP32, 0, compact=1)
        row = tile(S.Bias, 3, [1, 96], pl.DT_FP32, 0, compact=1)
        a_l1 = tile(S.Mat, 4, [96, 96], kind, 0, compact=1)
        b_l1 = tile(S.Mat, 5, [96, 96], kind, 0x10000, compact=1)
        bias_l1 = tile(S.Mat, 6, [1, 96], pl.DT_FP32, 0x20000, compact=1)
        with pl.section_cube():
            fetch(left, a_l1, a, False, 0, 0, [96, 96])
            fetch(right, b_l1, b, False, 0, 0, [96, 96])
            fetch(row, bias_l1, bias, False, 0, 0, [1, 96])
            if addend == "bias":
                pl.matmul(sums, left, right, row)
            else:
                pl.matmul(sums, left, right)
            if addend == "product":
                pl.matmul_acc(sums, sums, left, right)
            pl.store(out, sums, [0, 0])

    a, b, bias = (torch.randint(1, 9, (rows, 96)).double() for rows in (96, 96, 1))
    a[40, 5] = INF
    exact = a @ b + {None: 0, "bias": bias, "product": a @ b}[addend]
    kernel(a.to(dtype), b.to(dtype), bias.float(), out := poisoned(96, 96, dtype=torch.bfloat16))
    assert torch.equal(out, exact.bfloat16())


@pytest.mark.skipif(not uses_amx(pl.DT_FP32), reason="needs AMX")
def test_small_pieces_are_summed_apart():
    """One chain of fp32 sums would lose each 2^-20 beside the 64, so this shows that AMX ran."""
    a, b = torch.full((256, 64), 1 + 2.0**-20), torch.ones(64, 256)
    a[:, 0] = 64
    exact = a.double() @ b.double()
    assert torch.equal(ops.matmul(a, b), exact.float())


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
