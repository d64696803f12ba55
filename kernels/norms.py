"""What the kernels of `layer_norm` and `rms_norm` share. Only the first centers its rows."""

import pypto_ops.language as pl
from pypto_ops.kernels import chunks, rowwise, statistics
from pypto_ops.runtime.tilingkey import TilingKeyField


class WeightedKey(rowwise.ReductionKey):
    HasWeight = TilingKeyField(bits=1, values=[0, 1])


def open_vector(pointer, dtype, tiling, shape, cells, line):
    """A stream of one row, such as a weight. Of its three lines, the last holds it in fp32."""
    width = shape[1]
    return pl.make_tuple(
        tensor=pl.make_tensor(pointer, [1, tiling.cols], [tiling.cols, 1], dtype=dtype),
        ring=chunks.make_ring(
            [1, width], dtype, rowwise.line_address(shape, cells, line), cells + line
        ),
        line=chunks.make_scratch([1, width], rowwise.line_address(shape, cells, line + 2)),
        cols=tiling.cols,
        width=width,
    )


def line_at(vector, dtype, col, is_held):
    """The vector's segment from `col` on. One that fits a chunk is read for a core's first band."""
    if not is_held:
        cols = pl.min(vector.width, vector.cols - col)
        place = pl.make_tuple(offsets=[0, col], shape=[1, cols])
        rowwise.fetch(vector.line, vector, dtype, place)
    return vector.line


def add_squares(statistic, chunk, place, scratch):
    pl.set_validshape(scratch, place.shape)
    pl.mul(scratch, chunk, chunk)
    statistics.add_up(statistic, scratch)


def measure(value, xs, dtype, band, mean, scale, eps, centered, streamed, scratch):
    """Finds each row's `mean`, and the `scale` that normalizes it.

    Unless the band is streamed, it is left in `value` with its means taken off.
    """
    if centered:
        statistics.start(mean, band, 0.0)
        for col in pl.range(0, band.cols, band.width):
            rowwise.fetch(value, xs, dtype, rowwise.segment(band, col))
            statistics.add_up(mean, value)
        statistics.publish_mean(mean, band)

    # A second pass, because the mean of squares less the square of the mean would cancel.
    statistics.start(scale, band, 0.0)
    for col in pl.range(0, band.cols, band.width):
        place = rowwise.segment(band, col)
        if streamed or not centered:
            rowwise.fetch(value, xs, dtype, place)
        if centered:
            pl.expand_sub(value, value, mean.column, dim=0)
        add_squares(scale, value, place, scratch)
    statistics.publish_inverse_root(scale, band, eps)


def normalize(value, xs, dtype, place, mean, scale, centered, streamed):
    """After `measure`: value = (x - mean) * scale."""
    if streamed:
        rowwise.fetch(value, xs, dtype, place)
        if centered:
            pl.expand_sub(value, value, mean.column, dim=0)
    pl.expand_mul(value, value, scale.column, dim=0)
