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
    GENERAL,
    PACKED,
    PLAIN,
    AttentionKey,
    AttentionTiling,
    block_at,
    dense_sequence,
    locate_job,
    query_tile,
    seeing_queries,
    view_inputs,
    view_per_query,
    view_sinks,
    visible_keys,
)
from pypto_ops.kernels.attention.dropout import drop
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
    through_cap,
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
from pypto_ops.kernels.attention.sequences import read_sequence, view_lengths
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
from pypto_ops.kernels.common.share import (
    ceil_div,
    count_my_waves,
    my_share,
    place_in_waves,
    row_share,
)


def view_result(pointer, dtype, batches, heads, length, width):
    """[B, H, S, D], which lies in memory as [B, S, H, D]."""
    steps = [length * heads * width, width, heads * width, 1]
    return pl.make_tensor(pointer, [batches, heads, length, width], steps, dtype=dtype)


def set_up_result(rows, dtype, width, split):
    """A finished tile passes through the vector cores, which scale it before it is rounded."""
    channel = open_products([rows, width], THIRD_UB_CHANNEL, split)
    output = make_buffer([rows, width], dtype)
    return pl.make_tuple(channel=channel, output=output)


def scale_and_store(tensor, result, dtype, t, offsets, rows):
    pl.mul(result.channel.tile, result.channel.tile, t.scale)
    pl.set_validshape(result.output, [rows, t.head_size])
    round_into(result.output, result.channel.tile, dtype)
    pl.store(tensor, result.output, offsets)


def add_row_sums(sums, vec, state, block_sum, at, step):
    """Adds the rows of `state.scores` to `sums`, which start at step 0. `block_sum` is scratch."""
    pl.sum(block_sum.column, state.scores, vec.scratch)
    total = per_row(sums, at.my_rows)
    if step == 0:
        pl.move(total.line, block_sum.line)
    else:
        pl.add(total.line, total.line, block_sum.line)


def store_corrections(gm, more, vec, state, t, queries, share):
    """Stores what makes each row's P sum to 1 and its dS to 0. Returns the sums of P.

    A sink is one more column of P, whose dP is 0. Its dS is the row's term of the sink's gradient.
    """
    offsets = [queries.batch, queries.head, queries.row + share.offset]
    row_sum = per_row(more.p_sums, share.rows)
    error = per_row(more.ds_sums, share.rows)
    delta = per_row(state.delta, share.rows)
    if vec.form != PLAIN and t.has_sinks == 1:
        minus_p = per_row(state.row_sum, share.rows).line
        term = per_row(state.logsumexp, share.rows).line
        pl.expands(minus_p, pl.getval(more.sinks, queries.head))
        pl.sub(minus_p, minus_p, term)
        pl.exp(minus_p, minus_p)
        pl.add(row_sum.line, row_sum.line, minus_p)
        pl.neg(minus_p, minus_p)
        pl.mul(term, minus_p, delta.line)
        pl.add(error.line, error.line, term)
    pl.maximum(row_sum.line, row_sum.line, t.tiny)
    pl.store(gm.row_sums, row_sum.line, offsets)
    pl.div(error.line, error.line, row_sum.line)
    pl.add(delta.line, delta.line, error.line)
    pl.store(more.deltas, delta.line, offsets)
    if vec.form != PLAIN and t.has_sinks == 1:
        sink_grad = per_row(state.row_sum, share.rows).line
        pl.mul(sink_grad, sink_grad, delta.line)
        pl.div(sink_grad, sink_grad, row_sum.line)
        pl.store(more.sink_grads, sink_grad, offsets)
    return row_sum.column


def sum_dq(gm, more, cube, vec, state, result, dtype, t, sequence, head, start, split, lag):
    """One job: the tile of a sequence's queries from `start` on."""
    tile = vec.tile
    queries = query_tile(t, sequence, head, start, sequence.queries, tile)
    keys = visible_keys(t, sequence, queries, tile, vec.form)
    l0 = cube.l0.consuming
    sums = more.sum_ring.next()
    for step in pl.range(0, keys.blocks + lag):
        half = step % 2 if lag else 0  # of L0, for the first and the last of three products
        if step < keys.blocks:
            at = block_at(queries, keys.first + step * tile, keys.end, tile, split)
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
                    add_row_sums(more.p_sums, vec, state, block_sum, at, step)
                release_ub(vec.qk)
                wait_ub(state.dp)
                acquire_l1()
                ds = more.ds_ring.next()
                if at.my_rows > 0:
                    block_sum = per_row(state.row_sum, at.my_rows)
                    compute_ds(gm, vec, state, t, at)
                    if vec.form == PLAIN:
                        insert_block(ds, vec, state.scores, at)
                    add_row_sums(more.ds_sums, vec, state, block_sum, at, step)
                    if vec.form != PLAIN:
                        through_cap(vec, state, t)
                        insert_block(ds, vec, state.scores, at)
                release_ub(state.dp)
                commit_l1()
        with pl.section_cube():
            if step >= lag:
                col = keys.first + (step - lag) * tile
                cols = pl.min(tile, keys.end - col)
                operand = load_rows(
                    more.key_ring, more.k, queries.batch, queries.kv_head, col, cols, t.head_size
                )
                ds = more.ds_ring.next()
                wait_l1()
                multiply(l0, half, sums, ds, operand, queries.rows, cols, t.head_size, step > lag)
                release_l1()
    with pl.section_cube():
        send_to_ub(result.channel, sums, queries.rows, t.head_size)
    with pl.section_vector():
        share = row_share(queries.rows, split)
        wait_ub(result.channel)
        if share.rows > 0:
            row_sum = store_corrections(gm, more, vec, state, t, queries, share)
            pl.set_validshape(result.channel.tile, [share.rows, t.head_size])
            pl.expand_div(result.channel.tile, result.channel.tile, row_sum)
            offsets = [queries.batch, head, queries.row + share.offset, 0]
            scale_and_store(more.dq, result, dtype, t, offsets, share.rows)
        release_ub(result.channel)


@pl.jit(tiling_key=AttentionKey, datatype={"q": "dtype"})
def attention_dq(
    q: pl.Ptr[pl.DT_UINT8],
    k: pl.Ptr[pl.DT_UINT8],
    v: pl.Ptr[pl.DT_UINT8],
    mask: pl.Ptr[pl.DT_UINT8],
    seed: pl.Ptr[pl.DT_UINT8],
    grad: pl.Ptr[pl.DT_UINT8],
    logsumexp: pl.Ptr[pl.DT_UINT8],
    deltas: pl.Ptr[pl.DT_UINT8],
    row_sums: pl.Ptr[pl.DT_UINT8],
    cu_seq_q: pl.Ptr[pl.DT_UINT8],
    cu_seq_k: pl.Ptr[pl.DT_UINT8],
    seqused_k: pl.Ptr[pl.DT_UINT8],
    estimates: pl.Ptr[pl.DT_UINT8],
    sinks: pl.Ptr[pl.DT_UINT8],
    sink_grads: pl.Ptr[pl.DT_UINT8],
    dq: pl.Ptr[pl.DT_UINT8],
    tiling: AttentionTiling,
):
    """A job is a tile of queries. It also writes their `row_sums`, `deltas` and `sink_grads`.

    `deltas` are the corrected `estimates`. They are two tensors because `cpu` can leave out dead
    stores to the UB only in a kernel that reads nothing that it writes.
    """
    t = tiling
    gm = view_operands(q, k, v, grad, logsumexp, estimates, row_sums, dtype, t)
    # Huawei's compiler gives a tensor one order for all its loads, and `gm.k` is read transposed.
    untransposed = view_inputs(q, k, v, dtype, t)
    cube = set_up_cube(dtype, Tile, Width, RESIDENT + spare_slots(dtype, Lag), STREAMED)
    key_ring = make_operands([Tile, Width], dtype, pl.NZ, 1 + spare_slots(dtype, Lag))
    ds_ring = make_blocks(Tile, dtype, pl.NZ)
    sum_ring = make_accumulators([Tile, Width])
    vec = set_up_vector(mask, dtype, t, Tile, Form, Mask, Split)
    state = set_up_state(vec, seed, Split)
    p_sums = make_per_row(vec.rows)
    ds_sums = make_per_row(vec.rows)
    result = set_up_result(vec.rows, dtype, Width, Split)
    more = pl.make_tuple(
        k=untransposed.k,
        sinks=view_sinks(sinks, t),
        deltas=view_per_query(deltas, t),
        sink_grads=view_per_query(sink_grads, t),
        dq=view_result(dq, dtype, t.batches, t.heads, t.queries, t.head_size),
        key_ring=key_ring,
        ds_ring=ds_ring,
        sum_ring=sum_ring,
        p_sums=p_sums,
        ds_sums=ds_sums,
    )
    open_l1_channel()

    if Form == PACKED:
        lengths = view_lengths(cu_seq_q, cu_seq_k, seqused_k, t)
        dealt = 0
        for number in pl.range(0, t.sequences):
            sequence = read_sequence(lengths, t, number, Form)
            tiles = ceil_div(sequence.queries, Tile) if sequence.keys > 0 else 0
            for wave in pl.range(count_my_waves(dealt), count_my_waves(dealt + t.heads * tiles)):
                place = place_in_waves(wave) - dealt
                head = place % t.heads
                start = (tiles - 1 - place // t.heads) * Tile
                sum_dq(
                    gm, more, cube, vec, state, result, dtype, t, sequence, head, start, Split, Lag
                )
            dealt = dealt + t.heads * tiles
    else:
        first, end = my_share(t.batches * t.heads * ceil_div(t.queries, Tile))
        for index in pl.range(first, end):
            job = locate_job(index, t.heads, t.queries, Tile)
            whole = dense_sequence(t, job.batch)
            sum_dq(
                gm, more, cube, vec, state, result, dtype, t, whole, job.head, job.start, Split, Lag
            )

    close_l1_channel()
    close_ub_channel(result.channel)
    close_ub_channel(state.dp)
    close_ub_channel(vec.qk)


def sum_dk_dv(gm, more, cube, vec, state, result, dtype, t, sequence, kv_head, start, split, lag):
    """One job: the tile of a sequence's keys from `start` on."""
    tile = vec.tile
    batch = sequence.batch
    col = sequence.first_key + start
    size = pl.min(tile, sequence.keys - start)
    # If no query sees these keys, one block is still visited, so that their gradients are zeros.
    seen_by = seeing_queries(t, sequence, start, size, tile, vec.form)
    steps = t.group * seen_by.blocks
    l0 = cube.l0.consuming
    with pl.section_cube():
        load_transposed(cube.keys, gm.k, batch, kv_head, col, size, t.head_size)
        load_transposed(cube.values, gm.v, batch, kv_head, col, size, t.value_size)
    for step in pl.range(0, steps + lag):
        if step < steps:
            head = kv_head * t.group + step // seen_by.blocks
            row = seen_by.first + step % seen_by.blocks * tile
            queries = query_tile(t, sequence, head, row, seen_by.end, tile)
            at = block_at(queries, col, sequence.first_key + sequence.keys, tile, split)
            with pl.section_cube():
                load_query_side(gm, cube, t, at)
                send_qk_and_dp(cube, vec, state, t, at)
            with pl.section_vector():
                wait_ub(vec.qk)
                acquire_l1()
                probs = more.p_ring.next()
                ds = more.ds_ring.next()
                if at.my_rows > 0:
                    recompute_probs(gm, vec, state, t, at, True)
                    if vec.form == GENERAL and t.drop_below > 0:
                        drop(state.dropout, vec.scratch, state.scores, t)
                        insert_block(probs, vec, vec.scratch, at)
                    else:
                        insert_block(probs, vec, state.scores, at)
                release_ub(vec.qk)
                wait_ub(state.dp)
                if at.my_rows > 0:
                    compute_ds(gm, vec, state, t, at)
                    through_cap(vec, state, t)
                    insert_block(ds, vec, state.scores, at)
                release_ub(state.dp)
                commit_l1()
        with pl.section_cube():
            if step >= lag:
                late_row = seen_by.first + (step - lag) % seen_by.blocks * tile
                rows = pl.min(tile, seen_by.end - late_row)
                has_loaded_next = lag == 1 and step < steps
                operand = cube.queries.previous() if has_loaded_next else cube.queries.current()
                grads = cube.grads.previous() if has_loaded_next else cube.grads.current()
                probs = more.p_ring.next()
                ds = more.ds_ring.next()
                wait_l1()
                multiply(l0, 0, more.dv_sums, probs, grads, size, rows, t.value_size, step > lag)
                multiply(l0, 1, more.dk_sums, ds, operand, size, rows, t.head_size, step > lag)
                release_l1()
    with pl.section_cube():
        pl.store(more.dv, more.dv_sums, [batch, kv_head, col, 0])
        send_to_ub(result.channel, more.dk_sums, size, t.head_size)
    with pl.section_vector():
        share = row_share(size, split)
        wait_ub(result.channel)
        if share.rows > 0:
            pl.set_validshape(result.channel.tile, [share.rows, t.head_size])
            offsets = [batch, kv_head, col + share.offset, 0]
            scale_and_store(more.dk, result, dtype, t, offsets, share.rows)
        release_ub(result.channel)


@pl.jit(tiling_key=AttentionKey, datatype={"q": "dtype"})
def attention_dk_dv(
    q: pl.Ptr[pl.DT_UINT8],
    k: pl.Ptr[pl.DT_UINT8],
    v: pl.Ptr[pl.DT_UINT8],
    mask: pl.Ptr[pl.DT_UINT8],
    seed: pl.Ptr[pl.DT_UINT8],
    grad: pl.Ptr[pl.DT_UINT8],
    logsumexp: pl.Ptr[pl.DT_UINT8],
    deltas: pl.Ptr[pl.DT_UINT8],
    row_sums: pl.Ptr[pl.DT_UINT8],
    cu_seq_q: pl.Ptr[pl.DT_UINT8],
    cu_seq_k: pl.Ptr[pl.DT_UINT8],
    seqused_k: pl.Ptr[pl.DT_UINT8],
    dk: pl.Ptr[pl.DT_UINT8],
    dv: pl.Ptr[pl.DT_UINT8],
    tiling: AttentionTiling,
):
    """A job is a tile of keys. It visits the queries of every head that shares them."""
    t = tiling
    kv_heads = t.heads // t.group
    gm = view_operands(q, k, v, grad, logsumexp, deltas, row_sums, dtype, t)
    spare = spare_slots(dtype, Lag)
    cube = set_up_cube(dtype, Tile, Width, STREAMED + spare, RESIDENT + spare)
    p_ring = make_blocks(Tile, dtype, pl.ZN)
    ds_ring = make_blocks(Tile, dtype, pl.ZN)
    sums = make_accumulators([Tile, Width])
    vec = set_up_vector(mask, dtype, t, Tile, Form, Mask, Split)
    state = set_up_state(vec, seed, Split)
    result = set_up_result(vec.rows, dtype, Width, Split)
    more = pl.make_tuple(
        dk=view_result(dk, dtype, t.batches, kv_heads, t.keys, t.head_size),
        dv=view_result(dv, dtype, t.batches, kv_heads, t.keys, t.value_size),
        p_ring=p_ring,
        ds_ring=ds_ring,
        dv_sums=sums[0],
        dk_sums=sums[1],
    )
    open_l1_channel()

    if Form == PACKED:
        lengths = view_lengths(cu_seq_q, cu_seq_k, seqused_k, t)
        dealt = 0
        for number in pl.range(0, t.sequences):
            sequence = read_sequence(lengths, t, number, Form)
            jobs = kv_heads * ceil_div(sequence.keys, Tile) if sequence.queries > 0 else 0
            for wave in pl.range(count_my_waves(dealt), count_my_waves(dealt + jobs)):
                place = place_in_waves(wave) - dealt
                head = place % kv_heads
                start = place // kv_heads * Tile
                sum_dk_dv(
                    gm, more, cube, vec, state, result, dtype, t, sequence, head, start, Split, Lag
                )
            dealt = dealt + jobs
    else:
        first, end = my_share(t.batches * kv_heads * ceil_div(t.keys, Tile))
        for index in pl.range(first, end):
            job = locate_job(index, kv_heads, t.keys, Tile)
            whole = dense_sequence(t, job.batch)
            sum_dk_dv(
                gm, more, cube, vec, state, result, dtype, t, whole, job.head, job.start, Split, Lag
            )

    close_l1_channel()
    close_ub_channel(result.channel)
    close_ub_channel(state.dp)
    close_ub_channel(vec.qk)
