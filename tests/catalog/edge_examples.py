"""Kernels at the edges of the chip's rules. Each check holds on sim and through the a5 headers."""

import math

import torch
from support import poisoned, randn

import pypto_ops.language as pl
from catalog.cube_examples import I8, multiplied, product
from catalog.examples import (
    BF16,
    F16,
    F32,
    I32,
    Pipe,
    Space,
    Split,
    hand_over,
    loaded,
    one,
    put,
    small_integers,
    take_over,
)
from pypto_ops.language import vf
from pypto_ops.runtime.torch_dtypes import TO_TORCH


def assert_same(ours, expected, rtol=0):
    torch.testing.assert_close(ours, expected.to(ours.dtype), rtol=rtol, atol=0, equal_nan=True)


@pl.vector_function
def in_registers(t, a, b, which, dtype):
    every, x, y = vf.create_mask(dtype=dtype), vf.load_align(a), vf.load_align(b)
    result = vf.div(x, y, every)
    if which == 1:
        result = vf.exp(x, every)
    elif which == 2:
        result = vf.ln(x, every)
    elif which == 3:
        result = vf.sqrt(x, every)
    vf.store_align(t, result, every)


def check_subnormals(dtype=F32):
    @pl.jit
    def kernel(x: pl.Tensor[[2, 64], dtype], out: pl.Tensor[[11, 1, 64], dtype]):
        with pl.section_vector():
            a = loaded(one([1, 128], dtype, 0, 0), x, [1, 64], [0, 0])
            b = loaded(one([1, 128], dtype, 0x400, 1), x, [1, 64], [1, 0])
            t = one([1, 128], dtype, 0x800, 2)
            pl.set_validshape(t, [1, 64])
            for which in pl.range(4):
                in_registers(t, a, b, which, dtype)
                put(out, which, t)
            pl.div(t, a, b)
            put(out, 4, t)
            pl.exp(t, a)
            put(out, 5, t)
            pl.log(t, a)
            put(out, 6, t)
            pl.sqrt(t, a)
            put(out, 7, t)
            pl.expand_div(t, a, b, dim=1)
            put(out, 8, t)
            pl.recip(t, b)
            put(out, 9, t)
            pl.rsqrt(t, a)
            put(out, 10, t)

    info = torch.finfo(TO_TORCH[dtype])
    pairs = [(info.tiny / 2, 1 / 8), (1, info.tiny / 2), (info.tiny, 4), (3, info.max), (2, 3)]
    pairs += [(math.log(info.tiny) - 1, 1)] * (64 - len(pairs))
    x = torch.tensor(pairs, dtype=TO_TORCH[dtype]).T.contiguous()
    kernel(x, out := poisoned(11, 1, 64, dtype=x.dtype))

    def flushed(values):
        return torch.where(values.abs() < info.tiny, 0, values)

    a, b = flushed(x.double())
    expected = [a / b, a.exp(), a.log(), a.sqrt()] * 2 + [a / b, 1 / b, a.rsqrt()]
    assert_same(out[:, 0], flushed(torch.stack(expected)), rtol=2 * info.eps)


def check_subnormals_of_fp16():
    check_subnormals(F16)


@pl.jit
def scaled_halves(
    a: pl.Tensor[[32, 64], F16],
    b: pl.Tensor[[64, 32], F16],
    out: pl.Tensor[[4, 32, 32], F16],
    scale: F32,
):
    moved = one([32, 32], F16, 0, 5)
    with pl.section_cube():
        sums = product(a, b, F16, F16)
        pl.store(out, sums, [0, 0, 0], scale=scale)
        pl.store(out, sums, [1, 0, 0], scale=scale, atomic=pl.AtomicType.AtomicAdd)
        pl.move(moved, sums, scale=scale)
        pl.store(out, sums, [2, 0, 0])
        hand_over(Pipe.FIX, 0)
    with pl.section_vector():
        take_over(Pipe.MTE3, 0)
        if pl.get_subblock_idx() == 0:
            put(out, 3, moved)


def check_scaled_halves():
    a, b, out = small_integers(32, 64), small_integers(64, 32), torch.zeros(4, 32, 32).half()
    a[0, 0], a[1, 0] = math.nan, math.inf
    scaled_halves(a, b, out, 2051.9)
    sums = a.float() @ b.float()
    scaled = sums * 2050  # which is 2051.9 with 10 bits of mantissa
    saturated = scaled.nan_to_num().clamp(-65504, 65504)
    assert (saturated[2:] == 65504).any()
    assert_same(out, torch.stack([saturated, scaled, sums, saturated]))


def check_ties_in_8_bits():
    @pl.jit
    def kernel(x: pl.Tensor[[1, 64], F32], out: pl.Tensor[[2, 1, 64], F32]):
        with pl.section_vector():
            wide, t = loaded(one([1, 64], F32, 0, 0), x, [1, 64], [0, 0]), one([1, 64], F32, 256, 1)
            fp8, hf8 = one([1, 64], pl.DT_FP8E4M3FN, 512, 2), one([1, 64], pl.DT_HF8, 768, 3)
            pl.cast(fp8, wide, mode=pl.RoundMode.CAST_ROUND)
            pl.cast(t, fp8)
            put(out, 0, t)
            pl.cast(hf8, wide, mode=pl.RoundMode.CAST_RINT)
            pl.cast(t, hf8)
            put(out, 1, t)

    kernel(torch.full((1, 64), 1.0625), out := poisoned(2, 1, 64))
    assert_same(out, torch.tensor([1, 1.125]).view(2, 1, 1).expand_as(out))


def check_bf16_by_a_scalar():
    @pl.jit
    def kernel(x: pl.Tensor[[3, 131], BF16], out: pl.Tensor[[2, 3, 144], BF16]):
        with pl.section_vector():
            a = loaded(one([4, 160], BF16, 0, 0), x, [3, 131], [0, 0])
            t = one([3, 144], BF16, 0x800, 1)
            pl.expands(t, 7)
            pl.mul(t[:, :131], a, 1.5)
            put(out, 0, t)
            pl.neg(t, t)
            put(out, 1, t)

    kernel(x := randn(3, 131, dtype=torch.bfloat16), out := poisoned(2, 3, 144, dtype=x.dtype))
    expected = torch.nn.functional.pad(x * 1.5, (0, 13), value=7)
    assert_same(out, torch.stack([expected, -expected]))


def check_l1_filled_with_a_negative_byte():
    @pl.jit
    def kernel(out: pl.Tensor[[32, 32], I32]):
        with pl.section_cube():
            a, b = one([32, 64], I8, 0, 0, Space.Mat), one([64, 32], I8, 0x1000, 1, Space.Mat)
            pl.expands(a, -3)
            pl.expands(b, 2)
            pl.store(out, multiplied(a, b, I8, I8, I32), [0, 0])

    kernel(out := torch.zeros(32, 32, dtype=torch.int32))
    assert (out == -3 * 2 * 64).all()


def beside_padding(mode, rows, cols):
    """Fills a tile with 7, moves a narrowed product into it, and stores a part of it."""

    @pl.jit
    def kernel(
        a: pl.Tensor[[32, 64], F16],
        b: pl.Tensor[[64, 32], F16],
        out: pl.Tensor[[32, 32], F32],
        core: I32,
        row: I32,
        col: I32,
    ):
        moved = one([32, 32], F32, 0, 5)
        with pl.section_cube():
            sums = product(a, b, F16, F16)
            pl.set_validshape(sums, [rows, cols])
            take_over(Pipe.FIX, 1)
            pl.move(moved, sums, acc_to_vec_mode=mode)
            hand_over(Pipe.FIX, 0)
        with pl.section_vector():
            pl.expands(moved, 7)
            hand_over(Pipe.V, 1)
            take_over(Pipe.MTE3, 0)
            if pl.get_subblock_idx() == core:
                pl.store(out, moved[row:, col:], [0, 0])

    return kernel


# Each mode with a valid shape and a core, and the rows and columns that the move writes there.
PADDINGS = [
    (Split.SingleModeVec0, (32, 19), 0, (32, 24)),
    (Split.DualModeSplitM, (27, 32), 1, (14, 32)),
    (Split.DualModeSplitN, (32, 19), 1, (32, 16)),
]


def check_what_lies_past_the_rounding():
    for mode, valid, core, (rows, cols) in PADDINGS:
        args = small_integers(32, 64), small_integers(64, 32), (out := torch.zeros(32, 32))
        row, col = rows % 32, cols % 32
        beside_padding(mode, *valid)(*args, core, row, col)
        assert (out[: 32 - row, : 32 - col] == 7).all()


CHECKS = [value for name, value in dict(vars()).items() if name.startswith("check_")]
