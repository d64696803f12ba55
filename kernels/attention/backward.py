"""The gradients of q, k and v, from the P and dS of `score_grads.py`.

    dq = scale * dS @ k
    dk = scale * dS^T @ q
    dv = P^T @ grad

Each kernel walks the blocks in the order that keeps one tile of its result on the chip until it is
complete. So nothing is summed between cores, and the results do not depend on their number. As in
the forward pass, the products that consume a block may lag behind those that make it.
"""

import pypto_ops.language as pl
from pypto_ops.kernels.attention.block_matmul import (
    load_rows,
    load_transposed,
    make_accumulators,
    make_blocks,
    make_operands,
    multiply,
)
from pypto_ops.kernels.attention.blocks import (
    AttentionKey,
    AttentionTiling,
    block_at,
    key_blocks,
    locate_job,
    view_inputs,
    view_per_query,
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
    spare_slots,
    view_operands,
    zero_hidden,
)
from pypto_ops.kernels.attention.scores import (
    insert_block,
    make_buffer,
    open_products,
    round_into,
    set_up_vector,
)
from pypto_ops.kernels.common.handoff import (
    THIRD_UB_CHANNEL,
    acquire_l1,
    close_l1_channel,
    close_ub_channel,
    commit_l1,
    open_l1_channel,
    release_l1,
    release_ub,
    send_to_ub,
    wait_l1,
    wait_ub,
)
from pypto_ops.kernels.common.per_row import make_per_row, per_row
from pypto_ops.kernels.common.share import ceil_div, my_share, row_share


def view_result(pointer, dtype, batches, heads, length, width):
    """[B, H, S, D], which lies in memory as [B, S, H, D]."""
    steps = [length * heads * width, width, heads * width, 1]
    return pl.make_tensor(pointer, [batches, heads, length, width], steps, dtype=dtype)


def set_up_result(rows, dtype, width, split):
    """A finished tile passes through the vector cores, which scale it before it is rounded."""
    channel = open_products([rows, width], THIRD_UB_CHANNEL, split)
    output = make_buffer([rows, width], dtype)
    return pl.make_tuple(channel=channel, output=output)


def scale_and_store(tensor, result, dtype, t, job, share):
    pl.mul(result.channel.tile, result.channel.tile, t.scale)
    pl.set_validshape(result.output, [share.rows, t.head_size])
    round_into(result.output, result.channel.tile, dtype)
    pl.store(tensor, result.output, [job.batch, job.head, job.start + share.offset, 0])


def add_row_sums(sums, vec, state, block_sum, at, step):
    """Adds the rows of `state.scores` to `sums`, which start at step 0. `block_sum` is scratch."""
    pl.sum(block_sum.column, state.scores, vec.scratch)
    total = per_row(sums, at.my_rows)
    if step == 0:
        pl.move(total.line, block_sum.line)
    else:
        pl.add(total.line, total.line, block_sum.line)


def store_corrections(row_sums, deltas, state, p_sums, ds_sums, t, job, share):
    """Stores what makes each row's P sum to 1 and its dS to 0. Returns the sums of P."""
    offsets = [job.batch, job.head, job.start + share.offset]
    row_sum = per_row(p_sums, share.rows)
    pl.maximum(row_sum.line, row_sum.line, t.tiny)
    pl.store(row_sums, row_sum.line, offsets)
    error = per_row(ds_sums, share.rows)
    delta = per_row(state.delta, share.rows)
    pl.div(error.line, error.line, row_sum.line)
    pl.add(delta.line, delta.line, error.line)
    pl.store(deltas, delta.line, offsets)
    return row_sum.column


@pl.jit(tiling_key=AttentionKey, datatype={"q": "dtype"})
def attention_dq(
    q: pl.Ptr[pl.DT_UINT8],
    k: pl.Ptr[pl.DT_UINT8],
    v: pl.Ptr[pl.DT_UINT8],
    mask: pl.Ptr[pl.DT_UINT8],
    grad: pl.Ptr[pl.DT_UINT8],
    logsumexp: pl.Ptr[pl.DT_UINT8],
    deltas: pl.Ptr[pl.DT_UINT8],
    row_sums: pl.Ptr[pl.DT_UINT8],
    estimates: pl.Ptr[pl.DT_UINT8],
    dq: pl.Ptr[pl.DT_UINT8],
    tiling: AttentionTiling,
):
    """A job is a tile of queries. It also writes their `row_sums` and `deltas`.

    `deltas` are the corrected `estimates`. They are two tensors because `cpu` can leave out dead
    stores to the UB only in a kernel that reads nothing that it writes.
    """
    t = tiling
    gm = view_operands(q, k, v, grad, logsumexp, estimates, row_sums, dtype, t)
    corrected = view_per_query(deltas, t)
    # Huawei's compiler gives a tensor one order for all its loads, and `gm.k` is read transposed.
    untransposed = view_inputs(q, k, v, dtype, t)
    query_grads = view_result(dq, dtype, t.batches, t.heads, t.queries, t.head_size)
    cube = set_up_cube(dtype, Tile, Width, RESIDENT + spare_slots(dtype, Lag), STREAMED)
    key_ring = make_operands([Tile, Width], dtype, pl.NZ, 1 + spare_slots(dtype, Lag))
    ds_ring = make_blocks(Tile, dtype, pl.NZ)
    l0 = cube.l0.consuming
    sum_ring = make_accumulators([Tile, Width])
    vec = set_up_vector(mask, dtype, t, Tile, Mask, Split)
    state = set_up_state(vec.rows, Tile, Split)
    p_sums = make_per_row(vec.rows)
    ds_sums = make_per_row(vec.rows)
    result = set_up_result(vec.rows, dtype, Width, Split)
    open_l1_channel()

    first, end = my_share(t.batches * t.heads * ceil_div(t.queries, Tile))
    for index in pl.range(first, end):
        job = locate_job(index, t.heads, t.queries, Tile)
        steps = key_blocks(t, job, Tile)
        sums = sum_ring.next()
        for step in pl.range(0, steps + Lag):
            half = step % 2 if Lag else 0  # of L0, for the first and the last of three products
            if step < steps:
                at = block_at(t, job.batch, job.head, job.start, step * Tile, Tile, Split)
                with pl.section_cube():
                    if step == 0:
                        load_query_side(gm, cube, t, at)
                    load_key_side(gm, cube, t, at)
                    send_qk_and_dp(cube, vec, state, t, at, half)
                with pl.section_vector():
                    wait_ub(vec.qk)
                    if at.my_rows > 0:
                        block_sum = per_row(state.row_sum, at.my_rows)
                        recompute_probs(gm, vec, state, t, at, False)
                        zero_hidden(vec, state)
                        add_row_sums(p_sums, vec, state, block_sum, at, step)
                    release_ub(vec.qk)
                    wait_ub(state.dp)
                    acquire_l1()
                    ds = ds_ring.next()
                    if at.my_rows > 0:
                        block_sum = per_row(state.row_sum, at.my_rows)
                        compute_ds(gm, vec, state, at)
                        insert_block(ds, vec, state.scores, at)
                        add_row_sums(ds_sums, vec, state, block_sum, at, step)
                    release_ub(state.dp)
                    commit_l1()
            with pl.section_cube():
                if step >= Lag:
                    col = (step - Lag) * Tile
                    cols = pl.min(Tile, t.keys - col)
                    head = job.head // t.group
                    keys = load_rows(
                        key_ring, untransposed.k, job.batch, head, col, cols, t.head_size
                    )
                    ds = ds_ring.next()
                    wait_l1()
                    multiply(l0, half, sums, ds, keys, job.size, cols, t.head_size, step > Lag)
                    release_l1()
        with pl.section_cube():
            send_to_ub(result.channel, sums, job.size, t.head_size)
        with pl.section_vector():
            share = row_share(job.size, Split)
            wait_ub(result.channel)
            if share.rows > 0:
                row_sum = store_corrections(
                    gm.row_sums, corrected, state, p_sums, ds_sums, t, job, share
                )
                pl.set_validshape(result.channel.tile, [share.rows, t.head_size])
                pl.expand_div(result.channel.tile, result.channel.tile, row_sum)
                scale_and_store(query_grads, result, dtype, t, job, share)
            release_ub(result.channel)

    close_l1_channel()
    close_ub_channel(result.channel)
    close_ub_channel(state.dp)
    close_ub_channel(vec.qk)


@pl.jit(tiling_key=AttentionKey, datatype={"q": "dtype"})
def attention_dk_dv(
    q: pl.Ptr[pl.DT_UINT8],
    k: pl.Ptr[pl.DT_UINT8],
    v: pl.Ptr[pl.DT_UINT8],
    mask: pl.Ptr[pl.DT_UINT8],
    grad: pl.Ptr[pl.DT_UINT8],
    logsumexp: pl.Ptr[pl.DT_UINT8],
    deltas: pl.Ptr[pl.DT_UINT8],
    row_sums: pl.Ptr[pl.DT_UINT8],
    dk: pl.Ptr[pl.DT_UINT8],
    dv: pl.Ptr[pl.DT_UINT8],
    tiling: AttentionTiling,
):
    """A job is a tile of keys. It visits the queries of every head that shares them."""
    t = tiling
    kv_heads = t.heads // t.group
    gm = view_operands(q, k, v, grad, logsumexp, deltas, row_sums, dtype, t)
    key_grads = view_result(dk, dtype, t.batches, kv_heads, t.keys, t.head_size)
    value_grads = view_result(dv, dtype, t.batches, kv_heads, t.keys, t.value_size)
    spare = spare_slots(dtype, Lag)
    cube = set_up_cube(dtype, Tile, Width, STREAMED + spare, RESIDENT + spare)
    p_ring = make_blocks(Tile, dtype, pl.ZN)
    ds_ring = make_blocks(Tile, dtype, pl.ZN)
    l0 = cube.l0.consuming
    sums = make_accumulators([Tile, Width])
    dv_sums = sums[0]
    dk_sums = sums[1]
    vec = set_up_vector(mask, dtype, t, Tile, Mask, Split)
    state = set_up_state(vec.rows, Tile, Split)
    result = set_up_result(vec.rows, dtype, Width, Split)
    open_l1_channel()

    query_tiles = ceil_div(t.queries, Tile)
    first, end = my_share(t.batches * kv_heads * ceil_div(t.keys, Tile))
    for index in pl.range(first, end):
        job = locate_job(index, kv_heads, t.keys, Tile)
        # A causal mask hides these keys from earlier tiles of queries. If it hides them from
        # all, the last tile is still visited, so that their gradients are written as zeros.
        first_tile = pl.min(job.start // Tile, query_tiles - 1) if t.causal == 1 else 0
        per_head = query_tiles - first_tile
        steps = t.group * per_head
        with pl.section_cube():
            load_transposed(cube.keys, gm.k, job.batch, job.head, job.start, job.size, t.head_size)
            load_transposed(
                cube.values, gm.v, job.batch, job.head, job.start, job.size, t.value_size
            )
        for step in pl.range(0, steps + Lag):
            if step < steps:
                head = job.head * t.group + step // per_head
                row = (first_tile + step % per_head) * Tile
                at = block_at(t, job.batch, head, row, job.start, Tile, Split)
                with pl.section_cube():
                    load_query_side(gm, cube, t, at)
                    send_qk_and_dp(cube, vec, state, t, at)
                with pl.section_vector():
                    wait_ub(vec.qk)
                    acquire_l1()
                    probs = p_ring.next()
                    ds = ds_ring.next()
                    if at.my_rows > 0:
                        recompute_probs(gm, vec, state, t, at, True)
                        insert_block(probs, vec, state.scores, at)
                    release_ub(vec.qk)
                    wait_ub(state.dp)
                    if at.my_rows > 0:
                        compute_ds(gm, vec, state, at)
                        insert_block(ds, vec, state.scores, at)
                    release_ub(state.dp)
                    commit_l1()
            with pl.section_cube():
                if step >= Lag:
                    rows = pl.min(Tile, t.queries - (first_tile + (step - Lag) % per_head) * Tile)
                    has_loaded_next = Lag == 1 and step < steps
                    queries = cube.queries.previous() if has_loaded_next else cube.queries.current()
                    grads = cube.grads.previous() if has_loaded_next else cube.grads.current()
                    probs = p_ring.next()
                    ds = ds_ring.next()
                    wait_l1()
                    multiply(l0, 0, dv_sums, probs, grads, job.size, rows, t.value_size, step > Lag)
                    multiply(l0, 1, dk_sums, ds, queries, job.size, rows, t.head_size, step > Lag)
                    release_l1()
        with pl.section_cube():
            pl.store(value_grads, dv_sums, [job.batch, job.head, job.start, 0])
            send_to_ub(result.channel, dk_sums, job.size, t.head_size)
        with pl.section_vector():
            share = row_share(job.size, Split)
            wait_ub(result.channel)
            if share.rows > 0:
                pl.set_validshape(result.channel.tile, [share.rows, t.head_size])
                scale_and_store(key_grads, result, dtype, t, job, share)
            release_ub(result.channel)

    close_l1_channel()
    close_ub_channel(result.channel)
    close_ub_channel(state.dp)
    close_ub_channel(vec.qk)
