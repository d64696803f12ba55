"""One number for each row of a band, such as its sum, gathered over the row's segments.

Reductions write, and broadcasts read, a DN `column`. Arithmetic needs an ND tile, so the number is
worked on in `value`, whose rows hold one valid element each. Publishing brings it back.
"""

import pypto_ops.language as pl
from pypto_ops.kernels.chunks import clear, make_column, make_scratch
from pypto_ops.kernels.rowwise import ROOM_BYTES

BLOCK = 8  # fp32 elements in 32 bytes, the least that a tile's line can hold
STATISTIC_BYTES = 2560
# A streamed sum is set aside after this many columns, so that few additions round a large total.
RUN = 8 * 4096


def make_statistic(shape, streamed, number):
    """The end of the UB has room for four. A streamed band is low, so `earlier` fits too."""
    height = (shape[0] + BLOCK - 1) // BLOCK * BLOCK
    address = ROOM_BYTES + number * STATISTIC_BYTES
    values = address + 4 * (height + BLOCK)
    return pl.make_tuple(
        column=make_column(height, address),
        unused=make_scratch([1, BLOCK], address + 4 * height),  # `pl.sum` asks for one
        value=make_scratch([height, BLOCK], values),
        earlier=make_scratch([height if streamed else 1, BLOCK], values + 4 * BLOCK * height),
        streamed=streamed,
    )


def reset(statistic, band, initial):
    pl.set_validshape(statistic.column, [band.rows, 1])
    pl.set_validshape(statistic.value, [band.rows, 1])
    pl.expands(statistic.value, initial)
    if statistic.streamed:
        clear(statistic.earlier, [band.rows, 1])


def add_up(statistic, chunk, col):
    if statistic.streamed:
        if col % RUN == 0:
            pl.add(statistic.earlier, statistic.earlier, statistic.value)
            pl.expands(statistic.value, 0.0)
    pl.sum(statistic.column, chunk, statistic.unused, dim=0)
    pl.row_expand_add(statistic.value, statistic.value, statistic.column)


def keep_largest(statistic, chunk, scratch):
    pl.maximum(statistic.column, chunk, scratch, dim=0)
    pl.expand_max(statistic.value, statistic.value, statistic.column, dim=0)


def publish(statistic):
    pl.sum(statistic.column, statistic.value, statistic.unused, dim=0)


def finish_sum(statistic):
    if statistic.streamed:
        pl.add(statistic.value, statistic.value, statistic.earlier)
    return statistic.value


def publish_sum(statistic):
    finish_sum(statistic)
    publish(statistic)


def publish_mean(statistic, band):
    pl.div(statistic.value, finish_sum(statistic), band.cols * 1.0)
    publish(statistic)


def publish_inverse_root(statistic, band, eps):
    """1 / sqrt(mean + eps)"""
    pl.div(statistic.value, finish_sum(statistic), band.cols * 1.0)
    pl.add(statistic.value, statistic.value, eps)
    pl.rsqrt(statistic.value, statistic.value)
    publish(statistic)
