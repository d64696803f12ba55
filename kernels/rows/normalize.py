"""What the kernels of `layer_norm` and `rms_norm` share. Only the first centers its rows.

A mean is taken off in two steps, since one fp32 number cannot hold it closely enough when it is far
larger than the row's spread. The *pivot* is a first estimate of the mean, and the *rest* is the
mean of the differences from the pivot.
"""

import pypto_ops.language as pl
from pypto_ops.kernels.common.chunks import make_ring, make_scratch
from pypto_ops.kernels.rows.row_stats import (
    add_up,
    add_up_both,
    invert_root,
    make_statistic,
    publish_inverse_root,
    publish_mean,
    reset,
)
from pypto_ops.kernels.tiling.rowwise import fetch_chunk, line_address, read_chunk, segment

LARGEST = 3.4e38  # in fp32


def open_vector(pointer, dtype, tiling, shape, cells, line):
    """A stream of one row, such as a weight. Of its three lines, the last holds it in fp32."""
    width = shape[1]
    return pl.make_tuple(
        tensor=pl.make_tensor(pointer, [1, tiling.cols], [tiling.cols, 1], dtype=dtype),
        ring=make_ring([1, width], dtype, line_address(shape, cells, line), cells + line),
        line=make_scratch([1, width], line_address(shape, cells, line + 2)),
        cols=tiling.cols,
        width=width,
    )


def line_at(vector, dtype, col, is_held):
    """The vector's segment from `col` on. One that fits a chunk is read for a core's first band."""
    if not is_held:
        cols = pl.min(vector.width, vector.cols - col)
        place = pl.make_tuple(offsets=[0, col], shape=[1, cols])
        fetch_chunk(vector.line, vector, dtype, place)
    return vector.line


def add_squares(statistic, chunk, place, col, scratch):
    pl.set_validshape(scratch, place.shape)
    pl.mul(scratch, chunk, chunk)
    add_up(statistic, scratch, col)


def make_mean(shape, streamed, number):
    """It takes two statistics."""
    pivot = make_statistic(shape, streamed, number)
    return pl.make_tuple(pivot=pivot, rest=make_statistic(shape, streamed, number + 1))


def reset_mean(mean, band):
    reset(mean.pivot, band, 0.0)
    reset(mean.rest, band, 0.0)


def subtract(value, chunk, statistic):
    pl.expand_sub(value, chunk, statistic.column, dim=0)
    return value


def add_differences(mean, squares, value, chunk, place, col, scratch):
    """Leaves chunk - pivot in `value`. The squares of the chunk itself would cancel."""
    pl.set_validshape(scratch, place.shape)
    subtract(value, chunk, mean.pivot)
    pl.mul(scratch, value, value)
    add_up_both(mean.rest, value, squares, scratch, col)


def publish_scale(mean, scale, band, eps):
    """1 / sqrt(variance + eps), from the sums of `add_differences`."""
    publish_mean(mean.rest, band)
    publish_mean(scale, band)
    excess = mean.rest.running
    pl.set_validshape(excess, [1, band.rows])
    pl.mul(excess, mean.rest.line, mean.rest.line)
    pl.minimum(excess, excess, LARGEST)  # where squares overflow, inf - inf would be NaN
    pl.sub(scale.line, scale.line, excess)
    pl.maximum(scale.line, scale.line, 0.0)
    invert_root(scale, eps)


def measure(value, xs, dtype, band, mean, scale, eps, centered, streamed, scratch):
    """Finds each row's `mean`, and the `scale` that normalizes it.

    Returns the tile that holds the band with its pivots taken off, unless it is streamed.
    """
    reset(scale, band, 0.0)
    if centered:
        reset_mean(mean, band)
    if streamed:
        add_up_segments(value, xs, dtype, band, mean, scale, centered, scratch)
    else:
        whole = segment(band, 0)
        held = read_chunk(xs, dtype, whole, value)
        if centered:
            add_up(mean.pivot, held, 0)
            publish_mean(mean.pivot, band)
            add_differences(mean, scale, value, held, whole, 0, scratch)
        else:
            add_squares(scale, held, whole, 0, scratch)
    if centered:
        publish_scale(mean, scale, band, eps)
    else:
        publish_inverse_root(scale, band, eps)
    return value if streamed or centered else held


def add_up_segments(value, xs, dtype, band, mean, scale, centered, scratch):
    """The sums that `measure` needs, over rows that are longer than a chunk."""
    if centered:
        for col in pl.range(0, band.cols, band.width):
            add_up(mean.pivot, read_chunk(xs, dtype, segment(band, col), value), col)
        publish_mean(mean.pivot, band)
    for col in pl.range(0, band.cols, band.width):
        place = segment(band, col)
        chunk = read_chunk(xs, dtype, place, value)
        if centered:
            add_differences(mean, scale, value, chunk, place, col, scratch)
        else:
            add_squares(scale, chunk, place, col, scratch)


def normalize(value, held, xs, dtype, place, mean, scale, centered, streamed):
    """After `measure`, which gave `held`: value = (x - mean) * scale."""
    if streamed:
        held = read_chunk(xs, dtype, place, value)
    if streamed and centered:
        held = subtract(value, held, mean.pivot)
    if centered:
        held = subtract(value, held, mean.rest)
    pl.expand_mul(value, held, scale.column, dim=0)
