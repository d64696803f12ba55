"""How attention is cut up: its tiling key and data, its tensors, its jobs and its blocks."""

from __future__ import annotations

from dataclasses import dataclass

import pypto_ops.language as pl
from pypto_ops.kernels.common.cube import signed
from pypto_ops.kernels.common.share import ceil_div, row_share
from pypto_ops.runtime.tilingkey import TilingKeyField

NO_MASK = 0
BOOL_MASK = 1
FP32_MASK = 2
NARROW_MASK = 3  # of the operands' 16-bit dtype

# Each form adds to the one before it.
PLAIN = 0
GENERAL = 1  # windows, soft caps, sinks and dropout, each chosen at run time
PACKED = 2  # sequences that lie end to end, and whose lengths are on the device
PAGED = 3  # keys and values in the pages of a cache

UNBOUNDED = 2**40  # a side of a window
MAX_VALUE_WIDTH = 512
FRACTAL_KEYS = 16  # a page holds a multiple of this, and a block starts at one

# Where a tensor's batch, head and row strides start in `AttentionTiling.strides`.
Q_STRIDES = 0
K_STRIDES = 3
V_STRIDES = 6
MASK_STRIDES = 9
OUT_STRIDES = 12
GRAD_STRIDES = 15


class AttentionKey:
    # The queries and the keys in a block.
    Tile = TilingKeyField(bits=2, values=[64, 96, 128, 32])
    # The widest head. The last is for MLA's paged cache.
    Width = TilingKeyField(bits=2, values=[64, 128, 256, 576])
    Form = TilingKeyField(bits=2, values=[PLAIN, GENERAL, PACKED, PAGED])
    Mask = TilingKeyField(bits=2, values=[NO_MASK, BOOL_MASK, FP32_MASK, NARROW_MASK])
    # 1: each vector core gets half of a block's queries. 0: the first gets them all.
    Split = TilingKeyField(bits=1, values=[0, 1])
    # By how many blocks the products that consume P and dS trail those that make them. A lag keeps
    # both kinds of core busy. It gains nothing where they take turns on one processor. The backward
    # kernels take 0 or 1.
    Lag = TilingKeyField(bits=2, values=[0, 1, 2])


@dataclass
class AttentionTiling:
    batches: int
    heads: int
    group: int  # the query heads that share a head of keys and values
    queries: int
    keys: int
    head_size: int
    value_size: int
    causal: int
    mask_step: int  # 1, or 0 if every block of keys reads the mask's first columns
    scale: float
    # fp32's least positive normal number, its most negative one, and -inf.
    # They are passed in because a kernel's literals cannot spell them.
    tiny: float
    lowest: float
    minus_infinity: float
    strides: int[18]
    # The shape of the mask's gradient, whose last axis is the keys.
    mask_batches: int = 0
    mask_heads: int = 0
    mask_rows: int = 0
    min_row_sum: float = 1.0  # with 0, a query that sees no key gives NaN and not zeros
    # These three are for a forward pass with a lag, and `forward_jobs.py` explains them.
    heads_per_wave: int = 1
    parts: int = 1
    blocks_per_part: int = 0  # the most, or in the paged form the least
    # The rest is not for the plain form.
    left: int = UNBOUNDED
    right: int = UNBOUNDED
    slope: int = 1  # 0 if a block's rows are heads, which all stand at one position
    softcap: float = 0.0
    has_sinks: int = 0
    drop_below: int = 0  # out of 2**31
    keep_scale: float = 1.0
    # Packed sequences make one batch. An absent tensor has items of 0 bytes.
    sequences: int = 0
    cu_seq_q_bytes: int = 0
    cu_seq_k_bytes: int = 0
    seqused_k_bytes: int = 0
    table_bytes: int = 0
    table_width: int = 0
    pages: int = 0
    page_size: int = 0


def strided(pointer, dtype, shape, t, first):
    steps = [t.strides[first], t.strides[first + 1], t.strides[first + 2], 1]
    return pl.make_tensor(pointer, shape, steps, dtype=dtype)


def view_inputs(q, k, v, dtype, t):
    kv_heads = t.heads // t.group
    return pl.make_tuple(
        q=strided(q, dtype, [t.batches, t.heads, t.queries, t.head_size], t, Q_STRIDES),
        k=strided(k, dtype, [t.batches, kv_heads, t.keys, t.head_size], t, K_STRIDES),
        v=strided(v, dtype, [t.batches, kv_heads, t.keys, t.value_size], t, V_STRIDES),
    )


def view_like_output(pointer, dtype, t, first_stride):
    return strided(pointer, dtype, [t.batches, t.heads, t.queries, t.value_size], t, first_stride)


def view_sinks(pointer, t):
    """One for each head of the call, whether or not the heads have become rows."""
    heads = t.heads if t.slope == 1 else t.heads * t.queries
    return pl.make_tensor(pointer, [1, heads], [heads, 1], dtype=pl.DT_FP32)


def view_per_query(pointer, t):
    return pl.make_tensor(pointer, [t.batches, t.heads, t.queries], dtype=pl.DT_FP32)


def locate_job(index, heads, length, tile):
    """A job: one tile of one head's sequence.

    Tiles come from the two ends alternately, which evens out the work under a causal mask.
    """
    tiles = ceil_div(length, tile)
    order = index % tiles
    start = (order // 2 if order % 2 == 0 else tiles - 1 - order // 2) * tile
    return pl.make_tuple(
        batch=index // tiles // heads,
        head=index // tiles % heads,
        start=start,
        size=pl.min(tile, length - start),
    )


def value_width(width):
    return pl.min(width, MAX_VALUE_WIDTH)


def sequence_at(t, batch, first_query, queries, first_key, keys):
    """Its query `i` sees its key `j` if `low <= j - i <= high`."""
    high = keys - queries + t.right
    return pl.make_tuple(
        batch=batch,
        first_query=first_query,
        queries=queries,
        first_key=first_key,
        keys=keys,
        low=keys - queries - t.left,
        high=pl.min(high, 0) if t.causal == 1 else high,
    )


def dense_sequence(t, batch):
    return sequence_at(t, batch, 0, t.queries, 0, t.keys)


def query_tile(t, sequence, head, start, end, tile):
    """Up to a tile of a sequence's queries. Row `r` sees keys `low` to `high`, plus `r * slope`."""
    return pl.make_tuple(
        batch=sequence.batch,
        head=head,
        kv_head=head // t.group,
        row=sequence.first_query + start,
        rows=pl.min(tile, end - start),
        slope=t.slope,
        sink=head if t.slope == 1 else head * t.queries + start,
        low=sequence.first_key + sequence.low + start,
        high=sequence.first_key + sequence.high + start,
    )


def span(low, high, offset, length, tile):
    """The blocks that cover `low` to `high` of a range. If that is nothing, there is still one."""
    first = pl.max(0, pl.min(signed(low - offset), length - 1)) // FRACTAL_KEYS * FRACTAL_KEYS
    end = pl.max(first + 1, pl.min(signed(high - offset) + 1, length))
    return pl.make_tuple(first=offset + first, end=offset + end, blocks=ceil_div(end - first, tile))


def visible_keys(t, sequence, queries, tile, form):
    if form == PLAIN:
        end = pl.min(t.keys, queries.row + queries.rows) if t.causal == 1 else t.keys
        keys = pl.make_tuple(first=0, end=t.keys, blocks=ceil_div(end, tile))
    else:
        high = queries.high + (queries.rows - 1) * queries.slope
        keys = span(queries.low, high, sequence.first_key, sequence.keys, tile)
    return keys


def seeing_queries(t, sequence, start, size, tile, form):
    """The queries that see these keys of a sequence, counted from its first."""
    if form == PLAIN:
        tiles = ceil_div(t.queries, tile)
        first_tile = pl.min(start // tile, tiles - 1) if t.causal == 1 else 0
        queries = pl.make_tuple(first=first_tile * tile, end=t.queries, blocks=tiles - first_tile)
    else:
        last = start + size - 1
        queries = span(start - sequence.high, last - sequence.low, 0, sequence.queries, tile)
    return queries


def block_at(queries, col, end, tile, split, number=0):
    """The block of a `query_tile` that starts at key `col`, and this vector core's rows of it.

    The first of those rows sees columns `low` to `high`. `number` counts a core's blocks.
    """
    share = row_share(queries.rows, split)
    return pl.make_tuple(
        batch=queries.batch,
        head=queries.head,
        kv_head=queries.kv_head,
        row=queries.row,
        col=col,
        rows=queries.rows,
        cols=pl.min(tile, end - col),
        my_offset=share.offset,
        my_rows=share.rows,
        slope=queries.slope,
        sink=queries.sink,
        low=signed(queries.low + share.offset * queries.slope - col),
        high=signed(queries.high + share.offset * queries.slope - col),
        number=number,
    )
