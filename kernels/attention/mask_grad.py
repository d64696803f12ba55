"""The gradient of an additive mask: dS, summed over the axes along which the mask broadcasts."""

import pypto_ops.language as pl
from pypto_ops.kernels.attention.blocks import (
    NARROW_MASK,
    AttentionKey,
    AttentionTiling,
    block_at,
    dense_sequence,
    locate_job,
    query_tile,
)
from pypto_ops.kernels.attention.score_grads import (
    RESIDENT,
    STREAMED,
    compute_ds,
    load_key_side,
    load_query_side,
    recompute_probs,
    send_qk_and_dp,
    set_up_cube,
    set_up_state,
    view_operands,
)
from pypto_ops.kernels.attention.scores import make_buffer, round_into, set_up_vector
from pypto_ops.kernels.common.handoff import close_ub_channel, release_ub, wait_ub
from pypto_ops.kernels.common.share import ceil_div, my_share, row_share


def round_and_store(tensor, offsets, extent, values, output, dtype):
    pl.set_validshape(values, extent)
    pl.set_validshape(output, extent)
    round_into(output, values, dtype)
    pl.store(tensor, output, offsets)


@pl.jit(tiling_key=AttentionKey, datatype={"q": "dtype"})
def attention_dmask(
    q: pl.Ptr[pl.DT_UINT8],
    k: pl.Ptr[pl.DT_UINT8],
    v: pl.Ptr[pl.DT_UINT8],
    mask: pl.Ptr[pl.DT_UINT8],
    seed: pl.Ptr[pl.DT_UINT8],
    grad: pl.Ptr[pl.DT_UINT8],
    logsumexp: pl.Ptr[pl.DT_UINT8],
    deltas: pl.Ptr[pl.DT_UINT8],
    row_sums: pl.Ptr[pl.DT_UINT8],
    dmask: pl.Ptr[pl.DT_UINT8],
    tiling: AttentionTiling,
):
    """A job is a block of `dmask`. A mask with one row for all queries needs `Split=0`.

    No product consumes dS here, so `Lag` has no effect.
    """
    t = tiling
    mask_dtype = dtype if Mask == NARROW_MASK else pl.DT_FP32
    gm = view_operands(q, k, v, grad, logsumexp, deltas, row_sums, dtype, t)
    cube = set_up_cube(dtype, Tile, Width, RESIDENT, STREAMED)
    vec = set_up_vector(mask, dtype, t, Tile, Form, Mask, Split)
    state = set_up_state(vec, seed, Split)
    sums = make_buffer([vec.rows, Tile], pl.DT_FP32)
    column_sums = make_buffer([1, Tile], pl.DT_FP32)
    row_output = make_buffer([1, Tile], mask_dtype)
    shape = [t.mask_batches, t.mask_heads, t.mask_rows, t.keys]
    mask_grads = pl.make_tensor(dmask, shape, dtype=mask_dtype)

    across = ceil_div(t.keys, Tile)
    down = ceil_div(t.mask_rows, Tile)
    # How many heads, and how many tiles of queries, share each block of the mask.
    heads = t.heads // t.mask_heads
    tiles = ceil_div(t.queries, Tile) // down
    first, end = my_share(t.mask_batches * t.mask_heads * down * across)
    for index in pl.range(first, end):
        job = locate_job(index // across, t.mask_heads, t.mask_rows, Tile)
        col = index % across * Tile
        with pl.section_vector():
            pl.set_validshape(sums, [vec.rows, Tile])
            pl.expands(sums, 0.0)
        for step in pl.range(0, t.batches // t.mask_batches * heads * tiles):
            batch = job.batch + step // tiles // heads
            head = job.head + step // tiles % heads
            row = job.start + step % tiles * Tile
            queries = query_tile(t, dense_sequence(t, batch), head, row, t.queries, Tile)
            at = block_at(queries, col, t.keys, Tile, Split)
            if t.causal == 0 or col < at.row + at.rows:
                with pl.section_cube():
                    load_query_side(gm, cube, t, at)
                    load_key_side(gm, cube, t, at)
                    send_qk_and_dp(cube, vec, state, t, at)
                with pl.section_vector():
                    wait_ub(vec.qk)
                    if at.my_rows > 0:
                        recompute_probs(gm, vec, state, t, at, True)
                    release_ub(vec.qk)
                    wait_ub(state.dp)
                    if at.my_rows > 0:
                        compute_ds(gm, vec, state, t, at)
                        pl.set_validshape(sums, [at.my_rows, at.cols])
                        pl.add(sums, sums, state.scores)
                    release_ub(state.dp)
        with pl.section_vector():
            share = row_share(job.size, Split)
            if share.rows > 0:
                cols = pl.min(Tile, t.keys - col)
                offsets = [job.batch, job.head, job.start + share.offset, col]
                if t.mask_rows < t.queries:
                    pl.set_validshape(sums, [vec.rows, cols])
                    pl.set_validshape(column_sums, [1, cols])
                    pl.sum(column_sums, sums, vec.scratch, dim=1)
                    round_and_store(
                        mask_grads, offsets, [1, cols], column_sums, row_output, mask_dtype
                    )
                else:
                    extent = [share.rows, cols]
                    round_and_store(mask_grads, offsets, extent, sums, vec.mask_tile, mask_dtype)

    close_ub_channel(state.dp)
    close_ub_channel(vec.qk)
