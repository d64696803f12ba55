"""Loads a block's keys and values from the pages of a cache, into one operand in L1.

A tile in L1 cannot be sliced. So each slot of a ring is declared again at every 16th key, and a
page is loaded into the declaration that starts where the page belongs.
"""

import pypto_ops.language as pl
from pypto_ops.kernels.attention.blocks import FRACTAL_KEYS, value_width
from pypto_ops.kernels.common.cube import tail_type
from pypto_ops.kernels.common.indices import read_index

KEY_BYTES = 32  # from one key to the next, in a fractal of either operand
MUTEX_IDS = 6  # of two rings of at most three slots


def piece_addresses(first, slot_bytes, each, depth):
    step = FRACTAL_KEYS * KEY_BYTES
    return [first + slot * slot_bytes + i * step for slot in range(depth) for i in range(each)]


def make_page_ring(shape, dtype, layout, tile, depth, address, first_id):
    slot_bytes = shape[0] * shape[1] * (4 if dtype == pl.DT_FP32 else 2)
    each = tile // FRACTAL_KEYS
    kind = tail_type(shape, dtype, pl.MemorySpace.Mat, layout)
    slots = pl.make_tile_group(
        type=kind, addrs=address, mutex_ids=[first_id + i for i in range(depth)]
    )
    pieces = pl.make_tile_group(
        type=kind, addrs=piece_addresses(address, slot_bytes, each, depth), depth=depth * each
    )
    end = address + depth * slot_bytes
    return pl.make_tuple(
        slots=slots, pieces=pieces, each=each, depth=depth, first_id=first_id, end=end
    )


def make_page_rings(dtype, tile, width, depth):
    keys = make_page_ring([width, tile], dtype, pl.ZN, tile, depth, 0, 0)
    values = make_page_ring([tile, value_width(width)], dtype, pl.NZ, tile, depth, keys.end, depth)
    return pl.make_tuple(keys=keys, values=values)


def load_pages(ring, cache, table, t, at, width, transposes):
    """`at.batch` is the row of the block table, and `at.col` counts that sequence's keys."""
    slot = at.number % ring.depth
    end = at.col + at.cols
    # If each load took the mutex by itself, it would wait for the last one's bytes to arrive.
    mutex = ring.first_id + slot
    pl.system.mutex_lock(pipe=pl.PipeType.MTE2, mutex_id=mutex, max_mutex_id=MUTEX_IDS)
    for entry in pl.range(at.col // t.page_size, (end - 1) // t.page_size + 1):
        page = read_index(table, at.batch * t.table_width + entry)
        if page < 0 or page >= t.pages:
            pl.trap()  # block_table names a page that the cache does not have
        start = pl.max(at.col, entry * t.page_size)
        count = pl.min(end, (entry + 1) * t.page_size) - start
        piece = ring.pieces[slot * ring.each + (start - at.col) // FRACTAL_KEYS]
        offsets = [page, at.kv_head, start % t.page_size, 0]
        if transposes:
            pl.set_validshape(piece, [width, count])
            pl.load(piece, cache, offsets, order=[3, 2])
        else:
            pl.set_validshape(piece, [count, width])
            pl.load(piece, cache, offsets)
    pl.system.mutex_unlock(pipe=pl.PipeType.MTE2, mutex_id=mutex, max_mutex_id=MUTEX_IDS)
    return ring.slots[slot]


def load_key_pages(ring, inputs, t, at):
    keys = load_pages(ring, inputs.k, inputs.table, t, at, t.head_size, True)
    pl.set_validshape(keys, [t.head_size, at.cols])
    return keys


def load_value_pages(ring, inputs, t, at):
    values = load_pages(ring, inputs.v, inputs.table, t, at, t.value_size, False)
    pl.set_validshape(values, [at.cols, t.value_size])
    return values
