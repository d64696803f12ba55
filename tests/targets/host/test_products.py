"""The matrix product on every instruction set, through each way of packing its operands."""

import pytest
import torch
from support import poisoned
from targets.host.tiles import S, tile

import pypto_ops.language as pl
from pypto_ops.runtime.torch_dtypes import FROM_TORCH

# M, K, N: dot products, edges of the register block, odd and long K, rows a page apart.
SHAPES = [
    (1, 70, 5),
    (3, 530, 1),
    (8, 33, 17),
    (9, 1, 1),
    (16, 64, 96),
    (37, 131, 83),
    (96, 1100, 7),
    (65, 530, 96),
    (77, 200, 70),
    (2, 100, 93),
    (9, 64, 1),
    (93, 201, 2),
    (45, 130, 4),
    (70, 1024, 91),
]


def fetch(target, staged, tensor, transposed, row, col, shape):
    pl.set_validshape(staged, shape)
    pl.set_validshape(target, shape)
    pl.load(
        staged,
        tensor,
        [col, row] if transposed else [row, col],
        order=[1, 0] if transposed else None,
    )
    pl.move(target, staged)


def make_kernel(dtype, wide, trans_a, trans_b):
    Operand, Wide = pl.Tensor[[pl.DYNAMIC] * 2, dtype], pl.Tensor[[pl.DYNAMIC] * 2, wide]

    @pl.jit()
    def kernel(a: Operand, b: Operand, bias: Wide, out: Wide, depth: pl.DT_INT64):
        m, n = out.shape
        a_l1 = tile(S.Mat, 0, [96, 64], dtype, 0, compact=1, layout=pl.ZN if trans_a else pl.NZ)
        b_l1 = tile(
            S.Mat, 1, [64, 96], dtype, 0x8000, compact=1, layout=pl.ZN if trans_b else pl.NZ
        )
        left = tile(S.Left, 2, [96, 64], dtype, 0, compact=1)
        right = tile(S.Right, 3, [64, 96], dtype, 0, compact=1)
        sums = tile(S.Acc, 4, [96, 96], wide, 0, compact=1)
        row = tile(S.Bias, 5, [1, 96], wide, 0, compact=1)
        with pl.section_cube():
            fetch(row, tile(S.Mat, 6, [1, 96], wide, 0x10000, compact=1), bias, False, 0, 0, [1, n])
            for k in pl.range(0, depth, 64):
                fetch(left, a_l1, a, trans_a, 0, k, [m, min(64, depth - k)])
                fetch(right, b_l1, b, trans_b, k, 0, [min(64, depth - k), n])
                if k == 0:
                    pl.matmul(sums, left, right, row)
                else:
                    pl.matmul_acc(sums, sums, left, right)
            pl.set_validshape(sums, [m, n])
            pl.store(out, sums, [0, 0])

    return kernel


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.int8])
@pytest.mark.parametrize(("trans_a", "trans_b"), [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_small_whole_numbers_multiply_exactly(dtype, trans_a, trans_b):
    wide = torch.int32 if dtype is torch.int8 else torch.float32
    kernel = make_kernel(FROM_TORCH[dtype], FROM_TORCH[wide], trans_a, trans_b)
    for m, k, n in SHAPES:
        a, b, bias = (torch.randint(-100, 100, shape) for shape in ((m, k), (k, n), (1, n)))
        stored = [
            (x.t() if t else x).contiguous().to(dtype) for x, t in ((a, trans_a), (b, trans_b))
        ]
        out = poisoned(m, n, dtype=wide)
        kernel(*stored, bias.to(wide), out, k)
        assert torch.equal(out.double(), a.double() @ b.double() + bias), (m, k, n)


@pytest.mark.usefixtures("instruction_set")
def test_int8_dot_products_do_not_saturate():
    kernel = make_kernel(pl.DT_INT8, pl.DT_INT32, 0, 1)
    extremes = torch.tensor([[-128], [127], [-1]], dtype=torch.int8).repeat(1, 203)
    out = poisoned(3, 3, dtype=torch.int32)
    kernel(extremes, extremes, torch.zeros(1, 3, dtype=torch.int32), out, 203)
    assert torch.equal(out.long(), extremes.long() @ extremes.long().t())


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize(("m", "n"), [(96, 2), (2, 96)])
def test_long_dot_products_are_summed_in_parts(m, n):
    """Chains of 512 sums are off by about 4e-7, and one chain in each of 16 lanes by 1.1e-6."""
    a, b, out = torch.randn(m, 65537), torch.randn(n, 65537), poisoned(m, n)
    make_kernel(pl.DT_FP32, pl.DT_FP32, 0, 1)(a, b, torch.zeros(1, n), out, a.size(1))
    exact = a.double() @ b.double().t()
    assert (out - exact).norm() / exact.norm() < 6e-7
