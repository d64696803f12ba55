"""A vector core's work on its rows of a block: it scales and masks the scores, and returns them.

One tile, `scores`, holds S, then P and in the backward pass dS.
"""

import pypto_ops.language as pl
from pypto_ops.kernels.attention.blocks import (
    BOOL_MASK,
    FP32_MASK,
    MASK_STRIDES,
    NARROW_MASK,
    NO_MASK,
    PAGED,
    PLAIN,
    strided,
)
from pypto_ops.kernels.common.chunks import make_scratch
from pypto_ops.kernels.common.cube import signed
from pypto_ops.kernels.common.functions import tanh
from pypto_ops.kernels.common.handoff import FIRST_UB_CHANNEL, open_ub_channel
from pypto_ops.kernels.common.per_row import make_per_row, per_row
from pypto_ops.kernels.common.share import ceil_div, product_rows

FAR = 1024  # beyond any block, and small enough for fp32 to count exactly


def make_buffer(shape, dtype, layout=pl.ND):
    """A tile in the UB with a mutex id.

    Every tile of a `move` needs one, since Huawei's compiler locks neither unless both have one.
    """
    kind = pl.TileType(shape=shape, dtype=dtype, layout=layout, valid_shape=[-1, -1])
    buffer = pl.make_tile_group(type=kind, depth=1)
    return buffer.current()


def borrow_buffer(owner, shape, dtype):
    """A tile with the bytes and the mutex id of another."""
    kind = pl.TileType(shape=shape, dtype=dtype, valid_shape=[-1, -1])
    buffer = pl.make_tile_group(type=kind, addrs=owner, depth=1)
    return buffer.current()


def make_bits(rows):
    return pl.make_tile(pl.TileType(shape=[rows, 32], dtype=pl.DT_UINT8, valid_shape=[-1, -1]))


def open_products(shape, flag, split, slots=1):
    """A channel that brings products from the cube core."""
    kind = pl.TileType(shape=shape, dtype=pl.DT_FP32, valid_shape=[-1, -1])
    ring = pl.make_tile_group(type=kind, depth=slots)
    return open_ub_channel(ring.current() if slots == 1 else ring, flag, split, slots)


def set_up_vector(mask, dtype, t, tile, form, mask_kind, split, qk_slots=1):
    """The UB tiles that every attention kernel has."""
    rows = product_rows(tile, split)
    shape = [rows, tile]
    float_mask = dtype if mask_kind == NARROW_MASK else pl.DT_FP32
    mask_dtype = pl.DT_UINT8 if mask_kind == BOOL_MASK else float_mask
    qk = open_products(shape, FIRST_UB_CHANNEL, split, qk_slots)
    if form == PLAIN:
        scratch = make_scratch(shape)
        mask_tile = make_buffer(shape, mask_dtype)
        spare = scratch  # which that form does not use
    else:
        scratch = make_buffer(shape, pl.DT_FP32)  # dropout moves it
        # The UB is full, so the mask passes through a tile that has other uses before and after.
        spare = make_buffer(shape, pl.DT_FP32)
        mask_tile = borrow_buffer(spare, shape, mask_dtype)
    fractals = make_buffer(shape, dtype, pl.NZ)
    rounded = scratch  # which fp32 does not use
    if dtype != pl.DT_FP32:
        rounded = make_buffer(shape, dtype)
    is_visible = make_bits(rows)
    query_index = make_per_row(tile)
    integers = pl.make_tile(pl.TileType(shape=[1, tile], dtype=pl.DT_INT32))
    key_index = make_scratch([1, tile])
    with pl.section_vector():
        if form != PLAIN or t.causal == 1:
            pl.fill_index(integers, 0)
            pl.cast(query_index.lines[0], integers, mode=pl.RoundMode.CAST_RINT)
    return pl.make_tuple(
        is_fp32=dtype == pl.DT_FP32,
        rows=rows,
        tile=tile,
        form=form,
        mask_kind=mask_kind,
        mask=strided(mask, mask_dtype, [t.batches, t.heads, t.queries, t.keys], t, MASK_STRIDES),
        qk=qk,
        scratch=scratch,
        spare=spare,
        mask_tile=mask_tile,
        fractals=fractals,
        rounded=rounded,
        is_visible=is_visible,
        query_index=query_index,
        integers=integers,
        key_index=key_index,
    )


def cap_product(vec, product, t, at):
    """Under a soft cap, the product becomes `tanh(scale * product / softcap)`."""
    if vec.form != PLAIN and t.softcap > 0.0:
        shape = [at.my_rows, at.cols]
        pl.set_validshape(product, shape)
        pl.set_validshape(vec.scratch, shape)
        pl.set_validshape(vec.spare, shape)
        pl.set_validshape(vec.is_visible, [at.my_rows, ceil_div(at.cols, 8)])
        pl.mul(product, product, t.scale / t.softcap)
        tanh(product, product, vec.scratch, vec.spare, vec.is_visible)


def scale_and_mask(vec, scores, product, t, at):
    """S = scale * q @ k^T + mask. It also gives the tiles the block's shape."""
    shape = [at.my_rows, at.cols]
    pl.set_validshape(product, shape)
    pl.set_validshape(scores, shape)
    pl.set_validshape(vec.scratch, shape)
    pl.set_validshape(vec.is_visible, [at.my_rows, ceil_div(at.cols, 8)])
    pl.mul(scores, product, t.softcap if vec.form != PLAIN and t.softcap > 0.0 else t.scale)
    if vec.mask_kind != NO_MASK:
        pl.set_validshape(vec.mask_tile, shape)
        offsets = [at.batch, at.head, at.row + at.my_offset, at.col * t.mask_step]
        pl.load(vec.mask_tile, vec.mask, offsets)
    if vec.mask_kind == BOOL_MASK:
        pl.ne(vec.is_visible, vec.mask_tile, 0)
        pl.select(scores, vec.is_visible, scores, t.minus_infinity, vec.scratch)
    elif vec.mask_kind == FP32_MASK:
        pl.add(scores, scores, vec.mask_tile)
    elif vec.mask_kind == NARROW_MASK:
        pl.cast(vec.scratch, vec.mask_tile, mode=pl.RoundMode.CAST_NONE)
        pl.add(scores, scores, vec.scratch)


def is_on_edge(vec, t, at):
    """Whether a causal mask or a window hides some of the block from this core's queries."""
    if vec.form == PLAIN:
        hides = t.causal == 1 and at.col + at.cols - 1 > at.row + at.my_offset
    else:
        hides = at.high < signed(at.cols - 1) or at.low > signed((1 - at.my_rows) * at.slope)
    return hides


def number_keys(vec, first, at):
    """Shifting one fixed numbering would do as well, but a GPU would keep that in its registers."""
    pl.fill_index(vec.integers, first)
    pl.set_validshape(vec.key_index, [1, at.cols])
    pl.cast(vec.key_index, vec.integers, mode=pl.RoundMode.CAST_RINT)


def find_distances(vec, distances, rows):
    """From each query forward to each key, as `key_index` numbers them."""
    pl.expands(distances, 0.0)
    pl.col_expand_add(distances, distances, vec.key_index)
    pl.expand_sub(distances, distances, per_row(vec.query_index, rows).column)


def hide_keys_beyond(vec, scores, distances, limit, t):
    pl.le(vec.is_visible, distances, limit)
    pl.select(scores, vec.is_visible, scores, t.minus_infinity, vec.scratch)


def hide_keys_outside_window(vec, scores, t, at):
    """A key is visible if it is within half of the window's width from the window's middle."""
    low = pl.max(-FAR, pl.min(at.low, FAR))
    high = pl.max(-FAR, pl.min(at.high, FAR))
    pl.expands(vec.scratch, (low + high) * -0.5)
    pl.col_expand_add(vec.scratch, vec.scratch, vec.key_index)
    pl.expand_sub(vec.scratch, vec.scratch, per_row(vec.query_index, at.my_rows).column)
    pl.abs(vec.scratch, vec.scratch)
    hide_keys_beyond(vec, scores, vec.scratch, (high - low) * 0.5, t)


def make_scores(vec, scores, product, t, at, on_edge):
    """S under both masks. With a constant `on_edge`, no branch parts it from what follows."""
    if on_edge:
        number_keys(vec, at.col - at.row - at.my_offset if vec.form == PLAIN else 0, at)
        if vec.form == PAGED:
            # Its jobs differ in their slopes.
            line = per_row(vec.query_index, vec.tile).line
            pl.cast(line, vec.integers, mode=pl.RoundMode.CAST_RINT)
            pl.mul(line, line, at.slope * 1.0)
    scale_and_mask(vec, scores, product, t, at)
    if on_edge:
        if vec.form == PLAIN:
            find_distances(vec, vec.scratch, at.my_rows)
            hide_keys_beyond(vec, scores, vec.scratch, 0.0, t)
        else:
            hide_keys_outside_window(vec, scores, t, at)


def keep_distances(vec, tile):
    """Without a mask, its tile is free to hold the distances of every block on the diagonal."""
    pl.set_validshape(vec.key_index, [1, tile])
    pl.cast(vec.key_index, vec.integers, mode=pl.RoundMode.CAST_RINT)
    pl.set_validshape(vec.mask_tile, [vec.rows, tile])
    find_distances(vec, vec.mask_tile, vec.rows)


def make_diagonal_scores(vec, scores, t, at):
    """`make_scores` in place, for a block on the diagonal, after `keep_distances`."""
    scale_and_mask(vec, scores, scores, t, at)
    pl.set_validshape(vec.mask_tile, [at.my_rows, at.cols])
    hide_keys_beyond(vec, scores, vec.mask_tile, at.my_offset * 1.0, t)


def round_into(output, values, dtype):
    if dtype == pl.DT_FP32:
        pl.move(output, values)
    else:
        pl.cast(output, values, mode=pl.RoundMode.CAST_RINT)


def insert_block(block, vec, scores, at):
    """Puts `scores` into this vector core's rows of a block in L1.

    On `cpu` this joins the loop that made the values, unless a branch lies between the two.
    """
    if not vec.is_fp32:
        pl.set_validshape(vec.rounded, [at.my_rows, at.cols])
        pl.cast(vec.rounded, scores, mode=pl.RoundMode.CAST_RINT)
    # The move takes the fractals' pitch from their valid rows, and the insert from the declared.
    pl.set_validshape(vec.fractals, [vec.rows, at.cols])
    pl.move(vec.fractals, scores if vec.is_fp32 else vec.rounded)
    pl.set_validshape(vec.fractals, [at.my_rows, at.cols])
    pl.insert(block, vec.fractals, [at.my_offset, 0])
