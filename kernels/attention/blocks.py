"""How attention is cut up: its tiling key and data, its tensors, its jobs and its blocks."""

from __future__ import annotations

from dataclasses import dataclass

import pypto_ops.language as pl
from pypto_ops.kernels.common.share import ceil_div, row_share
from pypto_ops.runtime.tilingkey import TilingKeyField

NO_MASK = 0
BOOL_MASK = 1
FP32_MASK = 2
NARROW_MASK = 3  # of the operands' 16-bit dtype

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
    # The widest head.
    Width = TilingKeyField(bits=2, values=[64, 128, 256])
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
    blocks_per_part: int = 0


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


def key_blocks(t, job, tile):
    """How many blocks of keys a tile of queries can see."""
    return ceil_div(pl.min(t.keys, job.start + job.size) if t.causal == 1 else t.keys, tile)


def block_at(t, batch, head, row, col, tile, split):
    """The block that starts at query `row` and key `col`, and this vector core's rows of it."""
    rows = pl.min(tile, t.queries - row)
    share = row_share(rows, split)
    return pl.make_tuple(
        batch=batch,
        head=head,
        kv_head=head // t.group,
        row=row,
        col=col,
        rows=rows,
        cols=pl.min(tile, t.keys - col),
        my_offset=share.offset,
        my_rows=share.rows,
    )
