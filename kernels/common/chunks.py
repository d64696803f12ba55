"""Streams chunks of tensors through a vector core, which computes on them in fp32.

A *chunk* is the part of a tensor that one tile holds. A *place* says which part: it is a tuple of
`offsets` into the tensors and the valid `shape` there. A *ring* is a double buffer in a tensor's
dtype, so that one tile is transferred while the other is in use.
"""

import pypto_ops.language as pl


def make_ring(shape, dtype, depth=2):
    chunk = pl.TileType(shape=shape, dtype=dtype, valid_shape=[-1, -1])
    return pl.make_tile_group(type=chunk, depth=depth)


def make_scratch(shape):
    """An fp32 tile. Only the vector pipe touches it, so it needs no mutex."""
    return pl.make_tile(pl.TileType(shape=shape, dtype=pl.DT_FP32, valid_shape=[-1, -1]))


def make_column(rows):
    """An fp32 tile with one value per row, as reductions write it and broadcasts read it."""
    column = pl.TileType(shape=[rows, 1], dtype=pl.DT_FP32, layout=pl.DN, valid_shape=[-1, -1])
    return pl.make_tile(column)


def clear(scratch, shape):
    pl.set_validshape(scratch, shape)
    pl.expands(scratch, 0.0)


def take(ring, place):
    """The ring's next tile, with the place's shape."""
    tile = ring.next()
    pl.set_validshape(tile, place.shape)
    return tile


def load(ring, tensor, place):
    tile = take(ring, place)
    pl.load(tile, tensor, place.offsets)
    return tile


def copy(out, tile):
    """For fp32 tiles. Huawei's compiler takes no mutex for a `move` unless both tiles have one."""
    pl.mul(out, tile, 1.0)


def read(ring, tensor, dtype, place, scratch):
    """A chunk in fp32: the ring's own tile, or else `scratch`."""
    return widen(load(ring, tensor, place), dtype, scratch)


def widen(tile, dtype, scratch):
    """The tile in fp32: itself, or else `scratch`."""
    if dtype != pl.DT_FP32:
        pl.cast(scratch, tile, mode=pl.RoundMode.CAST_NONE)
    return tile if dtype == pl.DT_FP32 else scratch


def fetch(scratch, ring, tensor, dtype, place):
    """Puts a chunk in `scratch`, in fp32, which frees the ring's tile for the next transfer."""
    tile = load(ring, tensor, place)
    pl.set_validshape(scratch, place.shape)
    if dtype == pl.DT_FP32:
        copy(scratch, tile)
    else:
        pl.cast(scratch, tile, mode=pl.RoundMode.CAST_NONE)


def round_to(tile, dtype, value):
    """Rounds an fp32 `value` into a tile of `dtype`."""
    if dtype == pl.DT_FP32:
        copy(tile, value)
    else:
        pl.cast(tile, value, mode=pl.RoundMode.CAST_RINT)


def narrow(ring, dtype, place, value):
    """Rounds an fp32 `value` into the ring's next tile, and returns that."""
    tile = take(ring, place)
    round_to(tile, dtype, value)
    return tile


def write(ring, tensor, dtype, place, value):
    pl.store(tensor, narrow(ring, dtype, place, value), place.offsets)
