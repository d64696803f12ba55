"""Products of *groups*: runs of rows, whose ends are running totals that only the device knows.

Both kernels are the GEMM of `tiling/gemm.py`, with the groups as its inner batch axis. The cube
cores multiply, and the vector cores write the zeros that no product covers.
"""

import pypto_ops.language as pl
from pypto_ops.kernels.common.chunks import make_ring
from pypto_ops.kernels.common.indices import read_index, view_indices
from pypto_ops.kernels.common.share import ceil_div, my_block, my_share, row_share
from pypto_ops.kernels.tiling.gemm import (
    MAX_TILE,
    GemmTiling,
    locate_tile,
    multiply,
    my_tiles,
    output_tensor,
    set_up_cube,
    store_sums,
)
from pypto_ops.runtime.tilingkey import TilingKeyField

ZERO_ROWS = 16


class GroupedKey:
    # The first two are those of `GemmKey`.
    TransB = TilingKeyField(bits=1, values=[0, 1])
    Overlap = TilingKeyField(bits=1, values=[0, 1])
    # Whether a bad running total stops the launch. Otherwise it is clamped.
    Traps = TilingKeyField(bits=1, values=[0, 1])


class WeightGradKey:
    Overlap = TilingKeyField(bits=1, values=[0, 1])


def end_of(ends, group, start, rows, traps):
    """The end of a group, which lies between `start` and `rows`."""
    given = read_index(ends, group)
    end = pl.min(pl.max(given, start), rows)
    if traps and end != given:
        pl.trap()  # offs is negative, falls, or passes the last row
    return end


def make_zeros(dtype):
    zeros = make_ring([ZERO_ROWS, MAX_TILE], dtype, 1).current()
    pl.expands(zeros, 0.0)
    return zeros


def store_zeros(result, zeros, inner, row, col, rows, cols):
    """Fills an output tile. Each vector core takes half of it."""
    mine = row_share(rows, 1)
    for step in pl.range(0, mine.rows, ZERO_ROWS):
        pl.set_validshape(zeros, [pl.min(ZERO_ROWS, mine.rows - step), cols])
        pl.store(result, zeros, [0, inner, row + mine.offset + step, col])


def count_group_tiles(ends, tiling):
    down = 0
    start = 0
    for group in pl.range(0, tiling.inner):
        end = end_of(ends, group, start, tiling.m, 0)
        down = down + ceil_div(end - start, tiling.tile_m)
        start = end
    return down * ceil_div(tiling.n, tiling.tile_n)


def locate_in_group(cube, tiling, group, start, rows, index):
    """With `Overlap` a group's tiles are equally high, since a short one would wait for loads."""
    across = ceil_div(tiling.n, tiling.tile_n)
    down = ceil_div(rows, tiling.tile_m)
    height = tiling.tile_m
    if cube.overlap:
        height = pl.min(height, ceil_div(rows, 16 * down) * 16)
    # Consecutive tiles share their rows, unless B is the operand that a CPU has to pack.
    by_rows = cube.overlap or cube.trans_b
    row = (index // across if by_rows else index % down) * height
    col = (index % across if by_rows else index // down) * tiling.tile_n
    return pl.make_tuple(
        outer=0,
        inner=group,
        row=start + row,
        col=col,
        rows=pl.min(height, rows - row),
        cols=pl.min(tiling.tile_n, tiling.n - col),
        k=tiling.k,
    )


@pl.jit(tiling_key=GroupedKey, datatype={"a": "dtype"})
def grouped_mm(
    a: pl.Ptr[pl.DT_UINT8],
    b: pl.Ptr[pl.DT_UINT8],
    offs: pl.Ptr[pl.DT_UINT8],
    out: pl.Ptr[pl.DT_UINT8],
    index_bytes: pl.DT_INT64,
    tiling: GemmTiling,
):
    """out[group's rows] = a[group's rows] @ b[group].

    Every block walks through the groups and numbers their tiles. With `Overlap` the blocks take
    the tiles in turn, which spreads a large group over all of them. Otherwise each takes a run.
    """
    cube = set_up_cube(a, b, dtype, tiling, 0, TransB, Overlap)
    ends = view_indices(offs, tiling.inner, index_bytes)
    m, n = tiling.m, tiling.n
    result = pl.make_tensor(out, [1, tiling.inner, m, n], [0, 0, n, 1], dtype=dtype)
    across = ceil_div(n, tiling.tile_n)

    with pl.section_cube():
        if Overlap:
            mine, limit, step = my_block(), m * across, pl.get_block_num()
        else:
            mine, limit = my_share(count_group_tiles(ends, tiling))
            step = 1
        start = 0
        passed = 0  # the tiles of earlier groups
        for group in pl.range(0, tiling.inner):
            end = end_of(ends, group, start, m, Traps)
            reached = passed + ceil_div(end - start, tiling.tile_m) * across
            for index in pl.range(mine, pl.min(reached, limit), step):
                at = locate_in_group(cube, tiling, group, start, end - start, index - passed)
                store_sums(result, cube, multiply(cube, at), at)
            mine = mine + ceil_div(pl.max(reached, mine) - mine, step) * step
            start = end
            passed = reached

    with pl.section_vector():
        zeros = make_zeros(dtype)
        used = end_of(ends, tiling.inner - 1, 0, m, 0)
        first, last = my_share(ceil_div(m - used, tiling.tile_m) * across)
        for tile in pl.range(first, last):
            row = used + tile // across * tiling.tile_m
            col = tile % across * tiling.tile_n
            rows, cols = pl.min(tiling.tile_m, m - row), pl.min(tiling.tile_n, n - col)
            store_zeros(result, zeros, 0, row, col, rows, cols)


@pl.jit(tiling_key=WeightGradKey, datatype={"a": "dtype"})
def grouped_weight_grad(
    a: pl.Ptr[pl.DT_UINT8],
    b: pl.Ptr[pl.DT_UINT8],
    offs: pl.Ptr[pl.DT_UINT8],
    out: pl.Ptr[pl.DT_UINT8],
    index_bytes: pl.DT_INT64,
    tiling: GemmTiling,
):
    """out[group] = a[group's rows].T @ b[group's rows]. The forward pass has checked `offs`."""
    cube = set_up_cube(a, b, dtype, tiling, 1, 0, Overlap)
    ends = view_indices(offs, tiling.inner, index_bytes)
    result = output_tensor(out, dtype, tiling)
    with pl.section_vector():
        zeros = make_zeros(dtype)

    first, last = my_tiles(cube, tiling)
    for index in pl.range(first, last):
        tile = locate_tile(cube, tiling, index)
        start = 0
        if tile.inner > 0:
            start = end_of(ends, tile.inner - 1, 0, tiling.k, 0)
        depth = end_of(ends, tile.inner, start, tiling.k, 0) - start
        at = pl.make_tuple(
            outer=0,
            inner=tile.inner,
            row=tile.row,
            col=tile.col,
            rows=tile.rows,
            cols=tile.cols,
            k=depth,
        )
        with pl.section_cube():
            if depth > 0:
                store_sums(result, cube, multiply(cube, at, start), at)
        with pl.section_vector():
            if depth == 0:
                store_zeros(result, zeros, at.inner, at.row, at.col, at.rows, at.cols)
