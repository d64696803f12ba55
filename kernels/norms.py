"""What the kernels of `layer_norm` and `rms_norm` share. Only the first centers its rows."""

import pypto_ops.language as pl
from pypto_ops.kernels.chunks import make_ring, make_scratch
from pypto_ops.kernels.rowwise import fetch_chunk, line_address, read_chunk, segment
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


def center(value, chunk, mean):
    """A pass of its own, because the mean of squares less the square of the mean would cancel."""
    pl.expand_sub(value, chunk, mean.column, dim=0)
    return value


def reread(value, xs, dtype, place, mean, centered):
    chunk = read_chunk(xs, dtype, place, value)
    if centered:
        return center(value, chunk, mean)
    return chunk


def measure(value, xs, dtype, band, mean, scale, eps, centered, streamed, scratch):
    """Finds each row's `mean`, and the `scale` that normalizes it.

    Returns the tile that holds the band with its means taken off, unless it is streamed.
    """
    reset(scale, band, 0.0)
    if centered:
        reset(mean, band, 0.0)
    if not streamed:
        whole = segment(band, 0)
        held = read_chunk(xs, dtype, whole, value)
        if centered:
            add_up(mean, held, 0)
            publish_mean(mean, band)
            held = center(value, held, mean)
        add_squares(scale, held, whole, 0, scratch)
        publish_inverse_root(scale, band, eps)
        return held

    if centered:
        for col in pl.range(0, band.cols, band.width):
            add_up(mean, read_chunk(xs, dtype, segment(band, col), value), col)
        publish_mean(mean, band)
    for col in pl.range(0, band.cols, band.width):
        place = segment(band, col)
        add_squares(scale, reread(value, xs, dtype, place, mean, centered), place, col, scratch)
    publish_inverse_root(scale, band, eps)
    return value


def normalize(value, held, xs, dtype, place, mean, scale, centered, streamed):
    """After `measure`, which gave `held`: value = (x - mean) * scale."""
    if streamed:
        held = reread(value, xs, dtype, place, mean, centered)
    pl.expand_mul(value, held, scale.column, dim=0)
