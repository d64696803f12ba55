"""What the attention kernels share: their tiling, and the vector cores' work on a block of scores.

Mutex ids 0 to 2, 20 and 21 of the vector cores are used here.
"""

from __future__ import annotations

from dataclasses import dataclass

import pypto_ops.language as pl
from pypto_ops.kernels.attention.block_matmul import make_buffer, open_inbox
from pypto_ops.kernels.common.handoff import (
    FIRST_UB_CHANNEL,
)
from pypto_ops.kernels.common.share import ceil_div, product_rows, row_share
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

# A `Split` for cores that take turns on one processor. Nothing is gained by running ahead there, so
# the forward pass works on the scores in the inbox, which keeps them in the L1 cache.
IN_TURN = 2

LINE_BYTES = 512  # room for one fp32 value per query of a block


class AttentionKey:
    # The queries and the keys in a block.
    Tile = TilingKeyField(bits=2, values=[64, 96, 128, 32])
    # The widest head.
    Width = TilingKeyField(bits=2, values=[64, 128, 256])
    Mask = TilingKeyField(bits=2, values=[NO_MASK, BOOL_MASK, FP32_MASK, NARROW_MASK])
    # 1: each vector core gets half of a block's queries. 0: the first gets them all.
    # IN_TURN: halves too, on a CPU.
    Split = TilingKeyField(bits=2, values=[0, 1, IN_TURN])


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
    # Literals cannot spell these three.
    tiny: float
    lowest: float
    minus_infinity: float
    strides: int[18]
    # The shape of the mask's gradient, whose last axis is the keys.
    mask_batches: int = 0
    mask_heads: int = 0
    mask_rows: int = 0
    least_total: float = 1.0  # of a row's weights. With 0, a row that sees no key is 0 / 0.


def strided(pointer, dtype, shape, t, first):
    steps = [t.strides[first], t.strides[first + 1], t.strides[first + 2], 1]
    return pl.make_tensor(pointer, shape, steps, dtype=dtype)


def view_inputs(q, k, v, dtype, t):
    shared = t.heads // t.group
    return pl.make_tuple(
        q=strided(q, dtype, [t.batches, t.heads, t.queries, t.head_size], t, Q_STRIDES),
        k=strided(k, dtype, [t.batches, shared, t.keys, t.head_size], t, K_STRIDES),
        v=strided(v, dtype, [t.batches, shared, t.keys, t.value_size], t, V_STRIDES),
    )


def view_like_output(pointer, dtype, t, first_stride):
    return strided(pointer, dtype, [t.batches, t.heads, t.queries, t.value_size], t, first_stride)


def view_per_query(pointer, t):
    return pl.make_tensor(pointer, [t.batches, t.heads, t.queries], dtype=pl.DT_FP32)


def locate(index, heads, length, tile):
    """A job: one tile of one head's sequence.

    Tiles are taken from the two ends in turn, which evens out the work under a causal mask.
    """
    tiles = ceil_div(length, tile)
    turn = index % tiles
    start = (turn // 2 if turn % 2 == 0 else tiles - 1 - turn // 2) * tile
    return pl.make_tuple(
        batch=index // tiles // heads,
        head=index // tiles % heads,
        start=start,
        size=pl.min(tile, length - start),
    )


def key_blocks(t, job, tile):
    """How many blocks of keys a tile of queries can see."""
    return ceil_div(pl.min(t.keys, job.start + job.size) if t.causal == 1 else t.keys, tile)


def lag_of(split):
    """By how many blocks the products that consume weights trail those that make them.

    Without a split, or `IN_TURN`, the cores are one processor, which has no one to wait for.
    """
    return 1 if split == 1 else 0


def block_at(t, batch, head, row, col, tile, split):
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
        skipped=share.offset,
        my_rows=share.rows,
    )


def make_per_row(rows, address, mutex_ids):
    """A ring of tiles that hold one value for each row.

    Reductions and broadcasts want such values as a column, while elementwise ops and transfers want
    a line. The two shapes have the same bytes.
    """
    line = pl.TileType(shape=[1, rows], dtype=pl.DT_FP32, valid_shape=[-1, -1])
    column = pl.TileType(shape=[rows, 1], dtype=pl.DT_FP32, layout=pl.DN, valid_shape=[-1, -1])
    lines = pl.make_tile_group(type=line, addrs=address, mutex_ids=mutex_ids)
    columns = pl.make_tile_group(type=column, addrs=address, mutex_ids=mutex_ids)
    return pl.make_tuple(lines=lines, columns=columns)


def per_row(ring, slot, rows):
    line = ring.lines[slot]
    column = ring.columns[slot]
    pl.set_validshape(line, [1, rows])
    pl.set_validshape(column, [rows, 1])
    return pl.make_tuple(line=line, column=column)


def set_up_vector(mask, dtype, t, tile, mask_kind, split, holds_inbox=False):
    """The tiles that every attention kernel has, in the UB up to the address `end`."""
    rows = product_rows(tile, split)
    shape = [rows, tile]
    size = rows * tile * 4
    float_mask = dtype if mask_kind == NARROW_MASK else pl.DT_FP32
    mask_dtype = pl.DT_UINT8 if mask_kind == BOOL_MASK else float_mask
    mask_shape = [t.batches, t.heads, t.queries, t.keys]
    lines = 5 * size + rows * 32
    inbox = open_inbox(shape, 0, FIRST_UB_CHANNEL, split)
    scores = make_buffer(shape, pl.DT_FP32, pl.ND, size, 20)
    if holds_inbox:
        scores = inbox.tile
    scratch = pl.make_tile(
        pl.TileType(shape=shape, dtype=pl.DT_FP32, valid_shape=[-1, -1]), addr=2 * size
    )
    mask_tile = make_buffer(shape, mask_dtype, pl.ND, 3 * size, 0)
    fractals = make_buffer(shape, dtype, pl.NZ, 4 * size, 1)
    if dtype == pl.DT_FP32:
        narrow = scores
    else:
        narrow = make_buffer(shape, dtype, pl.ND, 4 * size + size // 2, 21)
    bits_type = pl.TileType(shape=[rows, 32], dtype=pl.DT_UINT8, valid_shape=[-1, -1])
    bits = pl.make_tile(bits_type, addr=5 * size)
    counting = make_per_row(tile, lines, [2])
    integers_type = pl.TileType(shape=[1, tile], dtype=pl.DT_INT32)
    integers = pl.make_tile(integers_type, addr=lines + LINE_BYTES)
    positions = pl.make_tile(
        pl.TileType(shape=[1, tile], dtype=pl.DT_FP32, valid_shape=[-1, -1]),
        addr=lines + 2 * LINE_BYTES,
    )
    with pl.section_vector():
        if t.causal == 1:
            pl.fill_index(integers, 0)
            pl.cast(counting.lines[0], integers, mode=pl.RoundMode.CAST_RINT)
    return pl.make_tuple(
        is_fp32=dtype == pl.DT_FP32,
        holds_inbox=holds_inbox,
        rows=rows,
        mask_kind=mask_kind,
        mask=strided(mask, mask_dtype, mask_shape, t, MASK_STRIDES),
        inbox=inbox,
        scores=scores,
        scratch=scratch,
        mask_tile=mask_tile,
        fractals=fractals,
        narrow=narrow,
        bits=bits,
        counting=counting,
        integers=integers,
        positions=positions,
        end=lines + 3 * LINE_BYTES,
    )


def scale_scores(ub, t, at):
    """Turns the inbox's `q @ k^T` into `ub.scores`: scaled, and masked but not causally."""
    pl.set_validshape(ub.inbox.tile, [at.my_rows, at.cols])
    pl.set_validshape(ub.scores, [at.my_rows, at.cols])
    pl.set_validshape(ub.scratch, [at.my_rows, at.cols])
    pl.set_validshape(ub.bits, [at.my_rows, ceil_div(at.cols, 8)])
    pl.mul(ub.scores, ub.inbox.tile, t.scale)
    if ub.mask_kind != NO_MASK:
        apply_mask(ub, t, at)


def has_later_keys(t, at):
    return t.causal == 1 and at.col + at.cols - 1 > at.row + at.skipped


def apply_mask(ub, t, at):
    pl.set_validshape(ub.mask_tile, [at.my_rows, at.cols])
    pl.load(ub.mask_tile, ub.mask, [at.batch, at.head, at.row + at.skipped, at.col * t.mask_step])
    if ub.mask_kind == BOOL_MASK:
        pl.ne(ub.bits, ub.mask_tile, 0)
        pl.select(ub.scores, ub.bits, ub.scores, t.minus_infinity, ub.scratch)
    elif ub.mask_kind == FP32_MASK:
        pl.add(ub.scores, ub.scores, ub.mask_tile)
    else:
        pl.cast(ub.scratch, ub.mask_tile, mode=pl.RoundMode.CAST_NONE)
        pl.add(ub.scores, ub.scores, ub.scratch)


def hide_later_keys(ub, t, at):
    # The keys are counted anew for each block, or a GPU would hold the counts in its registers.
    pl.fill_index(ub.integers, at.col - at.row - at.skipped)
    pl.set_validshape(ub.positions, [1, at.cols])
    pl.cast(ub.positions, ub.integers, mode=pl.RoundMode.CAST_RINT)
    lead = ub.scratch  # by how much each key comes after each query
    pl.expands(lead, 0.0)
    pl.col_expand_add(lead, lead, ub.positions)
    down = per_row(ub.counting, 0, at.my_rows)
    pl.expand_sub(lead, lead, down.column)
    pl.le(ub.bits, lead, 0.0)
    pl.select(ub.scores, ub.bits, ub.scores, t.minus_infinity, ub.scratch)


def narrow_into(output, values, dtype):
    if dtype == pl.DT_FP32:
        pl.move(output, values)
    else:
        pl.cast(output, values, mode=pl.RoundMode.CAST_RINT)


def insert_weights(ub, at, block):
    """Puts `ub.scores` into this vector core's rows of a block in L1.

    A CPU does it in the loop that makes the scores, if no branch lies between them.
    """
    if not ub.is_fp32:
        pl.set_validshape(ub.narrow, [at.my_rows, at.cols])
        pl.cast(ub.narrow, ub.scores, mode=pl.RoundMode.CAST_RINT)
    # The conversion takes its pitch from the valid rows, and the insert from the declared ones.
    pl.set_validshape(ub.fractals, [ub.rows, at.cols])
    pl.move(ub.fractals, ub.narrow)
    pl.set_validshape(ub.fractals, [at.my_rows, at.cols])
    pl.insert(block, ub.fractals, [at.skipped, 0])
