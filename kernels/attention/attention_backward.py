"""The gradients of q, k and v, from the weights and slopes of `attention_slopes.py`.

    dq = scale * slopes @ k
    dk = scale * slopes^T @ q
    dv = weights^T @ grad

Each kernel walks the blocks in the order that keeps one tile of its result on the chip until it is
complete. So nothing is summed between cores, and the results do not depend on their number. As in
the forward pass, the products that consume a block may run one behind those that make it.
"""

import pypto_ops.language as pl
from pypto_ops.kernels.attention.block_matmul import (
    bytes_of,
    load_rows,
    load_transposed,
    make_buffer,
    make_feed,
    make_operands,
    make_sums,
    make_weights,
    multiply,
    open_inbox,
)
from pypto_ops.kernels.attention.blocks import (
    LINE_BYTES,
    AttentionKey,
    AttentionTiling,
    block_at,
    insert_weights,
    key_blocks,
    lag_of,
    locate,
    make_per_row,
    narrow_into,
    per_row,
    set_up_vector,
    view_inputs,
    view_per_query,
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
    zero_hidden,
)
from pypto_ops.kernels.common.handoff import (
    L1_CHANNEL_SLOTS,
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
from pypto_ops.kernels.common.share import ceil_div, my_share, row_share


def view_result(pointer, dtype, batches, heads, length, width):
    """[B, H, S, D], which lies in memory as [B, S, H, D]."""
    steps = [length * heads * width, width, heads * width, 1]
    return pl.make_tensor(pointer, [batches, heads, length, width], steps, dtype=dtype)


def set_up_result(ub, dtype, width, address, split):
    """A finished tile passes through the vector cores, which scale it before it is rounded."""
    shape = [ub.rows, width]
    inbox = open_inbox(shape, address, THIRD_UB_CHANNEL, split)
    output = make_buffer(shape, dtype, pl.ND, address + ub.rows * width * 4, 6)
    return pl.make_tuple(inbox=inbox, output=output)


def scale_and_store(tensor, result, dtype, t, job, share):
    pl.mul(result.inbox.tile, result.inbox.tile, t.scale)
    pl.set_validshape(result.output, [share.rows, t.head_size])
    narrow_into(result.output, result.inbox.tile, dtype)
    pl.store(tensor, result.output, [job.batch, job.head, job.start + share.offset, 0])


def add_up_rows(ub, totals, latest, at, step):
    """`latest` is a spare tile of `per_row`."""
    pl.sum(latest.column, ub.scores, ub.scratch)
    total = per_row(totals, 0, at.my_rows)
    if step == 0:
        pl.move(total.line, latest.line)
    else:
        pl.add(total.line, total.line, latest.line)


def store_corrections(gm, deltas, state, weight_totals, slope_totals, t, job, share):
    """Makes each row's weights sum to 1 and its slopes to 0. Returns the totals."""
    offsets = [job.batch, job.head, job.start + share.offset]
    total = per_row(weight_totals, 0, share.rows)
    pl.maximum(total.line, total.line, t.tiny)
    pl.store(gm.totals, total.line, offsets)
    excess = per_row(slope_totals, 0, share.rows)
    delta = per_row(state.deltas, 0, share.rows)
    pl.div(excess.line, excess.line, total.line)
    pl.add(delta.line, delta.line, excess.line)
    pl.store(deltas, delta.line, offsets)
    return total.column


@pl.jit(tiling_key=AttentionKey, datatype={"q": "dtype"})
def attention_dq(
    q: pl.Ptr[pl.DT_UINT8],
    k: pl.Ptr[pl.DT_UINT8],
    v: pl.Ptr[pl.DT_UINT8],
    mask: pl.Ptr[pl.DT_UINT8],
    grad: pl.Ptr[pl.DT_UINT8],
    logsumexp: pl.Ptr[pl.DT_UINT8],
    deltas: pl.Ptr[pl.DT_UINT8],
    totals: pl.Ptr[pl.DT_UINT8],
    estimates: pl.Ptr[pl.DT_UINT8],
    dq: pl.Ptr[pl.DT_UINT8],
    tiling: AttentionTiling,
):
    """A job is a tile of queries. It also writes their `totals`, and `deltas` from `estimates`.

    The last two are kept apart, since a CPU skips more work in a kernel that updates no tensor.
    """
    t = tiling
    gm = view_operands(q, k, v, grad, logsumexp, estimates, totals, dtype, t)
    settled = view_per_query(deltas, t)
    # Huawei's compiler gives a tensor one order for all its loads, and `gm.k` is read transposed.
    untransposed = view_inputs(q, k, v, dtype, t)
    query_grads = view_result(dq, dtype, t.batches, t.heads, t.queries, t.head_size)
    l1 = set_up_operands(dtype, Tile, Width, False)
    key_ring = make_operands([Tile, Width], dtype, pl.NZ, l1.end, [14])
    slope_ring = make_weights(Tile, dtype, pl.NZ, l1.end + bytes_of(Tile, Width, dtype))
    feed = make_feed(Tile, Tile, Width, dtype, 1)
    sum_ring = make_sums([Tile, Width], l1.sums_end, [15, 16])
    ub = set_up_vector(mask, dtype, t, Tile, Mask, Split)
    state = set_up_slopes(ub, Tile, Split)
    weight_totals = make_per_row(ub.rows, state.end, [7])
    slope_totals = make_per_row(ub.rows, state.end + LINE_BYTES, [8])
    result = set_up_result(ub, dtype, Width, state.end + 2 * LINE_BYTES, Split)
    open_l1_channel()

    lag = lag_of(Split)
    first, end = my_share(t.batches * t.heads * ceil_div(t.queries, Tile))
    for index in pl.range(first, end):
        job = locate(index, t.heads, t.queries, Tile)
        steps = key_blocks(t, job, Tile)
        sums = sum_ring.next()
        for step in pl.range(0, steps + lag):
            if step < steps:
                at = block_at(t, job.batch, job.head, job.start, step * Tile, Tile, Split)
                with pl.section_cube():
                    if step == 0:
                        load_query_side(gm, l1, t, at)
                    load_key_side(gm, l1, t, at)
                    send_products(l1, ub, state, t, at)
                with pl.section_vector():
                    receive_scores(ub, t, at)
                    if at.my_rows > 0:
                        spare = per_row(state.totals, 0, at.my_rows)
                        recompute_weights(gm, ub, state, t, at, False)
                        zero_hidden(ub)
                        add_up_rows(ub, weight_totals, spare, at, step)
                    wait_ub(state.inbox)
                    acquire_l1()
                    slopes = slope_ring.next()
                    if at.my_rows > 0:
                        spare = per_row(state.totals, 0, at.my_rows)
                        recompute_slopes(gm, ub, state, at)
                        insert_weights(ub, at, slopes)
                        add_up_rows(ub, slope_totals, spare, at, step)
                    release_ub(state.inbox)
                    commit_l1()
            with pl.section_cube():
                if step >= lag:
                    col = (step - lag) * Tile
                    cols = pl.min(Tile, t.keys - col)
                    head = job.head // t.group
                    keys = load_rows(
                        key_ring, untransposed.k, job.batch, head, col, cols, t.head_size
                    )
                    block = slope_ring.next()
                    wait_l1()
                    multiply(feed, sums, block, keys, job.size, cols, t.head_size, step > lag)
                    release_l1()
        with pl.section_cube():
            send_to_ub(result.inbox, sums, job.size, t.head_size)
        with pl.section_vector():
            share = row_share(job.size, Split)
            wait_ub(result.inbox)
            if share.rows > 0:
                total = store_corrections(
                    gm, settled, state, weight_totals, slope_totals, t, job, share
                )
                pl.set_validshape(result.inbox.tile, [share.rows, t.head_size])
                pl.expand_div(result.inbox.tile, result.inbox.tile, total)
                scale_and_store(query_grads, result, dtype, t, job, share)
            release_ub(result.inbox)

    close_l1_channel()
    close_ub_channel(result.inbox)
    close_ub_channel(state.inbox)
    close_ub_channel(ub.inbox)


@pl.jit(tiling_key=AttentionKey, datatype={"q": "dtype"})
def attention_dk_dv(
    q: pl.Ptr[pl.DT_UINT8],
    k: pl.Ptr[pl.DT_UINT8],
    v: pl.Ptr[pl.DT_UINT8],
    mask: pl.Ptr[pl.DT_UINT8],
    grad: pl.Ptr[pl.DT_UINT8],
    logsumexp: pl.Ptr[pl.DT_UINT8],
    deltas: pl.Ptr[pl.DT_UINT8],
    totals: pl.Ptr[pl.DT_UINT8],
    dk: pl.Ptr[pl.DT_UINT8],
    dv: pl.Ptr[pl.DT_UINT8],
    tiling: AttentionTiling,
):
    """A job is a tile of keys. It meets the queries of every head that shares them."""
    t = tiling
    kv_heads = t.heads // t.group
    gm = view_operands(q, k, v, grad, logsumexp, deltas, totals, dtype, t)
    key_grads = view_result(dk, dtype, t.batches, kv_heads, t.keys, t.head_size)
    value_grads = view_result(dv, dtype, t.batches, kv_heads, t.keys, t.value_size)
    l1 = set_up_operands(dtype, Tile, Width, True)
    ring_bytes = L1_CHANNEL_SLOTS * bytes_of(Tile, Tile, dtype)
    weight_ring = make_weights(Tile, dtype, pl.ZN, l1.end)
    slope_ring = make_weights(Tile, dtype, pl.ZN, l1.end + ring_bytes)
    feed = make_feed(Tile, Tile, Width, dtype, 1)
    sums = make_sums([Tile, Width], l1.sums_end, [14, 15])
    ub = set_up_vector(mask, dtype, t, Tile, Mask, Split)
    state = set_up_slopes(ub, Tile, Split)
    result = set_up_result(ub, dtype, Width, state.end, Split)
    open_l1_channel()

    lag = lag_of(Split)
    query_tiles = ceil_div(t.queries, Tile)
    first, end = my_share(t.batches * kv_heads * ceil_div(t.keys, Tile))
    for index in pl.range(first, end):
        job = locate(index, kv_heads, t.keys, Tile)
        # Keys that no query can see still meet the last tile, which gives them their zeros.
        blind = pl.min(job.start // Tile, query_tiles - 1) if t.causal == 1 else 0
        per_head = query_tiles - blind
        steps = t.group * per_head
        with pl.section_cube():
            load_transposed(l1.keys, gm.k, job.batch, job.head, job.start, job.size, t.head_size)
            load_transposed(l1.values, gm.v, job.batch, job.head, job.start, job.size, t.value_size)
        for step in pl.range(0, steps + lag):
            if step < steps:
                head = job.head * t.group + step // per_head
                row = (blind + step % per_head) * Tile
                at = block_at(t, job.batch, head, row, job.start, Tile, Split)
                with pl.section_cube():
                    load_query_side(gm, l1, t, at)
                    send_products(l1, ub, state, t, at)
                with pl.section_vector():
                    receive_scores(ub, t, at)
                    acquire_l1()
                    weights = weight_ring.next()
                    slopes = slope_ring.next()
                    if at.my_rows > 0:
                        recompute_weights(gm, ub, state, t, at, True)
                        insert_weights(ub, at, weights)
                    wait_ub(state.inbox)
                    if at.my_rows > 0:
                        recompute_slopes(gm, ub, state, at)
                        insert_weights(ub, at, slopes)
                    release_ub(state.inbox)
                    commit_l1()
            with pl.section_cube():
                if step >= lag:
                    rows = pl.min(Tile, t.queries - (blind + (step - lag) % per_head) * Tile)
                    is_ahead = lag == 1 and step < steps
                    queries = l1.queries.previous() if is_ahead else l1.queries.current()
                    grads = l1.grads.previous() if is_ahead else l1.grads.current()
                    a = weight_ring.next()
                    b = slope_ring.next()
                    wait_l1()
                    multiply(feed, sums[0], a, grads, job.size, rows, t.value_size, step > lag)
                    multiply(feed, sums[1], b, queries, job.size, rows, t.head_size, step > lag)
                    release_l1()
        with pl.section_cube():
            pl.store(value_grads, sums[0], [job.batch, job.head, job.start, 0])
            send_to_ub(result.inbox, sums[1], job.size, t.head_size)
        with pl.section_vector():
            share = row_share(job.size, Split)
            wait_ub(result.inbox)
            if share.rows > 0:
                pl.set_validshape(result.inbox.tile, [share.rows, t.head_size])
                scale_and_store(key_grads, result, dtype, t, job, share)
            release_ub(result.inbox)

    close_l1_channel()
    close_ub_channel(result.inbox)
    close_ub_channel(state.inbox)
    close_ub_channel(ub.inbox)
