"""out = x @ W.T + bias, or `x @ W` for the gradient, where W is stored in 8 or 4 bits.

The vector cores load a block of W, widen it and put it in L1, half of its rows each. The cube core
multiplies it there, so the wide weight never reaches global memory.
"""

import pypto_ops.language as pl
from pypto_ops.kernels.common.chunks import load, make_ring
from pypto_ops.kernels.common.cube import order_products
from pypto_ops.kernels.common.handoff import (
    L1_CHANNEL_SLOTS,
    acquire_l1,
    close_l1_channel,
    close_ub_channel,
    commit_l1,
    open_l1_channel,
    release_l1,
    send_to_ub,
    wait_l1,
)
from pypto_ops.kernels.common.share import ceil_div, row_share
from pypto_ops.kernels.quantized.dequantize import (
    BLOCK_ROWS,
    FRACTAL_PITCH,
    LOADED_GROUPS,
    STRIP,
    dequantize,
)
from pypto_ops.kernels.quantized.quant_tiling import (
    TILE_ROWS,
    count_waves,
    cube_ring,
    extract,
    input_matrix,
    make_l0,
    next_with_shape,
    open_result,
    open_sums,
    receive_and_write,
)
from pypto_ops.kernels.tiling.gemm import GemmTiling, locate_in_wave
from pypto_ops.runtime.tilingkey import TilingKeyField

SIDE = 2 * BLOCK_ROWS  # the rows of a block of W, and the columns of an output tile


class WeightQuantKey:
    Backward = TilingKeyField(bits=1, values=[0, 1])


def block_span(is_fp32, is_packed, backward):
    """The columns of a block of W. Where there is room, they are 256 bytes in global memory."""
    return SIDE if is_fp32 or backward else 512 if is_packed else 256


def open_weight(weight, scales, zeros, group, tiling, backward, dtype, weight_dtype, scale_dtype):
    """The vector cores' tensors and tiles."""
    per_byte = 2 if weight_dtype == pl.DT_UINT8 else 1
    span = block_span(dtype == pl.DT_FP32, per_byte == 2, backward)
    rows = tiling.k if backward else tiling.n
    cols = tiling.n if backward else tiling.k
    groups = cols // group
    stored_ring = make_ring([BLOCK_ROWS, span // per_byte], weight_dtype, 3)
    scale_ring = make_ring([BLOCK_ROWS, LOADED_GROUPS], scale_dtype)
    zero_ring = make_ring([BLOCK_ROWS, LOADED_GROUPS], scale_dtype)
    kind = pl.TileType(shape=[FRACTAL_PITCH, span], dtype=dtype, layout=pl.NZ, valid_shape=[-1, -1])
    fractal_ring = pl.make_tile_group(type=kind, depth=2)
    return pl.make_tuple(
        stored=input_matrix(weight, weight_dtype, tiling, 1, rows, cols // per_byte),
        scales=input_matrix(scales, scale_dtype, tiling, 2, rows, groups),
        zeros=input_matrix(zeros, scale_dtype, tiling, 3, rows, groups),
        stored_ring=stored_ring,
        scale_ring=scale_ring,
        zero_ring=zero_ring,
        fractal_ring=fractal_ring,
        per_byte=per_byte,
        span=span,
        group=group,
        groups=groups,
    )


def locate_block(at, k, length, window, backward):
    """Where a block lies in W. `start` is the column from which the scales are loaded."""
    return pl.make_tuple(
        row=k if backward else at.col,
        rows=length if backward else at.cols,
        col=at.col if backward else k,
        cols=at.cols if backward else length,
        start=at.col if backward else k // window * window,
    )


def widen_share(w, block, mine, has_zeros, dtype, weight_dtype, scale_dtype):
    """Fills the next tile of `w.fractal_ring` with this vector core's rows of a block."""
    row = block.row + mine.offset
    first_group = block.start // w.group
    if block.col == block.start:
        count = pl.min(LOADED_GROUPS, w.groups - first_group)
        window = pl.make_tuple(offsets=[row, first_group], shape=[mine.rows, count])
        load(w.scale_ring, w.scales, window)
        if has_zeros != 0:
            load(w.zero_ring, w.zeros, window)
    place = pl.make_tuple(
        offsets=[row, block.col // w.per_byte], shape=[mine.rows, block.cols // w.per_byte]
    )
    stored = load(w.stored_ring, w.stored, place)
    scales = w.scale_ring.current()
    zeros = w.zero_ring.current()
    out = next_with_shape(w.fractal_ring, mine.rows, block.cols)
    # A group that is longer than a block counts as that long, so that 16 bits hold these numbers.
    size = pl.min(w.group, w.span)
    part = pl.make_tuple(
        rows=mine.rows,
        strips=ceil_div(block.cols, STRIP),
        first=block.col // w.group - first_group,
        skipped=size - pl.min(size, w.group - block.col % w.group),
        size=size,
    )
    if has_zeros != 0:
        dequantize(out, stored, scales, zeros, part, True, dtype, weight_dtype, scale_dtype)
    else:
        dequantize(out, stored, scales, zeros, part, False, dtype, weight_dtype, scale_dtype)


def multiply_block(sums, l0, x, wide, at, k, length, step):
    for start in pl.range(0, length, step):
        depth = pl.min(step, length - start)
        left = extract(l0.lefts, x, 0, start, at.rows, depth)
        right = extract(l0.rights, wide, start, 0, depth, at.cols)
        if k + start == 0:
            pl.matmul(sums, left, right)
        else:
            pl.matmul_acc(sums, sums, left, right)
        order_products(at.rows, at.cols)


@pl.jit(
    tiling_key=WeightQuantKey,
    datatype={"x": "dtype", "weight": "weight_dtype", "scales": "scale_dtype"},
)
def weight_quant_matmul(
    x: pl.Ptr[pl.DT_UINT8],
    weight: pl.Ptr[pl.DT_UINT8],
    scales: pl.Ptr[pl.DT_UINT8],
    zeros: pl.Ptr[pl.DT_UINT8],
    bias: pl.Ptr[pl.DT_UINT8],
    out: pl.Ptr[pl.DT_UINT8],
    bias_bytes: pl.DT_INT64,
    has_zeros: pl.DT_INT64,
    group: pl.DT_INT64,
    window: pl.DT_INT64,
    tiling: GemmTiling,
):
    """`group` columns of W share a scale, and one load of scales serves `window` columns.

    `scales` and `zeros` have the dtype of `x`, or else fp32. In fp32 a group's size must be even.
    """
    w = open_weight(
        weight, scales, zeros, group, tiling, Backward, dtype, weight_dtype, scale_dtype
    )
    span = block_span(dtype == pl.DT_FP32, weight_dtype == pl.DT_UINT8, Backward)
    step = 64 if dtype == pl.DT_FP32 else 128
    xs = input_matrix(x, dtype, tiling, 0, tiling.m, tiling.k)
    x_ring = cube_ring([TILE_ROWS, span], dtype, pl.MemorySpace.Mat, pl.NZ)
    # Rows of W that are inserted into a ZN tile become its columns.
    layout = pl.NZ if Backward else pl.ZN
    kind = pl.TileType(
        shape=[span, SIDE], dtype=dtype, target_memory=pl.MemorySpace.Mat, layout=layout
    )
    wide_ring = pl.make_tile_group(type=kind, depth=L1_CHANNEL_SLOTS)
    l0 = make_l0(dtype, step, SIDE)
    channel = open_sums(pl.DT_FP32, SIDE, 1)
    result = open_result(out, dtype, bias, bias_bytes, tiling, SIDE)

    open_l1_channel()
    for wave in pl.range(0, count_waves(tiling)):
        at = locate_in_wave(tiling, wave)
        with pl.section_vector():
            for k in pl.range(0, at.k, span):
                block = locate_block(at, k, pl.min(span, at.k - k), window, Backward)
                mine = row_share(block.rows, 1)
                target = wide_ring.next()
                acquire_l1()
                if mine.rows > 0:
                    widen_share(w, block, mine, has_zeros, dtype, weight_dtype, scale_dtype)
                    pl.insert(target, w.fractal_ring.current(), [mine.offset, 0])
                commit_l1()
        with pl.section_cube():
            sums = next_with_shape(l0.sums, at.rows, at.cols)
            for k in pl.range(0, at.k, span):
                length = pl.min(span, at.k - k)
                loaded = next_with_shape(x_ring, at.rows, length)
                pl.load(loaded, xs, [at.row, k])
                wide = wide_ring.next()
                wait_l1()
                multiply_block(sums, l0, loaded, wide, at, k, length, step)
                release_l1()
            send_to_ub(channel, sums, at.rows, at.cols)
        with pl.section_vector():
            receive_and_write(channel, result, dtype, at)
    close_l1_channel()
    close_ub_channel(channel)
