"""The softmax of each row, and its gradient."""

import pypto_ops.language as pl
from pypto_ops.kernels.rows.row_stats import (
    add_up,
    keep_largest,
    make_statistic,
    publish_largest,
    publish_sum,
    reset,
)
from pypto_ops.kernels.tiling.rowwise import (
    RowKey,
    RowTiling,
    chunk_shape,
    fetch_chunk,
    locate_band,
    make_cell,
    my_bands,
    open_input,
    open_output,
    read_chunk,
    segment,
    write_chunk,
)

CELLS = 6
BACKWARD_CELLS = 9
LOWEST = -3.4028234663852886e38  # of fp32


def softmax_in_one_chunk(xs, result, dtype, band, value, t0, statistic):
    place = segment(band, 0)
    column = statistic.column
    reset(statistic, band, 0.0)
    chunk = read_chunk(xs, dtype, place, value)
    pl.maximum(column, chunk, t0, dim=0)
    pl.expand_sub(value, chunk, column, dim=0)
    pl.exp(value, value)
    pl.sum(column, value, t0, dim=0)
    pl.recip(statistic.line, statistic.line)
    pl.expand_mul(value, value, column, dim=0)
    write_chunk(result, dtype, place, value)


def exponentiate(value, xs, dtype, place, peak):
    pl.expand_sub(value, read_chunk(xs, dtype, place, value), peak.column, dim=0)
    pl.exp(value, value)


def softmax_in_segments(xs, result, dtype, band, value, t0, peak, total):
    reset(peak, band, LOWEST)
    for col in pl.range(0, band.cols, band.width):
        keep_largest(peak, read_chunk(xs, dtype, segment(band, col), value), t0)
    publish_largest(peak)

    reset(total, band, 0.0)
    for col in pl.range(0, band.cols, band.width):
        exponentiate(value, xs, dtype, segment(band, col), peak)
        add_up(total, value, col)
    publish_sum(total)
    pl.recip(total.line, total.line)

    for col in pl.range(0, band.cols, band.width):
        place = segment(band, col)
        exponentiate(value, xs, dtype, place, peak)
        pl.expand_mul(value, value, total.column, dim=0)
        write_chunk(result, dtype, place, value)


@pl.jit(tiling_key=RowKey, datatype={"out": "dtype"})
def softmax(x: pl.Ptr[pl.DT_UINT8], out: pl.Ptr[pl.DT_UINT8], tiling: RowTiling):
    shape = chunk_shape(Width, CELLS, 0)
    xs = open_input(x, dtype, tiling, 0, shape, 0)
    result = open_output(out, dtype, tiling, shape, 2)
    value = make_cell(shape, 4)
    t0 = make_cell(shape, 5)
    peak = make_statistic(shape, Streamed, 0)
    total = make_statistic(shape, Streamed, 1)

    with pl.section_vector():
        first, end = my_bands(tiling)
        for index in pl.range(first, end):
            band = locate_band(tiling, Width, index)
            if Streamed:
                softmax_in_segments(xs, result, dtype, band, value, t0, peak, total)
            else:
                softmax_in_one_chunk(xs, result, dtype, band, value, t0, total)


@pl.jit(tiling_key=RowKey, datatype={"out": "dtype"})
def softmax_backward(
    grad: pl.Ptr[pl.DT_UINT8],
    y: pl.Ptr[pl.DT_UINT8],
    out: pl.Ptr[pl.DT_UINT8],
    tiling: RowTiling,
):
    """out = y * (grad - sum(grad * y)), where y is the softmax."""
    shape = chunk_shape(Width, BACKWARD_CELLS, 0)
    grads = open_input(grad, dtype, tiling, 0, shape, 0)
    ys = open_input(y, dtype, tiling, 1, shape, 2)
    result = open_output(out, dtype, tiling, shape, 4)
    slope = make_cell(shape, 6)
    share = make_cell(shape, 7)
    t0 = make_cell(shape, 8)
    expected = make_statistic(shape, Streamed, 0)

    with pl.section_vector():
        first, end = my_bands(tiling)
        for index in pl.range(first, end):
            band = locate_band(tiling, Width, index)
            reset(expected, band, 0.0)
            for col in pl.range(0, tiling.cols, Width):
                place = segment(band, col)
                fetch_chunk(slope, grads, dtype, place)
                fetch_chunk(share, ys, dtype, place)
                pl.set_validshape(t0, place.shape)
                pl.mul(t0, slope, share)
                add_up(expected, t0, col)
            publish_sum(expected)

            for col in pl.range(0, tiling.cols, Width):
                place = segment(band, col)
                if Streamed:
                    fetch_chunk(slope, grads, dtype, place)
                    fetch_chunk(share, ys, dtype, place)
                pl.expand_sub(slope, slope, expected.column, dim=0)
                pl.mul(slope, slope, share)
                write_chunk(result, dtype, place, slope)
