"""The softmax of each row, and its gradient."""

import pypto_ops.language as pl
from pypto_ops.kernels import rowwise, statistics

CELLS = 6
BACKWARD_CELLS = 9
LOWEST = -3.4028234663852886e38  # of fp32


def softmax_in_one_chunk(xs, result, dtype, band, value, t0, statistic):
    place = rowwise.segment(band, 0)
    column = statistic.column
    pl.set_validshape(column, [band.rows, 1])
    chunk = rowwise.read(xs, dtype, place, value)
    pl.maximum(column, chunk, t0, dim=0)
    pl.expand_sub(value, chunk, column, dim=0)
    pl.exp(value, value)
    pl.sum(column, value, t0, dim=0)
    pl.expand_div(value, value, column, dim=0)
    rowwise.write(result, dtype, place, value)


def exponentiate(value, xs, dtype, place, peak):
    pl.expand_sub(value, rowwise.read(xs, dtype, place, value), peak.column, dim=0)
    pl.exp(value, value)


def softmax_in_segments(xs, result, dtype, band, value, t0, peak, total):
    statistics.start(peak, band, LOWEST)
    for col in pl.range(0, band.cols, band.width):
        statistics.keep_largest(
            peak, rowwise.read(xs, dtype, rowwise.segment(band, col), value), t0
        )
    statistics.publish(peak)

    statistics.start(total, band, 0.0)
    for col in pl.range(0, band.cols, band.width):
        exponentiate(value, xs, dtype, rowwise.segment(band, col), peak)
        statistics.add_up(total, value)
    statistics.publish(total)

    for col in pl.range(0, band.cols, band.width):
        place = rowwise.segment(band, col)
        exponentiate(value, xs, dtype, place, peak)
        pl.expand_div(value, value, total.column, dim=0)
        rowwise.write(result, dtype, place, value)


@pl.jit(tiling_key=rowwise.ReductionKey, datatype={"out": "dtype"})
def softmax(x: pl.Ptr[pl.DT_UINT8], out: pl.Ptr[pl.DT_UINT8], tiling: rowwise.RowTiling):
    shape = rowwise.chunk_shape(Width, CELLS, 0)
    xs = rowwise.open_input(x, dtype, tiling, 0, shape, 0)
    result = rowwise.open_output(out, dtype, tiling, shape, 2)
    value = rowwise.make_scratch(shape, 4)
    t0 = rowwise.make_scratch(shape, 5)
    peak = statistics.make_statistic(shape, 0)
    total = statistics.make_statistic(shape, 1)

    with pl.section_vector():
        first, end = rowwise.my_bands(tiling)
        for index in pl.range(first, end):
            band = rowwise.locate(tiling, Width, index)
            if Streamed:
                softmax_in_segments(xs, result, dtype, band, value, t0, peak, total)
            else:
                softmax_in_one_chunk(xs, result, dtype, band, value, t0, total)


@pl.jit(tiling_key=rowwise.ReductionKey, datatype={"out": "dtype"})
def softmax_backward(
    grad: pl.Ptr[pl.DT_UINT8],
    y: pl.Ptr[pl.DT_UINT8],
    out: pl.Ptr[pl.DT_UINT8],
    tiling: rowwise.RowTiling,
):
    """out = y * (grad - sum(grad * y)), where y is the softmax."""
    shape = rowwise.chunk_shape(Width, BACKWARD_CELLS, 0)
    grads = rowwise.open_input(grad, dtype, tiling, 0, shape, 0)
    ys = rowwise.open_input(y, dtype, tiling, 1, shape, 2)
    result = rowwise.open_output(out, dtype, tiling, shape, 4)
    slope = rowwise.make_scratch(shape, 6)
    share = rowwise.make_scratch(shape, 7)
    t0 = rowwise.make_scratch(shape, 8)
    expected = statistics.make_statistic(shape, 0)

    with pl.section_vector():
        first, end = rowwise.my_bands(tiling)
        for index in pl.range(first, end):
            band = rowwise.locate(tiling, Width, index)
            statistics.start(expected, band, 0.0)
            for col in pl.range(0, tiling.cols, Width):
                place = rowwise.segment(band, col)
                rowwise.fetch(slope, grads, dtype, place)
                rowwise.fetch(share, ys, dtype, place)
                pl.set_validshape(t0, place.shape)
                pl.mul(t0, slope, share)
                statistics.add_up(expected, t0)
            statistics.publish(expected)

            for col in pl.range(0, tiling.cols, Width):
                place = rowwise.segment(band, col)
                if Streamed:
                    rowwise.fetch(slope, grads, dtype, place)
                    rowwise.fetch(share, ys, dtype, place)
                pl.expand_sub(slope, slope, expected.column, dim=0)
                pl.mul(slope, slope, share)
                rowwise.write(result, dtype, place, slope)
