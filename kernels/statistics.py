"""One number for each row of a band, such as its sum, gathered over the row's segments.

Reductions write, and broadcasts read, a DN `column`. Arithmetic needs an ND tile, so the number is
worked on in `value`, whose rows hold one valid element each. `publish` brings it back.
"""

import pypto_ops.language as pl
from pypto_ops.kernels.chunks import make_column, make_scratch
from pypto_ops.kernels.rowwise import MAX_HEIGHT, ROOM_BYTES

BLOCK = 8  # fp32 elements in 32 bytes, the least that a tile's line can hold
COLUMN_BYTES = 4 * MAX_HEIGHT
STATISTIC_BYTES = (BLOCK + 2) * COLUMN_BYTES


def make_statistic(shape, number):
    """The end of the UB has room for four."""
    address = ROOM_BYTES + number * STATISTIC_BYTES
    height = (shape[0] + BLOCK - 1) // BLOCK * BLOCK
    return pl.make_tuple(
        column=make_column(height, address),
        unused=make_scratch([1, BLOCK], address + COLUMN_BYTES),  # `pl.sum` asks for one
        value=make_scratch([height, BLOCK], address + 2 * COLUMN_BYTES),
    )


def reset(statistic, band, initial):
    pl.set_validshape(statistic.column, [band.rows, 1])
    pl.set_validshape(statistic.value, [band.rows, 1])
    pl.expands(statistic.value, initial)


def add_up(statistic, chunk):
    pl.sum(statistic.column, chunk, statistic.unused, dim=0)
    pl.row_expand_add(statistic.value, statistic.value, statistic.column)


def keep_largest(statistic, chunk, scratch):
    pl.maximum(statistic.column, chunk, scratch, dim=0)
    pl.expand_max(statistic.value, statistic.value, statistic.column, dim=0)


def publish(statistic):
    pl.sum(statistic.column, statistic.value, statistic.unused, dim=0)


def publish_mean(statistic, band):
    pl.div(statistic.value, statistic.value, band.cols * 1.0)
    publish(statistic)


def publish_inverse_root(statistic, band, eps):
    """1 / sqrt(mean + eps)"""
    pl.div(statistic.value, statistic.value, band.cols * 1.0)
    pl.add(statistic.value, statistic.value, eps)
    pl.rsqrt(statistic.value, statistic.value)
    publish(statistic)
