"""The softmax of each row, and its gradient."""

import pypto_ops.language as pl
from pypto_ops.kernels.common.chunks import make_scratch
from pypto_ops.kernels.rows.row_stats import (
    accumulate_max,
    accumulate_sum,
    finish_max,
    finish_sum,
    make_statistic,
    reset,
)
from pypto_ops.kernels.tiling.rowwise import (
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

CELLS = 6
BACKWARD_CELLS = 9


def softmax_in_one_chunk(xs, result, dtype, band, value, t0, statistic):
    place = segment(band, 0)
    column = statistic.column
    reset(statistic, band)
    chunk = read_chunk(xs, dtype, place, value)
    pl.maximum(column, chunk, t0, dim=0)
    pl.expand_sub(value, chunk, column, dim=0)
    pl.exp(value, value)
    pl.sum(column, value, t0, dim=0)
    pl.recip(statistic.line, statistic.line)
    pl.expand_mul(value, value, column, dim=0)
    write_chunk(result, dtype, place, value)


def exponentiate(value, xs, dtype, place, row_max):
    pl.expand_sub(value, read_chunk(xs, dtype, place, value), row_max.column, dim=0)
    pl.exp(value, value)


def softmax_in_segments(xs, result, dtype, band, value, t0, row_max, row_sum):
    reset(row_max, band)
    for col in pl.range(0, band.cols, band.width):
        accumulate_max(row_max, read_chunk(xs, dtype, segment(band, col), value), t0, col)
    finish_max(row_max)

    reset(row_sum, band)
    for col in pl.range(0, band.cols, band.width):
        exponentiate(value, xs, dtype, segment(band, col), row_max)
        accumulate_sum(row_sum, value, col)
    finish_sum(row_sum)
    pl.recip(row_sum.line, row_sum.line)

    for col in pl.range(0, band.cols, band.width):
        place = segment(band, col)
        exponentiate(value, xs, dtype, place, row_max)
        pl.expand_mul(value, value, row_sum.column, dim=0)
        write_chunk(result, dtype, place, value)


@pl.jit(tiling_key=RowKey, datatype={"out": "dtype"})
def softmax(x: pl.Ptr[pl.DT_UINT8], out: pl.Ptr[pl.DT_UINT8], tiling: RowTiling):
    shape = chunk_shape(Width, CELLS, 0)
    xs = open_input(x, dtype, tiling, 0, shape)
    result = open_output(out, dtype, tiling, shape)
    value = make_scratch(shape)
    t0 = make_scratch(shape)
    row_max = make_statistic(shape, Streamed)
    row_sum = make_statistic(shape, Streamed)

    with pl.section_vector():
        first, end = my_bands(tiling)
        for index in pl.range(first, end):
            band = locate_band(tiling, Width, index)
            if Streamed:
                softmax_in_segments(xs, result, dtype, band, value, t0, row_max, row_sum)
            else:
                softmax_in_one_chunk(xs, result, dtype, band, value, t0, row_sum)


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
