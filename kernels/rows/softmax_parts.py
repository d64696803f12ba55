"""The softmax of a few long rows, each of which is shared among several cores.

Each block has one part of one row. The first kernel stores the part's maximum and sum. The second
merges those of the whole row, in a fixed order, and writes its part of the result.
"""

import pypto_ops.language as pl
from pypto_ops.kernels.common.chunks import load, make_ring, make_scratch, write
from pypto_ops.kernels.common.share import ceil_div
from pypto_ops.kernels.rows.row_stats import ALIGNMENT, make_statistic, reset
from pypto_ops.kernels.rows.softmax import scan_segments, write_segments
from pypto_ops.kernels.tiling.rowwise import (
    WIDTHS,
    RowTiling,
    count_bands,
    locate_band,
    open_input,
    open_output,
)

WIDTH = WIDTHS[-1]
MAX_PARTS = 64


def my_part(tiling, parts):
    """Its `number` in its `row`, its `first_col`, and a `band` that ends where the part does."""
    row = pl.get_block_idx() // parts
    number = pl.get_block_idx() % parts
    whole = locate_band(tiling, WIDTH, row)
    segments = ceil_div(tiling.cols, WIDTH)
    band = pl.make_tuple(
        outer=whole.outer,
        inner=whole.inner,
        row=whole.row,
        rows=1,
        cols=pl.min(tiling.cols, segments * (number + 1) // parts * WIDTH),
        width=WIDTH,
    )
    first_col = segments * number // parts * WIDTH
    return pl.make_tuple(row=row, number=number, first_col=first_col, band=band)


def view_statistics(pointer, tiling, parts):
    """For each row, the maxima of its parts, and then their sums."""
    return pl.make_tensor(pointer, [count_bands(tiling), 2, parts])


def place_of(row, statistic, first, count):
    return pl.make_tuple(offsets=[row, statistic, first], shape=[1, count])


@pl.jit(datatype={"x": "dtype"})
def scan_softmax_parts(
    x: pl.Ptr[pl.DT_UINT8],
    statistics: pl.Ptr[pl.DT_FP32],
    lowest: pl.DT_FP32,
    parts: pl.DT_INT64,
    tiling: RowTiling,
):
    shape = [1, WIDTH]
    xs = open_input(x, dtype, tiling, 0, shape)
    results = view_statistics(statistics, tiling, parts)
    ring = make_ring([1, ALIGNMENT], pl.DT_FP32)
    value = make_scratch(shape)
    row_max = make_statistic(shape, True)
    row_sum = make_statistic(shape, True)
    with pl.section_vector():
        part = my_part(tiling, parts)
        scan_segments(xs, dtype, part.band, part.first_col, value, row_max, row_sum, lowest)
        write(ring, results, pl.DT_FP32, place_of(part.row, 0, part.number, 1), row_max.line)
        write(ring, results, pl.DT_FP32, place_of(part.row, 1, part.number, 1), row_sum.line)


@pl.jit(datatype={"x": "dtype"})
def write_softmax_parts(
    x: pl.Ptr[pl.DT_UINT8],
    statistics: pl.Ptr[pl.DT_FP32],
    out: pl.Ptr[pl.DT_UINT8],
    parts: pl.DT_INT64,
    tiling: RowTiling,
):
    shape = [1, WIDTH]
    xs = open_input(x, dtype, tiling, 0, shape)
    result = open_output(out, dtype, tiling, shape)
    known = view_statistics(statistics, tiling, parts)
    ring = make_ring([1, MAX_PARTS], pl.DT_FP32)
    value = make_scratch(shape)
    row_max = make_statistic(shape, False)
    row_sum = make_statistic(shape, False)
    with pl.section_vector():
        part = my_part(tiling, parts)
        reset(row_max, part.band)
        reset(row_sum, part.band)
        maxima = load(ring, known, place_of(part.row, 0, 0, parts))
        sums = load(ring, known, place_of(part.row, 1, 0, parts))
        pl.maximum(row_max.column, maxima, row_max.tmp, dim=0)
        pl.expand_sub(maxima, maxima, row_max.column, dim=0)
        pl.exp(maxima, maxima)
        pl.mul(sums, sums, maxima)
        pl.sum(row_sum.column, sums, row_sum.tmp, dim=0)
        write_segments(xs, result, dtype, part.band, part.first_col, value, row_max, row_sum)
