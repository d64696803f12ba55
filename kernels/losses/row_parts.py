"""How the cross-entropy kernels share their logits: each job is one *part* of one row.

A part fits the UB, so it is read once, and a few long rows still occupy every core. A launch may
see only a *slab* of the logits, which is some of the classes of every row.
"""

from dataclasses import dataclass

import pypto_ops.language as pl
from pypto_ops.kernels.common.share import ceil_div

MAX_WIDTH = 8192  # of a part
BLOCK = 16  # the fewest elements of any float dtype that a tile's row can hold


@dataclass
class LossTiling:
    """The logits are [rows // inner, inner, cols]. A tensor of one value per row is contiguous."""

    rows: int
    inner: int
    cols: int
    outer_stride: int
    inner_stride: int
    first_class: int  # that of the slab's first column, a multiple of `width`
    classes: int  # of all slabs
    width: int  # of a part
    target_bytes: int
    ignore_index: int


def view_logits(pointer, dtype, tiling):
    shape = [tiling.rows // tiling.inner, tiling.inner, tiling.cols]
    strides = [tiling.outer_stride, tiling.inner_stride, 1]
    return pl.make_tensor(pointer, shape, strides, dtype=dtype)


def view_line(pointer, count):
    return pl.make_tensor(pointer, [1, count], [count, 1])


def place_in_line(first, count):
    return pl.make_tuple(offsets=[0, first], shape=[1, count])


def parts_per_row(tiling):
    """A row of no classes has one, so that its target is still checked."""
    return ceil_div(tiling.cols + (1 if tiling.cols == 0 else 0), tiling.width)


def count_jobs(tiling):
    return tiling.rows * parts_per_row(tiling)


def locate_part(tiling, index):
    col = index % parts_per_row(tiling) * tiling.width
    return pl.make_tuple(
        row=index // parts_per_row(tiling),
        col=col,
        cols=pl.min(tiling.width, tiling.cols - col),
        first_class=tiling.first_class + col,
    )


def place_in_row(tiling, row, col, cols):
    return pl.make_tuple(offsets=[row // tiling.inner, row % tiling.inner, col], shape=[1, cols])


def holds(part, target):
    """No part holds a target that is out of range, so nothing is accessed there."""
    return target >= part.first_class and target < part.first_class + part.cols


def place_of_target(tiling, part, target):
    return place_in_row(tiling, part.row, target - tiling.first_class, 1)
