"""What the kernels of `layer_norm` and `rms_norm` share. Only the first centers its rows."""

import pypto_ops.language as pl
from pypto_ops.kernels.chunks import make_ring, make_scratch
from pypto_ops.kernels.rowwise import fetch_chunk, line_address, segment
from pypto_ops.kernels.statistics import add_up, publish_inverse_root, publish_mean, reset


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


def measure(value, xs, dtype, band, mean, scale, eps, centered, streamed, scratch):
    """Finds each row's `mean`, and the `scale` that normalizes it.

    Unless the band is streamed, it is left in `value` with its means taken off.
    """
    if centered:
        reset(mean, band, 0.0)
        for col in pl.range(0, band.cols, band.width):
            fetch_chunk(value, xs, dtype, segment(band, col))
            add_up(mean, value, col)
        publish_mean(mean, band)

    # A second pass, because the mean of squares less the square of the mean would cancel.
    reset(scale, band, 0.0)
    for col in pl.range(0, band.cols, band.width):
        place = segment(band, col)
        if streamed or not centered:
            fetch_chunk(value, xs, dtype, place)
        if centered:
            pl.expand_sub(value, value, mean.column, dim=0)
        add_squares(scale, value, place, col, scratch)
    publish_inverse_root(scale, band, eps)


def normalize(value, xs, dtype, place, mean, scale, centered, streamed):
    """After `measure`: value = (x - mean) * scale."""
    if streamed:
        fetch_chunk(value, xs, dtype, place)
        if centered:
            pl.expand_sub(value, value, mean.column, dim=0)
    pl.expand_mul(value, value, scale.column, dim=0)
