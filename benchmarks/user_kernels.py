"""A user's softmax and RMSNorm in bf16, each written in tile ops and again in `vf`."""

from __future__ import annotations

from typing import Any

import pypto_ops.language as pl
from pypto_ops.language import vf

ROWS, COLS, LANES = 8, 1024, 64
PAIRS = COLS // (2 * LANES)
Matrix = pl.Tensor[[pl.DYNAMIC, COLS], pl.DT_BF16]
EVEN, ODD = pl.CastLayout.ZERO, pl.CastLayout.ONE


def softmax_in_tiles(out: Any, x: Any, value: Any, scratch: Any, line: Any, column: Any) -> None:
    pl.cast(value, x, mode=pl.RoundMode.CAST_NONE)
    pl.maximum(column, value, scratch, dim=0)
    pl.expand_sub(value, value, column, dim=0)
    pl.exp(value, value)
    pl.sum(column, value, scratch, dim=0)
    pl.recip(line, line)
    pl.expand_mul(value, value, column, dim=0)
    pl.cast(out, value, mode=pl.RoundMode.CAST_RINT)


def rms_norm_in_tiles(out: Any, x: Any, value: Any, scratch: Any, line: Any, column: Any) -> None:
    pl.cast(value, x, mode=pl.RoundMode.CAST_NONE)
    pl.mul(scratch, value, value)
    pl.sum(column, scratch, scratch, dim=0)
    pl.mul(line, line, 1 / COLS)
    pl.add(line, line, 1e-6)
    pl.rsqrt(line, line)
    pl.expand_mul(value, value, column, dim=0)
    pl.cast(out, value, mode=pl.RoundMode.CAST_RINT)


@pl.vector_function
def store_pair(out: Any, offset: Any, even: Any, odd: Any) -> None:
    words = vf.create_mask()
    halves = vf.create_mask(dtype=pl.DT_BF16)
    low = vf.astype(even, words, pl.DT_BF16, EVEN)
    high = vf.astype(odd, words, pl.DT_BF16, ODD)
    vf.store_align(out, vf.or_(low, high, halves), halves, offset)


@pl.vector_function
def softmax_in_vf(out: Any, x: Any, value: Any, scratch: Any, line: Any, column: Any) -> None:
    words = vf.create_mask()
    halves = vf.create_mask(dtype=pl.DT_BF16)
    for row in pl.range(ROWS):
        widest = vf.load_align(x, row * COLS)
        for pair in pl.range(1, PAIRS):
            widest = vf.max(widest, vf.load_align(x, row * COLS + pair * 2 * LANES), halves)
        even = vf.astype(widest, halves, pl.DT_FP32, EVEN)
        largest = vf.max(even, vf.astype(widest, halves, pl.DT_FP32, ODD), words)
        largest = vf.full(vf.reduce_max(largest, words), words)
        total = vf.full(0.0)
        for pair in pl.range(PAIRS):
            at = row * COLS + pair * 2 * LANES
            both = vf.load_align(x, at)
            even = vf.exp_sub(vf.astype(both, halves, pl.DT_FP32, EVEN), largest, words)
            odd = vf.exp_sub(vf.astype(both, halves, pl.DT_FP32, ODD), largest, words)
            total = vf.add(total, vf.add(even, odd, words), words)
            vf.store_align(value, even, words, at)
            vf.store_align(value, odd, words, at + LANES)
        scale = vf.div(vf.full(1.0), vf.reduce_sum(total, words), words)
        vf.store_align(line, scale, words, row, dist=pl.StoreDist.FIRST_ELEMENT)
    vf.mem_bar()
    for row in pl.range(ROWS):
        scale = vf.load_align(line, row, dist=pl.LoadDist.BRC)
        for pair in pl.range(PAIRS):
            at = row * COLS + pair * 2 * LANES
            even = vf.mul(vf.load_align(value, at), scale, words)
            odd = vf.mul(vf.load_align(value, at + LANES), scale, words)
            store_pair(out, at, even, odd)


@pl.vector_function
def rms_norm_in_vf(out: Any, x: Any, value: Any, scratch: Any, line: Any, column: Any) -> None:
    words = vf.create_mask()
    halves = vf.create_mask(dtype=pl.DT_BF16)
    for row in pl.range(ROWS):
        total = vf.full(0.0)
        for pair in pl.range(PAIRS):
            both = vf.load_align(x, row * COLS + pair * 2 * LANES)
            even = vf.astype(both, halves, pl.DT_FP32, EVEN)
            odd = vf.astype(both, halves, pl.DT_FP32, ODD)
            total = vf.mul_add_dst(even, even, words)
            total = vf.mul_add_dst(odd, odd, words)
        mean = vf.muls(vf.full(vf.reduce_sum(total, words), words), 1 / COLS, words)
        scale = vf.div(vf.full(1.0), vf.sqrt(vf.adds(mean, 1e-6, words), words), words)
        for pair in pl.range(PAIRS):
            at = row * COLS + pair * 2 * LANES
            both = vf.load_align(x, at)
            even = vf.mul(vf.astype(both, halves, pl.DT_FP32, EVEN), scale, words)
            odd = vf.mul(vf.astype(both, halves, pl.DT_FP32, ODD), scale, words)
            store_pair(out, at, even, odd)


FORMS = {
    "softmax": (softmax_in_tiles, softmax_in_vf),
    "RMSNorm": (rms_norm_in_tiles, rms_norm_in_vf),
}


def kernel_around(compute: Any) -> Any:
    @pl.jit(name=compute.__name__)
    def kernel(x: Matrix, out: Matrix) -> None:
        inputs = pl.make_tile_group(type=pl.TileType([ROWS, COLS], pl.DT_BF16), depth=2)
        outputs = pl.make_tile_group(type=pl.TileType([ROWS, COLS], pl.DT_BF16), depth=2)
        value = pl.make_tile(pl.TileType([ROWS, COLS], pl.DT_FP32))
        scratch = pl.make_tile(pl.TileType([ROWS, COLS], pl.DT_FP32))
        line = pl.make_tile(pl.TileType([1, ROWS], pl.DT_FP32))
        column = pl.make_tile(pl.TileType([ROWS, 1], pl.DT_FP32, layout=pl.DN), addr=line)
        with pl.section_vector():
            for row in pl.range(ROWS * pl.get_block_idx(), x.shape[0], ROWS * pl.get_block_num()):
                source = inputs.next()
                result = outputs.next()
                pl.load(source, x, [row, 0])
                compute(result, source, value, scratch, line, column)
                pl.store(out, result, [row, 0])

    return kernel
