"""The steps that the normalizing kernels share. A `centered` one also takes off each row's mean.

The variance comes from the corrected two-pass algorithm. One fp32 number cannot hold a mean closely
enough when it is far larger than the row's spread, so a mean has two parts: a first `estimate`, and
a `correction`, which is the mean of the differences from that estimate.
"""

import pypto_ops.language as pl
from pypto_ops.kernels.common.chunks import make_ring, make_scratch
from pypto_ops.kernels.rows.row_stats import (
    accumulate_sum,
    accumulate_sums,
    add_eps_and_rsqrt,
    finish_mean,
    make_statistic,
    reset,
)
from pypto_ops.kernels.tiling.rowwise import WIDE, fetch_chunk, read_chunk, segment

LARGEST = 3.4e38  # in fp32


def open_vector(pointer, dtype, tiling, shape, adds_one=0):
    """A stream of one value per column, such as a weight. It takes three lines of the UB."""
    width = shape[1]
    return pl.make_tuple(
        tensor=pl.make_tensor(pointer, [1, tiling.cols], [tiling.cols, 1], dtype=dtype),
        ring=make_ring([1, width], dtype, 1 if width == WIDE else 2),  # a wide one is loaded once
        line=make_scratch([1, width]),
        cols=tiling.cols,
        width=width,
        adds_one=adds_one,  # Gemma stores a weight's distance from one
    )


def read_vector(vector, dtype, col, is_loaded):
    """The vector's segment from `col` on, in fp32. `is_loaded` says that the UB still holds it."""
    if not is_loaded:
        cols = pl.min(vector.width, vector.cols - col)
        place = pl.make_tuple(offsets=[0, col], shape=[1, cols])
        fetch_chunk(vector.line, vector, dtype, place)
        if vector.adds_one != 0:
            pl.add(vector.line, vector.line, 1.0)
    return vector.line


def accumulate_squares(statistic, chunk, place, col, scratch):
    pl.set_validshape(scratch, place.shape)
    pl.mul(scratch, chunk, chunk)
    accumulate_sum(statistic, scratch, col)


def make_mean(shape, streamed):
    estimate = make_statistic(shape, streamed)
    return pl.make_tuple(estimate=estimate, correction=make_statistic(shape, streamed))


def reset_mean(mean, band):
    reset(mean.estimate, band)
    reset(mean.correction, band)


def subtract(value, chunk, statistic):
    pl.expand_sub(value, chunk, statistic.column, dim=0)
    return value


def accumulate_differences(mean, squares, value, chunk, place, col, scratch):
    """Sums value = chunk - estimate, and its squares. Squares of the chunk itself would cancel."""
    pl.set_validshape(scratch, place.shape)
    subtract(value, chunk, mean.estimate)
    pl.mul(scratch, value, value)
    accumulate_sums(mean.correction, value, squares, scratch, col)


def finish_variance(mean, squares, band):
    """Turns the sums of `accumulate_differences` into the correction and the variance."""
    finish_mean(mean.correction, band)
    finish_mean(squares, band)
    excess = mean.correction.running
    pl.set_validshape(excess, [1, band.rows])
    pl.mul(excess, mean.correction.line, mean.correction.line)
    pl.minimum(excess, excess, LARGEST)  # where squares overflow, inf - inf would be NaN
    pl.sub(squares.line, squares.line, excess)
    pl.maximum(squares.line, squares.line, 0.0)


def compute_stats(value, xs, dtype, band, mean, rstd, eps, centered, streamed, scratch):
    """Finds each row's `mean`, and `rstd` = 1 / sqrt(variance + eps).

    Unless the band is streamed, the tile that is returned holds it, less the mean's estimate.
    """
    reset(rstd, band)
    if centered:
        reset_mean(mean, band)
    if streamed:
        accumulate_segments(value, xs, dtype, band, mean, rstd, centered, scratch)
    else:
        whole = segment(band, 0)
        resident = read_chunk(xs, dtype, whole, value)
        if centered:
            accumulate_sum(mean.estimate, resident, 0)
            finish_mean(mean.estimate, band)
            accumulate_differences(mean, rstd, value, resident, whole, 0, scratch)
        else:
            accumulate_squares(rstd, resident, whole, 0, scratch)
    if centered:
        finish_variance(mean, rstd, band)
    else:
        finish_mean(rstd, band)
    add_eps_and_rsqrt(rstd, eps)
    return value if streamed or centered else resident


def accumulate_segments(value, xs, dtype, band, mean, squares, centered, scratch):
    """The sums that `compute_stats` needs, over rows that are wider than a chunk."""
    if centered:
        for col in pl.range(0, band.cols, band.width):
            accumulate_sum(mean.estimate, read_chunk(xs, dtype, segment(band, col), value), col)
        finish_mean(mean.estimate, band)
    for col in pl.range(0, band.cols, band.width):
        place = segment(band, col)
        chunk = read_chunk(xs, dtype, place, value)
        if centered:
            accumulate_differences(mean, squares, value, chunk, place, col, scratch)
        else:
            accumulate_squares(squares, chunk, place, col, scratch)


def normalize(value, resident, xs, dtype, place, mean, rstd, centered, streamed):
    """value = (x - mean) * rstd. `resident` is the tile that `compute_stats` returned."""
    if streamed:
        resident = read_chunk(xs, dtype, place, value)
    if streamed and centered:
        resident = subtract(value, resident, mean.estimate)
    if centered:
        resident = subtract(value, resident, mean.correction)
    pl.expand_mul(value, resident, rstd.column, dim=0)
