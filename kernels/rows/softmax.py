"""The softmax of each row, and its gradient.

A row that is wider than a chunk is read twice: once for its maximum and its sum, which an online
softmax finds together, and once for the result.
"""

import pypto_ops.language as pl
from pypto_ops.kernels.common.chunks import make_scratch
from pypto_ops.kernels.rows.row_stats import (
    accumulate_sum,
    finish_sum,
    make_statistic,
    reset,
)
from pypto_ops.kernels.tiling.rowwise import (
    WIDE,
    WIDTHS,
    RowKey,
    RowTiling,
    chunk_shape,
    fetch_chunk,
    locate_band,
    my_bands,
    open_input,
    open_output,
    read_chunk,
    segment,
    write_chunk,
)
from pypto_ops.runtime.tilingkey import TilingKeyField

CELLS = 5
BACKWARD_CELLS = 9


class SoftmaxKey:
    Width = TilingKeyField(bits=4, values=[*WIDTHS, WIDE])
    Streamed = TilingKeyField(bits=1, values=[0, 1])


def softmax_in_one_chunk(xs, result, dtype, band, value, statistic):
    place = segment(band, 0)
    column = statistic.column
    reset(statistic, band)
    chunk = read_chunk(xs, dtype, place, value)
    pl.maximum(column, chunk, statistic.tmp, dim=0)
    pl.expand_sub(value, chunk, column, dim=0)
    pl.exp(value, value)
    pl.sum(column, value, statistic.tmp, dim=0)
    pl.recip(statistic.line, statistic.line)
    pl.expand_mul(value, value, column, dim=0)
    write_chunk(result, dtype, place, value)


def scan_segments(xs, dtype, band, first_col, value, row_max, row_sum, lowest):
    """Finds each row's maximum from `first_col` on, and its sum of exp(x - maximum).

    `lowest` is finite, so that a segment that is all -inf adds nothing.
    """
    reset(row_max, band)
    reset(row_sum, band)
    earlier_max = row_max.running
    rescale = row_max.flushed
    pl.expands(earlier_max, lowest)
    for col in pl.range(first_col, band.cols, band.width):
        chunk = read_chunk(xs, dtype, segment(band, col), value)
        pl.maximum(row_max.column, chunk, row_max.tmp, dim=0)
        pl.maximum(row_max.line, row_max.line, earlier_max)
        pl.sub(rescale, earlier_max, row_max.line)
        pl.exp(rescale, rescale)
        pl.move(earlier_max, row_max.line)
        pl.mul(row_sum.running, row_sum.running, rescale)
        pl.mul(row_sum.flushed, row_sum.flushed, rescale)
        pl.expand_sub(value, chunk, row_max.column, dim=0)
        pl.exp(value, value)
        accumulate_sum(row_sum, value, col)
    finish_sum(row_sum)


def write_segments(xs, result, dtype, band, first_col, value, row_max, row_sum):
    pl.recip(row_sum.line, row_sum.line)
    for col in pl.range(first_col, band.cols, band.width):
        place = segment(band, col)
        pl.expand_sub(value, read_chunk(xs, dtype, place, value), row_max.column, dim=0)
        pl.exp(value, value)
        pl.expand_mul(value, value, row_sum.column, dim=0)
        write_chunk(result, dtype, place, value)


@pl.jit(tiling_key=SoftmaxKey, datatype={"out": "dtype"})
def softmax(
    x: pl.Ptr[pl.DT_UINT8], out: pl.Ptr[pl.DT_UINT8], lowest: pl.DT_FP32, tiling: RowTiling
):
    """`lowest` is fp32's most negative number, which a kernel's literals cannot spell."""
    shape = chunk_shape(Width, CELLS, 0)
    xs = open_input(x, dtype, tiling, 0, shape)
    result = open_output(out, dtype, tiling, shape)
    value = make_scratch(shape)
    row_max = make_statistic(shape, Streamed)
    row_sum = make_statistic(shape, Streamed)

    with pl.section_vector():
        first, end = my_bands(tiling)
        for index in pl.range(first, end):
            band = locate_band(tiling, Width, index)
            if Streamed:
                scan_segments(xs, dtype, band, 0, value, row_max, row_sum, lowest)
                write_segments(xs, result, dtype, band, 0, value, row_max, row_sum)
            else:
                softmax_in_one_chunk(xs, result, dtype, band, value, row_sum)


@pl.jit(tiling_key=RowKey, datatype={"out": "dtype"})
def softmax_backward(
    grad: pl.Ptr[pl.DT_UINT8],
    y: pl.Ptr[pl.DT_UINT8],
    out: pl.Ptr[pl.DT_UINT8],
    tiling: RowTiling,
):
    """out = y * (grad - sum(grad * y)), where y is the softmax."""
    shape = chunk_shape(Width, BACKWARD_CELLS, 0)
    grads = open_input(grad, dtype, tiling, 0, shape)
    ys = open_input(y, dtype, tiling, 1, shape)
    result = open_output(out, dtype, tiling, shape)
    dy = make_scratch(shape)
    probs = make_scratch(shape)
    t0 = make_scratch(shape)
    row_dot = make_statistic(shape, Streamed)

    with pl.section_vector():
        first, end = my_bands(tiling)
        for index in pl.range(first, end):
            band = locate_band(tiling, Width, index)
            reset(row_dot, band)
            for col in pl.range(0, tiling.cols, Width):
                place = segment(band, col)
                fetch_chunk(dy, grads, dtype, place)
                fetch_chunk(probs, ys, dtype, place)
                pl.set_validshape(t0, place.shape)
                pl.mul(t0, dy, probs)
                accumulate_sum(row_dot, t0, col)
            finish_sum(row_dot)

            for col in pl.range(0, tiling.cols, Width):
                place = segment(band, col)
                if Streamed:
                    fetch_chunk(dy, grads, dtype, place)
                    fetch_chunk(probs, ys, dtype, place)
                pl.expand_sub(dy, dy, row_dot.column, dim=0)
                pl.mul(dy, dy, probs)
                write_chunk(result, dtype, place, dy)
