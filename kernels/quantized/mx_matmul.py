"""out = a @ b + bias, for MX operands. The cube applies their scales as it multiplies."""

import pypto_ops.language as pl
from pypto_ops.kernels.common.cube import order_products, tail_type
from pypto_ops.kernels.common.handoff import close_ub_channel, send_to_ub
from pypto_ops.kernels.quantized.quant_tiling import (
    L0_DEPTH,
    L1_DEPTH,
    TILE_COLS,
    TILE_ROWS,
    count_waves,
    cube_ring,
    extract,
    load_operands,
    make_l0,
    next_with_shape,
    open_operands,
    open_result,
    open_sums,
    receive_and_write,
)
from pypto_ops.kernels.quantized.quantize_mx import MX_BLOCK
from pypto_ops.kernels.tiling.gemm import GemmTiling, locate_in_wave

PAIR = 2 * MX_BLOCK  # scales travel in pairs, so K is a multiple of this
SCALE_DEPTH = 8 * L1_DEPTH  # how much of K one load of scales covers


def scale_pairs(pointer, tiling, number, lines):
    shape = [lines, tiling.k // PAIR, 2]
    return pl.make_tensor(pointer, shape, [tiling.strides[number], 2, 1], dtype=pl.DT_FP8E8M0)


def open_mx_scales(scale_a, scale_b, l0, tiling):
    """In L0, the scales lie beside their operands and share those tiles' mutex ids."""
    loaded = SCALE_DEPTH // MX_BLOCK
    moved = L0_DEPTH // MX_BLOCK
    a_ring = cube_ring([TILE_ROWS, loaded], pl.DT_FP8E8M0, pl.MemorySpace.Mat, pl.ZZ)
    b_ring = cube_ring([loaded, TILE_COLS], pl.DT_FP8E8M0, pl.MemorySpace.Mat, pl.NN)
    left = tail_type([TILE_ROWS, moved], pl.DT_FP8E8M0, pl.MemorySpace.ScaleLeft, pl.ZZ)
    right = tail_type([moved, TILE_COLS], pl.DT_FP8E8M0, pl.MemorySpace.ScaleRight, pl.NN)
    lefts = pl.make_tile_group(type=left, addrs=l0.lefts)
    rights = pl.make_tile_group(type=right, addrs=l0.rights)
    return pl.make_tuple(
        a=scale_pairs(scale_a, tiling, 2, tiling.m),
        b=scale_pairs(scale_b, tiling, 3, tiling.n),
        a_ring=a_ring,
        b_ring=b_ring,
        lefts=lefts,
        rights=rights,
    )


def load_mx_scales(scales, at, k):
    blocks = pl.min(SCALE_DEPTH, at.k - k) // MX_BLOCK
    for_a = next_with_shape(scales.a_ring, at.rows, blocks)
    for_b = next_with_shape(scales.b_ring, blocks, at.cols)
    pl.load(for_a, scales.a, [at.row, k // PAIR, 0])
    pl.load(for_b, scales.b, [at.col, k // PAIR, 0], order=[1, 0])


def multiply_mx(sums, l0, loaded, scales, at, k, length):
    """Adds to `sums` the product of the `length` of K that is in L1."""
    for_a = scales.a_ring.current()
    for_b = scales.b_ring.current()
    for step in pl.range(0, length, L0_DEPTH):
        depth = pl.min(L0_DEPTH, length - step)
        block = (k + step) % SCALE_DEPTH // MX_BLOCK
        left = extract(l0.lefts, loaded.a, 0, step, at.rows, depth)
        right = extract(l0.rights, loaded.b, step, 0, depth, at.cols)
        left_scales = extract(scales.lefts, for_a, 0, block, at.rows, depth // MX_BLOCK)
        right_scales = extract(scales.rights, for_b, block, 0, depth // MX_BLOCK, at.cols)
        if k + step == 0:
            pl.matmul_mx(sums, left, right, left_scales, right_scales)
        else:
            pl.matmul_mx_acc(sums, sums, left, right, left_scales, right_scales)
        order_products(at.rows, at.cols)


@pl.jit(datatype={"a": "operand_dtype", "out": "dtype"})
def mx_matmul(
    a: pl.Ptr[pl.DT_UINT8],
    b: pl.Ptr[pl.DT_UINT8],
    scale_a: pl.Ptr[pl.DT_UINT8],
    scale_b: pl.Ptr[pl.DT_UINT8],
    bias: pl.Ptr[pl.DT_UINT8],
    out: pl.Ptr[pl.DT_UINT8],
    bias_bytes: pl.DT_INT64,
    tiling: GemmTiling,
):
    """Each operand's scales are stored as it is, with K along their rows, at an even pitch."""
    operands = open_operands(a, b, operand_dtype, tiling)
    l0 = make_l0(operand_dtype, L0_DEPTH, TILE_COLS)
    scales = open_mx_scales(scale_a, scale_b, l0, tiling)
    channel = open_sums(pl.DT_FP32, TILE_COLS, 1)
    result = open_result(out, dtype, bias, bias_bytes, tiling, TILE_COLS)

    for wave in pl.range(0, count_waves(tiling)):
        at = locate_in_wave(tiling, wave)
        with pl.section_cube():
            sums = next_with_shape(l0.sums, at.rows, at.cols)
            for k in pl.range(0, at.k, L1_DEPTH):
                length = pl.min(L1_DEPTH, at.k - k)
                if k % SCALE_DEPTH == 0:
                    load_mx_scales(scales, at, k)
                loaded = load_operands(operands, operand_dtype, at, k, length)
                multiply_mx(sums, l0, loaded, scales, at, k, length)
            send_to_ub(channel, sums, at.rows, at.cols)
        with pl.section_vector():
            receive_and_write(channel, result, dtype, at)
    close_ub_channel(channel)
