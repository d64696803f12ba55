"""One number for each row of a band, such as its sum, gathered over the row's segments.

Reductions write, and broadcasts read, a DN `column`. Arithmetic needs an ND tile, so it is done on
`line`, which is the same bytes. Only the vector pipe touches these tiles, so they need no mutex.
"""

import pypto_ops.language as pl
from pypto_ops.kernels.common.chunks import clear, make_column, make_scratch
from pypto_ops.kernels.tiling.rowwise import ROOM_BYTES

BLOCK = 8  # fp32 elements in 32 bytes, the least that a tile's line can hold
# A streamed sum is set aside after this many columns, so that few additions round a large total.
RUN = 8 * 4096


def make_statistic(shape, streamed, number):
    """The end of the UB has room for six. Only a streamed one has bytes for `earlier`."""
    height = (shape[0] + BLOCK - 1) // BLOCK * BLOCK
    lines = 3 if streamed else 2
    address = ROOM_BYTES + number * 4 * (lines * height + BLOCK)
    return pl.make_tuple(
        column=make_column(height, address),
        line=make_scratch([1, height], address),
        running=make_scratch([1, height], address + 4 * height),
        earlier=make_scratch([1, height], address + 8 * height),
        unused=make_scratch([1, BLOCK], address + 4 * lines * height),  # `pl.sum` asks for one
        streamed=streamed,
    )


def reset(statistic, band, initial):
    pl.set_validshape(statistic.column, [band.rows, 1])
    pl.set_validshape(statistic.line, [1, band.rows])
    if statistic.streamed:
        pl.set_validshape(statistic.running, [1, band.rows])
        pl.expands(statistic.running, initial)
        clear(statistic.earlier, [1, band.rows])


def add_up(statistic, chunk, col):
    pl.sum(statistic.column, chunk, statistic.unused, dim=0)
    carry(statistic, col)


def add_up_both(first, first_chunk, second, second_chunk, col):
    pl.sum(first.column, first_chunk, first.unused, dim=0)
    pl.sum(second.column, second_chunk, second.unused, dim=0)
    carry(first, col)
    carry(second, col)


def carry(statistic, col):
    if statistic.streamed:
        if col % RUN == 0:
            pl.add(statistic.earlier, statistic.earlier, statistic.running)
            pl.expands(statistic.running, 0.0)
        pl.add(statistic.running, statistic.running, statistic.line)


def keep_largest(statistic, chunk, scratch):
    """For a streamed band."""
    pl.maximum(statistic.column, chunk, scratch, dim=0)
    pl.maximum(statistic.running, statistic.running, statistic.line)


def publish_largest(statistic):
    pl.move(statistic.line, statistic.running)


def publish_sum(statistic):
    if statistic.streamed:
        pl.add(statistic.line, statistic.running, statistic.earlier)


def publish_mean(statistic, band):
    publish_sum(statistic)
    pl.div(statistic.line, statistic.line, band.cols * 1.0)


def publish_inverse_root(statistic, band, eps):
    """1 / sqrt(mean + eps)"""
    publish_mean(statistic, band)
    invert_root(statistic, eps)


def invert_root(statistic, eps):
    pl.add(statistic.line, statistic.line, eps)
    pl.rsqrt(statistic.line, statistic.line)
