"""The vector side of a GEMM: each output tile is handed to the vector cores, to be finished there.

The cube core goes on to the next tile meanwhile. Every kernel with an epilogue has this loop, which
cannot be a helper because Huawei's front end takes no function as an argument:

    product = open_product(dtype, Split)
    first, end = my_tiles(cube, tiling)
    for index in pl.range(first, end):
        share = produce(product, cube, tiling, index)
        with pl.section_vector():
            for row in pl.range(0, share.rows, shape[0]):
                place = locate_chunk(share, row, shape)
                value = product_chunk(product, dtype, shape, row, place)
                ...
            release_ub(product)
    close_ub_channel(product)
"""

import pypto_ops.language as pl
from pypto_ops.kernels.common.cube import FOR_HUAWEIS_COMPILER, move_to_ub
from pypto_ops.kernels.common.handoff import (
    FIRST_UB_CHANNEL,
    acquire_ub,
    commit_ub,
    open_ub_channel,
    send_to_ub,
    wait_ub,
)
from pypto_ops.kernels.common.share import first_share, product_rows, rows_from
from pypto_ops.kernels.tiling.gemm import HALF_TILE, MAX_TILE, locate_tile, multiply, upper_rows
from pypto_ops.kernels.tiling.matrices import input_matrices
from pypto_ops.runtime.tilingkey import TilingKeyField

CHUNK_ROWS = 16  # unless a kernel has too many tiles for that


class EpilogueKey:
    # The first three are those of `GemmKey`.
    TransA = TilingKeyField(bits=1, values=[0, 1])
    TransB = TilingKeyField(bits=1, values=[0, 1])
    Overlap = TilingKeyField(bits=1, values=[0, 1])
    # 1: each vector core gets half of a tile's rows, and works through them in chunks.
    # 0: the first gets them all as one chunk, for targets that cannot slice an accumulator.
    Split = TilingKeyField(bits=1, values=[0, 1])


def input_tensor(pointer, dtype, tiling, number):
    """An input of the epilogue, which has the output's shape. A and B are numbers 0 and 1."""
    return input_matrices(pointer, dtype, tiling, number, tiling.m, tiling.n)


def chunk_shape(rows, split, width=MAX_TILE):
    return [rows if split else MAX_TILE, width]


def open_product(dtype, split, width=MAX_TILE, flag=FIRST_UB_CHANNEL):
    """The channel through which each vector core receives its share of an output tile."""
    kind = pl.TileType(shape=[product_rows(MAX_TILE, split), width], dtype=dtype)
    memory = pl.make_tile(kind)
    with pl.section_cube():
        tile = pl.make_tile_group(type=kind, addrs=memory, mutex_ids="auto", depth=1).current()
    with pl.section_vector():
        tile = memory
    return open_ub_channel(tile, flag, split)


def produce(product, cube, tiling, index):
    """Computes an output tile and hands it over. Returns where this vector core's share lies."""
    at = locate_tile(cube, tiling, index)
    with pl.section_cube():
        sums = multiply(cube, at)
        if cube.overlap and at.rows > HALF_TILE:
            # Each vector core gets one accumulator.
            acquire_ub(product)
            move_to_ub(product.tile, sums.upper, sums.rows, at.cols, pl.AccToVecMode.SingleModeVec0)
            lower_rows = at.rows - sums.rows
            move_to_ub(
                product.tile, sums.lower, lower_rows, at.cols, pl.AccToVecMode.SingleModeVec1
            )
            commit_ub(product)
        else:
            send_to_ub(product, sums.upper, at.rows, at.cols)
    with pl.section_vector():
        wait_ub(product)
    is_tall = cube.overlap and at.rows > HALF_TILE
    return share_of(at, upper_rows(at.rows) if is_tall else first_share(at.rows, product.split))


def share_of(at, first_rows):
    """This vector core's part of the tile at `at`, if the first core gets `first_rows`."""
    mine = rows_from(at.rows, first_rows)
    return pl.make_tuple(
        outer=at.outer,
        inner=at.inner,
        row=at.row + mine.offset,
        col=at.col,
        rows=mine.rows,
        cols=at.cols,
    )


def locate_chunk(share, row, shape):
    """The place, in the output, of the chunk that starts at the share's `row`."""
    return pl.make_tuple(
        offsets=[share.outer, share.inner, share.row + row, share.col],
        shape=[pl.min(shape[0], share.rows - row), share.cols],
    )


def product_chunk(product, dtype, shape, row, place):
    """That chunk of the product, which the epilogue may overwrite.

    To Huawei's compiler a slice has the type of the whole tile, and `select` takes only one type.
    """
    tile = product.tile
    if FOR_HUAWEIS_COMPILER:
        kind = pl.TileType(shape=shape, dtype=dtype, valid_shape=[-1, -1])
        count = product_rows(MAX_TILE, product.split) // shape[0]
        chunks = pl.make_tile_group(type=kind, addrs=tile, depth=count)
        chunk = chunks[row // shape[0]]
    else:
        chunk = tile[row : row + place.shape[0], 0 : place.shape[1]]
    pl.set_validshape(chunk, place.shape)
    return chunk
