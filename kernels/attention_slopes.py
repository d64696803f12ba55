"""What attention's backward kernels share: one block's weights and slopes, computed afresh.

    weights = exp(scores - logsumexp) * factor
    slopes = weights * (grad @ v^T - delta)

The slopes are the gradient of the scores. Each query's `delta` starts as `sum(grad * out)`.

What the forward pass saved is rounded: `out` perhaps to 16 bits, and under a mask such as -1e9 the
logarithm drops out of `logsumexp` altogether. So the first kernel to see a whole row chooses
`factor` to make its weights sum to 1, and adjusts `delta` to make its slopes sum to 0.
"""

from __future__ import annotations

from dataclasses import dataclass

import pypto_ops.language as pl
from pypto_ops.kernels import attention_blocks as blocks
from pypto_ops.kernels import attention_cube as cube
from pypto_ops.kernels import chunks, gemm

DELTA_ROWS = 32


@dataclass
class BackwardTiling(blocks.AttentionTiling):
    grad_batch: int
    grad_head: int
    grad_pitch: int
    # The shape of the mask's gradient, whose last axis is the keys.
    mask_batches: int
    mask_heads: int
    mask_rows: int
    tiny: float


def view_grad(grad, dtype, t):
    shape = [t.batches, t.heads, t.queries, t.value_size]
    return pl.make_tensor(grad, shape, [t.grad_batch, t.grad_head, t.grad_pitch, 1], dtype=dtype)


def view_operands(q, k, v, grad, logsumexp, deltas, factors, dtype, t):
    inputs = blocks.view_inputs(q, k, v, dtype, t)
    return pl.make_tuple(
        q=inputs.q,
        k=inputs.k,
        v=inputs.v,
        grad=view_grad(grad, dtype, t),
        logsumexp=blocks.view_per_query(logsumexp, t),
        deltas=blocks.view_per_query(deltas, t),
        factors=blocks.view_per_query(factors, t),
    )


def set_up_cube(dtype, tile, width, holds_keys):
    """One side of a block stays for a whole job, and the other passes through rings.

    These take the cube core's mutex ids up to 13.
    """
    size = cube.bytes_of(tile, width, dtype)
    tall = [tile, width]
    wide = [width, tile]
    # Queries are used again one block later, so loading them ahead takes a third slot.
    slots = 3 if holds_keys and dtype != pl.DT_FP32 else 2
    first_ids = [4, 5, 6] if slots == 3 else [4, 5]
    second_ids = [7, 8, 9] if slots == 3 else [7, 8]
    if holds_keys:
        keys = cube.make_operands(wide, dtype, pl.ZN, 0, [10])
        values = cube.make_operands(wide, dtype, pl.ZN, size, [11])
        queries = cube.make_operands(tall, dtype, pl.NZ, 2 * size, first_ids)
        grads = cube.make_operands(tall, dtype, pl.NZ, (2 + slots) * size, second_ids)
    else:
        queries = cube.make_operands(tall, dtype, pl.NZ, 0, [10])
        grads = cube.make_operands(tall, dtype, pl.NZ, size, [11])
        keys = cube.make_operands(wide, dtype, pl.ZN, 2 * size, first_ids)
        values = cube.make_operands(wide, dtype, pl.ZN, (2 + slots) * size, second_ids)
    feed = cube.make_feed(tile, width, tile, dtype, 0)
    products = cube.make_sums([tile, tile], 0, [12, 13])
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
    logs = blocks.make_per_row(ub.rows, ub.end, [3])
    deltas = blocks.make_per_row(ub.rows, ub.end + blocks.LINE_BYTES, [4])
    factors = blocks.make_per_row(ub.rows, ub.end + 2 * blocks.LINE_BYTES, [5])
    base = ub.end + 3 * blocks.LINE_BYTES
    inbox = cube.open_inbox([ub.rows, tile], base, cube.SECOND_CHANNEL, split)
    end = base + ub.rows * tile * 4
    return pl.make_tuple(logs=logs, deltas=deltas, factors=factors, inbox=inbox, end=end)


def load_query_side(gm, l1, t, at):
    cube.load_rows(l1.queries, gm.q, at.batch, at.head, at.row, at.rows, t.head_size)
    cube.load_rows(l1.grads, gm.grad, at.batch, at.head, at.row, at.rows, t.value_size)


def load_key_side(gm, l1, t, at):
    cube.load_transposed(l1.keys, gm.k, at.batch, at.kv_head, at.col, at.cols, t.head_size)
    cube.load_transposed(l1.values, gm.v, at.batch, at.kv_head, at.col, at.cols, t.value_size)


def send_product(l1, a_ring, b_ring, depth, at, inbox):
    sums = l1.products.next()
    a = a_ring.current()
    b = b_ring.current()
    cube.multiply(l1.feed, sums, a, b, at.rows, depth, at.cols, False)
    cube.send(inbox, sums)


def send_products(l1, ub, state, t, at):
    send_product(l1, l1.queries, l1.keys, t.head_size, at, ub.inbox)
    send_product(l1, l1.grads, l1.values, t.value_size, at, state.inbox)


def load_per_row(ring, tensor, at):
    values = blocks.per_row(ring, 0, at.my_rows)
    pl.load(values.line, tensor, [at.batch, at.head, at.row + at.skipped])
    return values.column


def receive_weights(gm, ub, state, t, at, knows_factors):
    """Leaves the block's weights in `ub.scores`."""
    blocks.receive_scores(ub, t, at)
    if at.my_rows > 0:
        logs = load_per_row(state.logs, gm.logsumexp, at)
        pl.expand_sub(ub.scores, ub.scores, logs)
        pl.exp(ub.scores, ub.scores)
        if knows_factors:
            factors = load_per_row(state.factors, gm.factors, at)
            pl.expand_mul(ub.scores, ub.scores, factors)


def receive_slopes(gm, ub, state, at):
    """Turns the weights in `ub.scores` into slopes."""
    cube.receive(state.inbox)
    if at.my_rows > 0:
        deltas = load_per_row(state.deltas, gm.deltas, at)
        pl.set_validshape(state.inbox.tile, [at.my_rows, at.cols])
        pl.expand_sub(ub.scratch, state.inbox.tile, deltas)
        pl.mul(ub.scores, ub.scores, ub.scratch)
    cube.release(state.inbox)


class DeltaKey:
    Width = blocks.AttentionKey.Width


@pl.jit(tiling_key=DeltaKey, datatype={"out": "dtype"})
def attention_deltas(
    out: pl.Ptr[pl.DT_UINT8],
    grad: pl.Ptr[pl.DT_UINT8],
    deltas: pl.Ptr[pl.DT_UINT8],
    tiling: BackwardTiling,
):
    t = tiling
    outputs = blocks.view_output(out, dtype, t)
    grads = view_grad(grad, dtype, t)
    result = blocks.view_per_query(deltas, t)
    with pl.section_vector():
        shape = [DELTA_ROWS, Width]
        size = DELTA_ROWS * Width * 4
        output_ring = chunks.make_ring(shape, dtype, 0, 0)
        grad_ring = chunks.make_ring(shape, dtype, 2 * size, 2)
        t0 = chunks.make_scratch(shape, 4 * size)
        t1 = chunks.make_scratch(shape, 5 * size)
        sums = blocks.make_per_row(DELTA_ROWS, 6 * size, [4])

        count = t.batches * t.heads * gemm.ceil_div(t.queries, DELTA_ROWS)
        first, end = blocks.my_share(count)
        for index in pl.range(first, end):
            job = blocks.locate(index, t.heads, t.queries, DELTA_ROWS)
            offsets = [job.batch, job.head, job.start, 0]
            place = pl.make_tuple(offsets=offsets, shape=[job.size, t.value_size])
            pl.set_validshape(t0, place.shape)
            pl.set_validshape(t1, place.shape)
            a = chunks.read(output_ring, outputs, dtype, place, t0)
            b = chunks.read(grad_ring, grads, dtype, place, t1)
            pl.mul(t0, a, b)
            delta = blocks.per_row(sums, 0, job.size)
            pl.sum(delta.column, t0, t1)
            pl.store(result, delta.line, [job.batch, job.head, job.start])
