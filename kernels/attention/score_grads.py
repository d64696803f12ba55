"""What attention's backward kernels share: one block's weights and slopes, computed afresh.

    weights = exp(scores - logsumexp) / total
    slopes = weights * (grad @ v^T - delta)

The slopes are the gradient of the scores. Each query's `delta` starts as `sum(grad * out)`.

What the forward pass saved is rounded: `out` perhaps to 16 bits, and under a mask such as -1e9 the
logarithm drops out of `logsumexp` altogether. So the first kernel to see a whole row chooses
`total` to make its weights sum to 1, and adjusts `delta` to make its slopes sum to 0.
"""

import pypto_ops.language as pl
from pypto_ops.kernels.attention.block_matmul import (
    bytes_of,
    load_rows,
    load_transposed,
    make_feed,
    make_operands,
    make_sums,
    multiply,
    open_inbox,
)
from pypto_ops.kernels.attention.blocks import (
    BOOL_MASK,
    GRAD_STRIDES,
    LINE_BYTES,
    OUT_STRIDES,
    AttentionKey,
    AttentionTiling,
    has_later_keys,
    hide_later_keys,
    locate,
    make_per_row,
    per_row,
    scale_scores,
    view_inputs,
    view_like_output,
    view_per_query,
)
from pypto_ops.kernels.common.chunks import make_ring, make_scratch, read
from pypto_ops.kernels.common.handoff import (
    SECOND_UB_CHANNEL,
    release_ub,
    send_to_ub,
    wait_ub,
)
from pypto_ops.kernels.common.share import ceil_div, my_share

DELTA_ROWS = 32


def view_operands(q, k, v, grad, logsumexp, deltas, totals, dtype, t):
    inputs = view_inputs(q, k, v, dtype, t)
    return pl.make_tuple(
        q=inputs.q,
        k=inputs.k,
        v=inputs.v,
        grad=view_like_output(grad, dtype, t, GRAD_STRIDES),
        logsumexp=view_per_query(logsumexp, t),
        deltas=view_per_query(deltas, t),
        totals=view_per_query(totals, t),
    )


def set_up_operands(dtype, tile, width, holds_keys):
    """One side of a block stays for a whole job, and the other passes through rings.

    These take the cube core's mutex ids up to 13.
    """
    size = bytes_of(tile, width, dtype)
    tall = [tile, width]
    wide = [width, tile]
    # Queries are used again one block later, so loading them ahead takes a third slot.
    slots = 3 if holds_keys and dtype != pl.DT_FP32 else 2
    first_ids = [4, 5, 6] if slots == 3 else [4, 5]
    second_ids = [7, 8, 9] if slots == 3 else [7, 8]
    if holds_keys:
        keys = make_operands(wide, dtype, pl.ZN, 0, [10])
        values = make_operands(wide, dtype, pl.ZN, size, [11])
        queries = make_operands(tall, dtype, pl.NZ, 2 * size, first_ids)
        grads = make_operands(tall, dtype, pl.NZ, (2 + slots) * size, second_ids)
    else:
        queries = make_operands(tall, dtype, pl.NZ, 0, [10])
        grads = make_operands(tall, dtype, pl.NZ, size, [11])
        keys = make_operands(wide, dtype, pl.ZN, 2 * size, first_ids)
        values = make_operands(wide, dtype, pl.ZN, (2 + slots) * size, second_ids)
    feed = make_feed(tile, width, tile, dtype, 0)
    products = make_sums([tile, tile], 0, [12, 13])
    return pl.make_tuple(
        queries=queries,
        grads=grads,
        keys=keys,
        values=values,
        feed=feed,
        products=products,
        end=(2 + 2 * slots) * size,
        sums_end=2 * tile * tile * 4,
    )


def set_up_slopes(ub, tile, split):
    """The vector core's further tiles. They take mutex ids 3 to 5."""
    logs = make_per_row(ub.rows, ub.end, [3])
    deltas = make_per_row(ub.rows, ub.end + LINE_BYTES, [4])
    totals = make_per_row(ub.rows, ub.end + 2 * LINE_BYTES, [5])
    base = ub.end + 3 * LINE_BYTES
    inbox = open_inbox([ub.rows, tile], base, SECOND_UB_CHANNEL, split)
    end = base + ub.rows * tile * 4
    return pl.make_tuple(logs=logs, deltas=deltas, totals=totals, inbox=inbox, end=end)


def load_query_side(gm, l1, t, at):
    load_rows(l1.queries, gm.q, at.batch, at.head, at.row, at.rows, t.head_size)
    load_rows(l1.grads, gm.grad, at.batch, at.head, at.row, at.rows, t.value_size)


def load_key_side(gm, l1, t, at):
    load_transposed(l1.keys, gm.k, at.batch, at.kv_head, at.col, at.cols, t.head_size)
    load_transposed(l1.values, gm.v, at.batch, at.kv_head, at.col, at.cols, t.value_size)


def send_product(l1, a_ring, b_ring, depth, at, inbox):
    sums = l1.products.next()
    a = a_ring.current()
    b = b_ring.current()
    multiply(l1.feed, sums, a, b, at.rows, depth, at.cols, False)
    send_to_ub(inbox, sums, at.rows, at.cols)


def send_products(l1, ub, state, t, at):
    send_product(l1, l1.queries, l1.keys, t.head_size, at, ub.inbox)
    send_product(l1, l1.grads, l1.values, t.value_size, at, state.inbox)


def load_per_row(ring, tensor, at):
    values = per_row(ring, 0, at.my_rows)
    pl.load(values.line, tensor, [at.batch, at.head, at.row + at.skipped])
    return values.column


def receive_scores(ub, t, at):
    wait_ub(ub.inbox)
    if at.my_rows > 0:
        scale_scores(ub, t, at)
    release_ub(ub.inbox)


def recompute_weights(gm, ub, state, t, at, knows_totals):
    """Turns `ub.scores` into weights."""
    if has_later_keys(t, at):
        hide_later_keys(ub, t, at)
    logs = load_per_row(state.logs, gm.logsumexp, at)
    pl.expand_sub(ub.scores, ub.scores, logs)
    pl.exp(ub.scores, ub.scores)
    if knows_totals:
        totals = load_per_row(state.totals, gm.totals, at)
        pl.expand_div(ub.scores, ub.scores, totals)


def zero_hidden(ub):
    """What a bool mask hides has no gradient, even in a row of NaN."""
    if ub.mask_kind == BOOL_MASK:
        pl.select(ub.scores, ub.bits, ub.scores, 0.0, ub.scratch)


def recompute_slopes(gm, ub, state, at):
    """Turns the weights in `ub.scores` into slopes, once `state.inbox` is received."""
    deltas = load_per_row(state.deltas, gm.deltas, at)
    pl.set_validshape(state.inbox.tile, [at.my_rows, at.cols])
    pl.expand_sub(ub.scratch, state.inbox.tile, deltas)
    pl.mul(ub.scores, ub.scores, ub.scratch)
    zero_hidden(ub)


class DeltaKey:
    Width = AttentionKey.Width


@pl.jit(tiling_key=DeltaKey, datatype={"out": "dtype"})
def attention_deltas(
    out: pl.Ptr[pl.DT_UINT8],
    grad: pl.Ptr[pl.DT_UINT8],
    deltas: pl.Ptr[pl.DT_UINT8],
    tiling: AttentionTiling,
):
    t = tiling
    outputs = view_like_output(out, dtype, t, OUT_STRIDES)
    grads = view_like_output(grad, dtype, t, GRAD_STRIDES)
    result = view_per_query(deltas, t)
    with pl.section_vector():
        shape = [DELTA_ROWS, Width]
        size = DELTA_ROWS * Width * 4
        output_ring = make_ring(shape, dtype)
        grad_ring = make_ring(shape, dtype)
        t0 = make_scratch(shape)
        t1 = make_scratch(shape)
        sums = make_per_row(DELTA_ROWS, 6 * size, [4])

        count = t.batches * t.heads * ceil_div(t.queries, DELTA_ROWS)
        first, end = my_share(count)
        for index in pl.range(first, end):
            job = locate(index, t.heads, t.queries, DELTA_ROWS)
            offsets = [job.batch, job.head, job.start, 0]
            place = pl.make_tuple(offsets=offsets, shape=[job.size, t.value_size])
            pl.set_validshape(t0, place.shape)
            pl.set_validshape(t1, place.shape)
            a = read(output_ring, outputs, dtype, place, t0)
            b = read(grad_ring, grads, dtype, place, t1)
            pl.mul(t0, a, b)
            delta = per_row(sums, 0, job.size)
            pl.sum(delta.column, t0, t1)
            pl.store(result, delta.line, [job.batch, job.head, job.start])
