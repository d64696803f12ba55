"""Copies each token to the rows of its choices, which are stably sorted by expert.

A *choice* is one of a token's k experts. This is a counting sort in two launches, which give each
block the same run of choices. `count_choices` fills a table with how many of each block's choices
lie below each expert. From that, `permute` knows where its rows of each expert start.
"""

from dataclasses import dataclass

import pypto_ops.language as pl
from pypto_ops.kernels.common.chunks import clear, load, make_ring, make_scratch, take, write
from pypto_ops.kernels.common.indices import read_index, view_indices
from pypto_ops.kernels.common.share import ceil_div, my_block, my_share
from pypto_ops.kernels.tiling.rowwise import as_column
from pypto_ops.runtime.tilingkey import TilingKeyField

MAX_EXPERTS = 1024
MAX_TOP_K = 1024
MAX_CHOICES = 2**24  # up to which fp32 counts exactly
BOUNDS, CHOICES = 32, 1024  # that are compared at once
TABLE_ROWS = 8  # that are added at once
WIDTH = 4096  # of a segment of a token


class TrapKey:
    # Whether an index that is out of range stops the launch.
    Traps = TilingKeyField(bits=1, values=[0, 1])


@dataclass
class PermuteTiling:
    tokens: int
    top_k: int
    experts: int
    width: int
    pitch: int  # of x
    index_bytes: int


def view_table(pointer, tiling):
    """A row for each block, and a column for each bound from 0 to the number of experts."""
    bounds = tiling.experts + 1
    return pl.make_tensor(pointer, [pl.get_block_num(), bounds], [bounds, 1])


@pl.jit(datatype={"experts": "dtype"})
def count_choices(experts: pl.Ptr[pl.DT_UINT8], table: pl.Ptr[pl.DT_FP32], tiling: PermuteTiling):
    count = tiling.tokens * tiling.top_k
    chosen = pl.make_tensor(experts, [1, count], [count, 1], dtype=dtype)
    counts = view_table(table, tiling)
    in_ring = make_ring([1, CHOICES], dtype)
    out_ring = make_ring([1, BOUNDS], pl.DT_FP32)
    choices = make_scratch([1, CHOICES])
    is_below = make_scratch([BOUNDS, CHOICES])
    tmp = make_scratch([1, CHOICES])
    numbers = pl.make_tile(pl.TileType(shape=[1, BOUNDS], dtype=pl.DT_INT32))
    bounds = make_scratch([1, BOUNDS])
    sums = make_scratch([1, BOUNDS])
    total = make_scratch([1, BOUNDS])
    bound_column = as_column(bounds, BOUNDS)
    sum_column = as_column(sums, BOUNDS)

    with pl.section_vector():
        first, end = my_share(count)
        for bound in pl.range(0, tiling.experts + 1, BOUNDS):
            rows = pl.min(BOUNDS, tiling.experts + 1 - bound)
            pl.fill_index(numbers, bound)
            pl.cast(bounds, numbers, mode=pl.RoundMode.CAST_RINT)
            pl.set_validshape(bound_column, [rows, 1])
            pl.set_validshape(sum_column, [rows, 1])
            pl.set_validshape(sums, [1, rows])
            clear(total, [1, rows])
            for choice in pl.range(first, end, CHOICES):
                cols = pl.min(CHOICES, end - choice)
                loaded = load(in_ring, chosen, pl.make_tuple(offsets=[0, choice], shape=[1, cols]))
                pl.set_validshape(choices, [1, cols])
                pl.cast(choices, loaded, mode=pl.RoundMode.CAST_RINT)
                # As in `permute`, an expert that is out of range counts as the nearest one.
                pl.maximum(choices, choices, 0.0)
                pl.minimum(choices, choices, tiling.experts - 1)

                # Between whole numbers, `choice < bound` is `bound - choice` clamped to 0 or 1.
                clear(is_below, [rows, cols])
                pl.expand_sub(is_below, is_below, choices, dim=1)
                pl.row_expand_add(is_below, is_below, bound_column)
                pl.maximum(is_below, is_below, 0.0)
                pl.minimum(is_below, is_below, 1.0)
                pl.sum(sum_column, is_below, tmp, dim=0)
                pl.add(total, total, sums)
            place = pl.make_tuple(offsets=[my_block(), bound], shape=[1, rows])
            write(out_ring, counts, pl.DT_FP32, place, total)


def add_counts(adder, counts, first, end, col, cols):
    """Adds the table's rows from `first` up to `end`, from column `col` on, to `adder.total`."""
    for row in pl.range(first, end, TABLE_ROWS):
        place = pl.make_tuple(offsets=[row, col], shape=[pl.min(TABLE_ROWS, end - row), cols])
        pl.sum(adder.sums, load(adder.ring, counts, place), adder.tmp, dim=1)
        pl.add(adder.total, adder.total, adder.sums)


def find_first_rows(next_rows, counts, experts):
    """Before a block's rows of an expert come all lower experts', and earlier blocks' of that."""
    ring = make_ring([TABLE_ROWS, MAX_EXPERTS], pl.DT_FP32, 4)
    tmp = make_scratch([TABLE_ROWS, MAX_EXPERTS])
    sums = make_scratch([1, MAX_EXPERTS])
    total = make_scratch([1, MAX_EXPERTS])
    adder = pl.make_tuple(ring=ring, tmp=tmp, sums=sums, total=total)
    pl.set_validshape(sums, [1, experts])
    clear(total, [1, experts])
    add_counts(adder, counts, 0, my_block(), 1, experts)
    add_counts(adder, counts, my_block(), pl.get_block_num(), 0, experts)
    pl.set_validshape(next_rows, [1, experts])
    pl.cast(next_rows, total, mode=pl.RoundMode.CAST_RINT)


@pl.jit(tiling_key=TrapKey, datatype={"x": "dtype"})
def permute(
    x: pl.Ptr[pl.DT_UINT8],
    experts: pl.Ptr[pl.DT_UINT8],
    table: pl.Ptr[pl.DT_FP32],
    rows: pl.Ptr[pl.DT_UINT8],
    offs: pl.Ptr[pl.DT_INT32],
    index: pl.Ptr[pl.DT_INT32],
    tiling: PermuteTiling,
):
    """Scalar code hands out the rows, while the transfers of earlier tokens are under way."""
    top_k, width = tiling.top_k, tiling.width
    count = tiling.tokens * top_k
    tokens = pl.make_tensor(x, [tiling.tokens, width], [tiling.pitch, 1], dtype=dtype)
    chosen = view_indices(experts, count, tiling.index_bytes)
    counts = view_table(table, tiling)
    result = pl.make_tensor(rows, [count, width], [width, 1], dtype=dtype)
    ends = pl.make_tensor(offs, [1, tiling.experts], [tiling.experts, 1])
    indices = pl.make_tensor(index, [1, count], [count, 1])
    token_ring = make_ring([1, WIDTH], dtype, 4)
    index_ring = make_ring([1, MAX_TOP_K], pl.DT_INT32)
    cursors = make_ring([1, MAX_EXPERTS], pl.DT_INT32, 1)

    with pl.section_vector():
        next_rows = cursors.current()
        find_first_rows(next_rows, counts, tiling.experts)
        first, end = my_share(count)
        for token in pl.range(first // top_k, ceil_div(end, top_k)):
            start = pl.max(first, token * top_k)
            copies = pl.min(end, (token + 1) * top_k) - start
            place = pl.make_tuple(offsets=[0, start], shape=[1, copies])
            token_rows = take(index_ring, place)
            for j in pl.range(0, copies):
                given = read_index(chosen, start + j)
                expert = pl.min(pl.max(given, 0), tiling.experts - 1)
                if Traps and expert != given:
                    pl.trap()  # an expert is negative, or not below num_experts
                row = pl.getval(next_rows, expert)
                pl.setval(next_rows, expert, row + 1)
                pl.setval(token_rows, j, row)
            for col in pl.range(0, width, WIDTH):
                segment = pl.make_tuple(offsets=[token, col], shape=[1, pl.min(WIDTH, width - col)])
                tile = load(token_ring, tokens, segment)
                for j in pl.range(0, copies):
                    pl.store(result, tile, [pl.getval(token_rows, j), col])
            pl.store(indices, token_rows, place.offsets)
        if my_block() + 1 == pl.get_block_num():  # whose rows end each expert's
            pl.store(ends, next_rows, [0, 0])
