"""k_cache[page, row] = k[t], and the same for v, where slots[t] counts rows across the pages."""

from dataclasses import dataclass

import pypto_ops.language as pl
from pypto_ops.kernels.common.indices import read_index, view_indices
from pypto_ops.kernels.common.share import my_share
from pypto_ops.runtime.tilingkey import TilingKeyField

HEADS, WIDTH = 8, 512  # of a tile


class StoreKvKey:
    # Whether a slot past the end of the caches stops the launch. Otherwise it is skipped.
    Traps = TilingKeyField(bits=1, values=[0, 1])


@dataclass
class StoreKvTiling:
    tokens: int
    heads: int
    pages: int
    page_size: int
    slot_bytes: int
    widths: "int[2]"  # of k and v
    # For k and then v: the token and head strides, and its cache's page, row and head strides.
    strides: "int[10]"


def copy_token(ring, source, cache, dtype, tiling, number, token, slot):
    width, first = tiling.widths[number], 5 * number
    source_strides = [tiling.strides[first], tiling.strides[first + 1], 1]
    cache_strides = [
        tiling.strides[first + 2],
        tiling.strides[first + 3],
        tiling.strides[first + 4],
        1,
    ]
    tokens = pl.make_tensor(
        source, [tiling.tokens, tiling.heads, width], source_strides, dtype=dtype
    )
    cache_shape = [tiling.pages, tiling.page_size, tiling.heads, width]
    pages = pl.make_tensor(cache, cache_shape, cache_strides, dtype=dtype)
    for head in pl.range(0, tiling.heads, HEADS):
        for col in pl.range(0, width, WIDTH):
            tile = ring.next()
            pl.set_validshape(
                tile, [pl.min(HEADS, tiling.heads - head), pl.min(WIDTH, width - col)]
            )
            pl.load(tile, tokens, [token, head, col])
            pl.store(pages, tile, [slot // tiling.page_size, slot % tiling.page_size, head, col])


@pl.jit(tiling_key=StoreKvKey, datatype={"k": "dtype"})
def store_kv(
    k: pl.Ptr[pl.DT_UINT8],
    v: pl.Ptr[pl.DT_UINT8],
    k_cache: pl.Ptr[pl.DT_UINT8],
    v_cache: pl.Ptr[pl.DT_UINT8],
    slots: pl.Ptr[pl.DT_UINT8],
    tiling: StoreKvTiling,
):
    slot_of = view_indices(slots, tiling.tokens, tiling.slot_bytes)
    capacity = tiling.pages * tiling.page_size
    # Transfers are short, so several are kept in flight.
    chunk = pl.TileType(shape=[HEADS, WIDTH], dtype=dtype, valid_shape=[-1, -1])
    ring = pl.make_tile_group(type=chunk, depth=8)

    with pl.section_vector():
        first, end = my_share(tiling.tokens)
        for token in pl.range(first, end):
            slot = read_index(slot_of, token)
            if Traps and slot >= capacity:
                pl.trap()  # the slot is past the end of the caches
            if slot >= 0 and slot < capacity:
                copy_token(ring, k, k_cache, dtype, tiling, 0, token, slot)
                copy_token(ring, v, v_cache, dtype, tiling, 1, token, slot)
