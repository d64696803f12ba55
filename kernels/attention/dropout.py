"""Dropout of attention's probabilities.

Whether one is kept is a hash of the seed, its head, its query and its key. So the backward pass
finds the same choices again, and they depend on neither the target nor the size of a block.
"""

import pypto_ops.language as pl
from pypto_ops.kernels.attention.blocks import GENERAL
from pypto_ops.kernels.attention.scores import borrow_buffer, make_bits
from pypto_ops.kernels.common.share import ceil_div

RANGE = 2**31  # of `drop_below`, and of each word of the seed
# Odd multipliers. The last two are those of Chris Wellons's hash prospector.
BY_KEY, BY_QUERY, BY_HEAD = 0x2C1B3C6D, 0x61C88647, 0x297A2D39
FIRST_MIX, SECOND_MIX = 0x21F0AAAD, 0x735A2D97


def make_numbers(index, tile):
    """A line of integers, as `fill_index` takes it, as arithmetic does, and as a column."""
    line_type = pl.TileType(shape=[1, tile], dtype=pl.DT_INT32, valid_shape=[-1, -1])
    column_type = pl.TileType(
        shape=[tile, 1], dtype=pl.DT_INT32, layout=pl.DN, valid_shape=[-1, -1]
    )
    line = pl.make_tile(line_type, addr=index)
    column = pl.make_tile(column_type, addr=index)
    return pl.make_tuple(index=index, line=line, column=column)


def set_up_dropout(vec, seed, is_forward):
    dropout = 0  # the other forms have none
    if vec.form == GENERAL:
        shape = [vec.rows, vec.tile]
        hashes = borrow_buffer(vec.spare, shape, pl.DT_INT32)
        kind = pl.TileType(shape=shape, dtype=pl.DT_INT32, valid_shape=[-1, -1])
        shifted = pl.make_tile(kind, addr=vec.scratch)
        keys = make_numbers(vec.integers, vec.tile)
        integers = pl.make_tile(pl.TileType(shape=[1, vec.tile], dtype=pl.DT_INT32))
        queries = make_numbers(integers, vec.tile)
        if is_forward:
            # The UB is full, and the choices are spent before P reaches that tile.
            is_kept = borrow_buffer(vec.fractals, [vec.rows, 32], pl.DT_UINT8)
        else:
            is_kept = make_bits(vec.rows)
        dropout = pl.make_tuple(
            seed=pl.make_tensor(seed, [1, 1], [1, 1], dtype=pl.DT_INT64),
            hashes=hashes,
            shifted=shifted,
            keys=keys,
            queries=queries,
            is_kept=is_kept,
            unused=vec.key_index,  # for the scratch tiles that `select` and `xor` ask for
        )
    return dropout


def mix(dropout, shift, multiplier):
    pl.expands(dropout.shifted, shift)  # Huawei's compiler shifts only by a tile
    pl.shr(dropout.shifted, dropout.hashes, dropout.shifted)
    pl.xor(dropout.hashes, dropout.hashes, dropout.shifted, dropout.unused)
    pl.mul(dropout.hashes, dropout.hashes, multiplier)


def draw_kept(dropout, t, at):
    """Fills `is_kept`. It overwrites the vector core's `spare`, `scratch` and `integers`."""
    seed = pl.getval(dropout.seed, 0)
    head_key = (at.batch * t.heads + at.head) % RANGE * BY_HEAD
    pl.set_validshape(dropout.hashes, [at.my_rows, at.cols])
    pl.set_validshape(dropout.shifted, [at.my_rows, at.cols])
    pl.set_validshape(dropout.is_kept, [at.my_rows, ceil_div(at.cols, 8)])
    pl.set_validshape(dropout.keys.line, [1, at.cols])
    pl.set_validshape(dropout.queries.column, [at.my_rows, 1])
    first_key = (seed % RANGE + head_key) % RANGE
    second_key = (seed // RANGE + head_key) % RANGE
    pl.fill_index(dropout.keys.index, at.col)
    pl.fill_index(dropout.queries.index, at.row + at.my_offset)
    pl.mul(dropout.keys.index, dropout.keys.index, BY_KEY)
    pl.mul(dropout.queries.index, dropout.queries.index, BY_QUERY)
    pl.expands(dropout.hashes, first_key)
    pl.col_expand_add(dropout.hashes, dropout.hashes, dropout.keys.line)
    pl.row_expand_add(dropout.hashes, dropout.hashes, dropout.queries.column)
    mix(dropout, 16, FIRST_MIX)
    pl.add(dropout.hashes, dropout.hashes, second_key)
    mix(dropout, 15, SECOND_MIX)
    pl.gt(dropout.is_kept, dropout.hashes, 2 * t.drop_below - RANGE - 1)


def drop(dropout, out, values, t):
    pl.mul(out, values, t.keep_scale)
    pl.select(out, dropout.is_kept, out, 0.0, dropout.unused)
