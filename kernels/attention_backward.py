"""The gradients of q, k and v, from the weights and slopes of `attention_slopes.py`.

    dq = scale * slopes @ k
    dk = scale * slopes^T @ q
    dv = weights^T @ grad

Each kernel walks the blocks in the order that keeps one tile of its result on the chip until it is
complete. So nothing is summed between cores, and the results do not depend on their number. As in
the forward pass, the products that consume a block run one block behind those that make it.
"""

import pypto_ops.language as pl
from pypto_ops.kernels import attention_blocks as blocks
from pypto_ops.kernels import attention_cube as cube
from pypto_ops.kernels import attention_slopes as slopes
from pypto_ops.kernels import gemm


def view_result(pointer, dtype, batches, heads, length, width):
    """[B, H, S, D], which lies in memory as [B, S, H, D]."""
    steps = [length * heads * width, width, heads * width, 1]
    return pl.make_tensor(pointer, [batches, heads, length, width], steps, dtype=dtype)


def set_up_result(ub, width, address, split):
    """A finished tile passes through the vector cores, which scale it before it is rounded."""
    shape = [ub.rows, width]
    inbox = cube.open_inbox(shape, address, cube.THIRD_CHANNEL, split)
    output = blocks.make_buffer(shape, ub.dtype, pl.ND, address + ub.rows * width * 4, 6)
    return pl.make_tuple(inbox=inbox, output=output, dtype=ub.dtype)


def scale_and_store(tensor, result, t, job, share):
    pl.mul(result.inbox.tile, result.inbox.tile, t.scale)
    pl.set_validshape(result.output, [share.my_rows, t.head_size])
    blocks.narrow_into(result.output, result.inbox.tile, result.dtype)
    pl.store(tensor, result.output, [job.batch, job.head, job.start + share.skipped, 0])


def add_up_rows(ub, totals, spare, at, step):
    if at.my_rows > 0:
        total = blocks.per_row(totals, 0, at.my_rows)
        if step == 0:
            pl.sum(total.column, ub.scores, ub.scratch)
        else:
            latest = blocks.per_row(spare, 0, at.my_rows)
            pl.sum(latest.column, ub.scores, ub.scratch)
            pl.add(total.line, total.line, latest.line)


def store_corrections(gm, state, weight_totals, slope_totals, t, job, share):
    """Makes each row's weights sum to 1 and its slopes to 0. Returns the factors."""
    offsets = [job.batch, job.head, job.start + share.skipped]
    factor = blocks.per_row(weight_totals, 0, share.my_rows)
    pl.maximum(factor.line, factor.line, t.tiny)
    pl.recip(factor.line, factor.line)
    pl.store(gm.factors, factor.line, offsets)
    excess = blocks.per_row(slope_totals, 0, share.my_rows)
    delta = blocks.per_row(state.deltas, 0, share.my_rows)
    pl.mul(excess.line, excess.line, factor.line)
    pl.add(delta.line, delta.line, excess.line)
    pl.store(gm.deltas, delta.line, offsets)
    return factor.column


@pl.jit(tiling_key=blocks.AttentionKey, datatype={"q": "dtype"})
def attention_dq(
    q: pl.Ptr[pl.DT_UINT8],
    k: pl.Ptr[pl.DT_UINT8],
    v: pl.Ptr[pl.DT_UINT8],
    mask: pl.Ptr[pl.DT_UINT8],
    grad: pl.Ptr[pl.DT_UINT8],
    logsumexp: pl.Ptr[pl.DT_UINT8],
    deltas: pl.Ptr[pl.DT_UINT8],
    factors: pl.Ptr[pl.DT_UINT8],
    dq: pl.Ptr[pl.DT_UINT8],
    tiling: slopes.BackwardTiling,
):
    """A job is a tile of queries. It also settles their `factors` and `deltas`."""
    t = tiling
    gm = slopes.view_operands(q, k, v, grad, logsumexp, deltas, factors, dtype, t)
    query_grads = view_result(dq, dtype, t.batches, t.heads, t.queries, t.head_size)
    l1 = slopes.set_up_cube(dtype, Tile, Width, False)
    key_ring = cube.make_operands([Tile, Width], dtype, pl.NZ, l1.end, [14])
    slope_ring = cube.make_weights(Tile, dtype, pl.NZ, l1.end + cube.bytes_of(Tile, Width, dtype))
    feed = cube.make_feed(Tile, Tile, Width, dtype, 1)
    sum_ring = cube.make_sums([Tile, Width], l1.sums_end, [15, 16])
    ub = blocks.set_up_vector(mask, dtype, t, Tile, Mask, Split)
    state = slopes.set_up_slopes(ub, Tile, Split)
    weight_totals = blocks.make_per_row(ub.rows, state.end, [7])
    slope_totals = blocks.make_per_row(ub.rows, state.end + blocks.LINE_BYTES, [8])
    result = set_up_result(ub, Width, state.end + 2 * blocks.LINE_BYTES, Split)
    cube.open_weights()

    first, end = blocks.my_share(t.batches * t.heads * gemm.ceil_div(t.queries, Tile))
    for index in pl.range(first, end):
        job = blocks.locate(index, t.heads, t.queries, Tile)
        steps = blocks.key_blocks(t, job, Tile)
        sums = sum_ring.next()
        for step in pl.range(0, steps + 1):
            if step < steps:
                at = blocks.block_at(t, job.batch, job.head, job.start, step * Tile, Tile, Split)
                with pl.section_cube():
                    if step == 0:
                        slopes.load_query_side(gm, l1, t, at)
                    slopes.load_key_side(gm, l1, t, at)
                    slopes.send_products(l1, ub, state, t, at)
                with pl.section_vector():
                    slopes.receive_weights(gm, ub, state, t, at, False)
                    add_up_rows(ub, weight_totals, state.factors, at, step)
                    slopes.receive_slopes(gm, ub, state, at)
                    add_up_rows(ub, slope_totals, state.factors, at, step)
                    cube.claim_weights()
                    blocks.insert_weights(ub, at, slope_ring)
                    cube.send_weights()
            with pl.section_cube():
                if step > 0:
                    col = (step - 1) * Tile
                    cols = pl.min(Tile, t.keys - col)
                    head = job.head // t.group
                    keys = cube.load_rows(key_ring, gm.k, job.batch, head, col, cols, t.head_size)
                    block = slope_ring.next()
                    cube.receive_weights()
                    cube.multiply(feed, sums, block, keys, job.size, cols, t.head_size, step > 1)
                    cube.release_weights()
        with pl.section_cube():
            cube.send(result.inbox, sums)
        with pl.section_vector():
            share = blocks.share_of(job.size, Split)
            cube.receive(result.inbox)
            if share.my_rows > 0:
                factor = store_corrections(gm, state, weight_totals, slope_totals, t, job, share)
                pl.set_validshape(result.inbox.tile, [share.my_rows, t.head_size])
                pl.expand_mul(result.inbox.tile, result.inbox.tile, factor)
                scale_and_store(query_grads, result, t, job, share)
            cube.release(result.inbox)

    cube.close_weights()
    cube.close_inbox(result.inbox)
    cube.close_inbox(state.inbox)
    cube.close_inbox(ub.inbox)


@pl.jit(tiling_key=blocks.AttentionKey, datatype={"q": "dtype"})
def attention_dk_dv(
    q: pl.Ptr[pl.DT_UINT8],
    k: pl.Ptr[pl.DT_UINT8],
    v: pl.Ptr[pl.DT_UINT8],
    mask: pl.Ptr[pl.DT_UINT8],
    grad: pl.Ptr[pl.DT_UINT8],
    logsumexp: pl.Ptr[pl.DT_UINT8],
    deltas: pl.Ptr[pl.DT_UINT8],
    factors: pl.Ptr[pl.DT_UINT8],
    dk: pl.Ptr[pl.DT_UINT8],
    dv: pl.Ptr[pl.DT_UINT8],
    tiling: slopes.BackwardTiling,
):
    """A job is a tile of keys. It meets the queries of every head that shares them."""
    t = tiling
    kv_heads = t.heads // t.group
    gm = slopes.view_operands(q, k, v, grad, logsumexp, deltas, factors, dtype, t)
    key_grads = view_result(dk, dtype, t.batches, kv_heads, t.keys, t.head_size)
    value_grads = view_result(dv, dtype, t.batches, kv_heads, t.keys, t.value_size)
    l1 = slopes.set_up_cube(dtype, Tile, Width, True)
    ring_bytes = cube.WEIGHT_SLOTS * cube.bytes_of(Tile, Tile, dtype)
    weight_ring = cube.make_weights(Tile, dtype, pl.ZN, l1.end)
    slope_ring = cube.make_weights(Tile, dtype, pl.ZN, l1.end + ring_bytes)
    feed = cube.make_feed(Tile, Tile, Width, dtype, 1)
    sums = cube.make_sums([Tile, Width], l1.sums_end, [14, 15])
    ub = blocks.set_up_vector(mask, dtype, t, Tile, Mask, Split)
    state = slopes.set_up_slopes(ub, Tile, Split)
    result = set_up_result(ub, Width, state.end, Split)
    cube.open_weights()

    query_tiles = gemm.ceil_div(t.queries, Tile)
    first, end = blocks.my_share(t.batches * kv_heads * gemm.ceil_div(t.keys, Tile))
    for index in pl.range(first, end):
        job = blocks.locate(index, kv_heads, t.keys, Tile)
        # Keys that no query can see still meet the last tile, which gives them their zeros.
        blind = pl.min(job.start // Tile, query_tiles - 1) * t.causal
        per_head = query_tiles - blind
        steps = t.group * per_head
        for step in pl.range(0, steps + 1):
            if step < steps:
                head = job.head * t.group + step // per_head
                row = (blind + step % per_head) * Tile
                at = blocks.block_at(t, job.batch, head, row, job.start, Tile, Split)
                with pl.section_cube():
                    if step == 0:
                        slopes.load_key_side(gm, l1, t, at)
                    slopes.load_query_side(gm, l1, t, at)
                    slopes.send_products(l1, ub, state, t, at)
                with pl.section_vector():
                    slopes.receive_weights(gm, ub, state, t, at, True)
                    cube.claim_weights()
                    blocks.insert_weights(ub, at, weight_ring)
                    slopes.receive_slopes(gm, ub, state, at)
                    blocks.insert_weights(ub, at, slope_ring)
                    cube.send_weights()
            with pl.section_cube():
                if step > 0:
                    rows = pl.min(Tile, t.queries - (blind + (step - 1) % per_head) * Tile)
                    queries = l1.queries.previous() if step < steps else l1.queries.current()
                    grads = l1.grads.previous() if step < steps else l1.grads.current()
                    a = weight_ring.next()
                    b = slope_ring.next()
                    cube.receive_weights()
                    cube.multiply(feed, sums[0], a, grads, job.size, rows, t.value_size, step > 1)
                    cube.multiply(feed, sums[1], b, queries, job.size, rows, t.head_size, step > 1)
                    cube.release_weights()
        with pl.section_cube():
            pl.store(value_grads, sums[0], [job.batch, job.head, job.start, 0])
            cube.send(result.inbox, sums[1])
        with pl.section_vector():
            share = blocks.share_of(job.size, Split)
            cube.receive(result.inbox)
            if share.my_rows > 0:
                pl.set_validshape(result.inbox.tile, [share.my_rows, t.head_size])
                scale_and_store(key_grads, result, t, job, share)
            cube.release(result.inbox)

    cube.close_weights()
    cube.close_inbox(result.inbox)
    cube.close_inbox(state.inbox)
    cube.close_inbox(ub.inbox)
