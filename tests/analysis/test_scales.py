"""Mistakes with scales, each beside its mended twin."""

import pytest
import torch
from catalog.cube_examples import E4M3, E8M0, I8, I64, column_scales, product, words_of
from catalog.examples import F16, F32, I32, Space, loaded, one, ring, small_integers
from support import poisoned

import pypto_ops
import pypto_ops.language as pl


@pytest.fixture(autouse=True)
def simulated():
    with pypto_ops.target("sim"), pypto_ops.findings("raise"):
        yield


@pl.jit
def quantizes(
    a: pl.Tensor[[32, 64], F16],
    b: pl.Tensor[[64, 32], F16],
    words: pl.Tensor[[1, 32], I64],
    out: pl.Tensor[[32, 32], I8],
):
    with pl.section_cube():
        pl.store(out, product(a, b, F16, F16), [0, 0], scale=column_scales(words))


def test_int8_needs_bit_46():
    a, b, words = small_integers(32, 64), small_integers(64, 32), words_of(torch.ones(1, 32))
    quantizes(a, b, words, out := poisoned(32, 32, dtype=torch.int8))
    assert torch.equal(out, (a @ b).clamp(-128, 127).char())
    words[0, 7] ^= 1 << 46
    with pytest.raises(pypto_ops.SanitizerError, match="column 7 lacks bit 46") as caught:
        quantizes(a, b, words, out)
    assert caught.value.kind == "layout"
    assert "scale=column_scales(words)" in str(caught.value)


def mx_kernel(second_address, fixed_slot=None):
    @pl.jit
    def kernel(
        x: pl.Tensor[[64, 64], E4M3],
        scales: pl.Tensor[[64, 1, 2], E8M0],
        out: pl.Tensor[[64, 64], F32],
        chosen: I32,
    ):
        slot = chosen if fixed_slot is None else fixed_slot
        with pl.section_cube():
            x_l1 = loaded(one([64, 64], E4M3, 0, 0, Space.Mat), x, [64, 64], [0, 0])
            rows_l1 = one([64, 2], E8M0, 0x1000, 1, Space.Mat, pl.ZZ)
            cols_l1 = one([2, 64], E8M0, 0x2000, 2, Space.Mat, pl.NN)
            pl.load(rows_l1, scales, [0, 0, 0])
            pl.load(cols_l1, scales, [0, 0, 0], order=[1, 0])
            left = ring([64, 64], E4M3, [0, 0x8000], [3, 4], Space.Left)[slot]
            rows = ring([64, 2], E8M0, [0, second_address], [5, 6], Space.ScaleLeft)[slot]
            right = one([64, 64], E4M3, 0, 7, Space.Right)
            cols = one([2, 64], E8M0, 0, 8, Space.ScaleRight)
            pl.move(left, x_l1)
            pl.move(right, x_l1)
            pl.move(rows, rows_l1)
            pl.move(cols, cols_l1)
            sums = one([64, 64], F32, 0, 9, Space.Acc)
            pl.matmul_mx(sums, left, right, rows, cols)
            pl.store(out, sums, [0, 0])

    return kernel


def test_mx_scales_lie_at_their_operands_address_over_16():
    x, out = small_integers(64, 64).float(), poisoned(64, 64)
    args = (x.to(torch.float8_e4m3fn), torch.full((64, 1, 2), 128).byte(), out, 1)
    mx_kernel(0x800)(*args)
    assert torch.equal(out, 4 * x @ x)
    with pytest.raises(pypto_ops.SanitizerError, match=r"at 0x80, but the cube reads.* at 0x800"):
        mx_kernel(0x80)(*args)
    with pytest.raises(pypto_ops.CompileError, match=r"at 0x80, but the cube reads.* from 0x800"):
        mx_kernel(0x80, fixed_slot=1)(*args)
