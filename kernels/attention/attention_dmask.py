"""The gradient of an additive mask: the slopes, summed over whatever shares the mask."""

import pypto_ops.language as pl
from pypto_ops.kernels.attention.block_matmul import make_buffer
from pypto_ops.kernels.attention.blocks import (
    LINE_BYTES,
    NARROW_MASK,
    AttentionKey,
    AttentionTiling,
    block_at,
    locate,
    narrow_into,
    set_up_vector,
)
from pypto_ops.kernels.attention.score_grads import (
    load_key_side,
    load_query_side,
    receive_scores,
    recompute_slopes,
    recompute_weights,
    send_products,
    set_up_operands,
    set_up_slopes,
    view_operands,
)
from pypto_ops.kernels.common.handoff import (
    close_ub_channel,
    release_ub,
    wait_ub,
)
from pypto_ops.kernels.common.share import ceil_div, my_share, row_share


def write(tensor, offsets, extent, values, output, dtype):
    pl.set_validshape(values, extent)
    pl.set_validshape(output, extent)
    narrow_into(output, values, dtype)
    pl.store(tensor, output, offsets)


@pl.jit(tiling_key=AttentionKey, datatype={"q": "dtype"})
def attention_dmask(
    q: pl.Ptr[pl.DT_UINT8],
    k: pl.Ptr[pl.DT_UINT8],
    v: pl.Ptr[pl.DT_UINT8],
    mask: pl.Ptr[pl.DT_UINT8],
    grad: pl.Ptr[pl.DT_UINT8],
    logsumexp: pl.Ptr[pl.DT_UINT8],
    deltas: pl.Ptr[pl.DT_UINT8],
    totals: pl.Ptr[pl.DT_UINT8],
    dmask: pl.Ptr[pl.DT_UINT8],
    tiling: AttentionTiling,
):
    """A job is a block of `dmask`. A single row for all queries needs `Split=0`."""
    t = tiling
    mask_dtype = dtype if Mask == NARROW_MASK else pl.DT_FP32
    gm = view_operands(q, k, v, grad, logsumexp, deltas, totals, dtype, t)
    l1 = set_up_operands(dtype, Tile, Width, False)
    ub = set_up_vector(mask, dtype, t, Tile, Mask, Split)
    state = set_up_slopes(ub, Tile, Split)
    sums = make_buffer([ub.rows, Tile], pl.DT_FP32, pl.ND, state.end, 7)
    row_address = state.end + ub.rows * Tile * 4
    row_sums = make_buffer([1, Tile], pl.DT_FP32, pl.ND, row_address, 8)
    row_output = make_buffer([1, Tile], mask_dtype, pl.ND, row_address + LINE_BYTES, 6)
    shape = [t.mask_batches, t.mask_heads, t.mask_rows, t.keys]
    mask_grads = pl.make_tensor(dmask, shape, dtype=mask_dtype)

    across = ceil_div(t.keys, Tile)
    down = ceil_div(t.mask_rows, Tile)
    heads = t.heads // t.mask_heads
    tiles = ceil_div(t.queries, Tile) // down
    first, end = my_share(t.mask_batches * t.mask_heads * down * across)
    for index in pl.range(first, end):
        job = locate(index // across, t.mask_heads, t.mask_rows, Tile)
        col = index % across * Tile
        with pl.section_vector():
            pl.set_validshape(sums, [ub.rows, Tile])
            pl.expands(sums, 0.0)
        for step in pl.range(0, t.batches // t.mask_batches * heads * tiles):
            batch = job.batch + step // tiles // heads
            head = job.head + step // tiles % heads
            at = block_at(t, batch, head, job.start + step % tiles * Tile, col, Tile, Split)
            if t.causal == 0 or col < at.row + at.rows:
                with pl.section_cube():
                    load_query_side(gm, l1, t, at)
                    load_key_side(gm, l1, t, at)
                    send_products(l1, ub, state, t, at)
                with pl.section_vector():
                    receive_scores(ub, t, at)
                    if at.my_rows > 0:
                        recompute_weights(gm, ub, state, t, at, True)
                    wait_ub(state.inbox)
                    if at.my_rows > 0:
                        recompute_slopes(gm, ub, state, at)
                        pl.set_validshape(sums, [at.my_rows, at.cols])
                        pl.add(sums, sums, ub.scores)
                    release_ub(state.inbox)
        with pl.section_vector():
            share = row_share(job.size, Split)
            if share.rows > 0:
                cols = pl.min(Tile, t.keys - col)
                offsets = [job.batch, job.head, job.start + share.offset, col]
                if t.mask_rows < t.queries:
                    pl.set_validshape(sums, [ub.rows, cols])
                    pl.set_validshape(row_sums, [1, cols])
                    pl.sum(row_sums, sums, ub.scratch, dim=1)
                    write(mask_grads, offsets, [1, cols], row_sums, row_output, mask_dtype)
                else:
                    extent = [share.rows, cols]
                    write(mask_grads, offsets, extent, sums, ub.mask_tile, mask_dtype)

    close_ub_channel(state.inbox)
    close_ub_channel(ub.inbox)
