"""What attention's backward kernels share: one block's P and dS, computed afresh.

    P = exp(S - logsumexp) / row_sum
    dP = grad @ v^T
    dS = P * (dP - delta)

dS is the gradient of the scores, and each query's `delta` is about `sum(grad * out)`.

What the forward pass saved is rounded: `out` perhaps to 16 bits, and under a mask such as -1e9 the
logarithm drops out of `logsumexp` altogether. So the first kernel to see a whole row measures the
`row_sum` that makes its P sum to 1, and corrects `delta` so that its dS sums to 0.
"""

import pypto_ops.language as pl
from pypto_ops.kernels.attention.block_matmul import (
    load_rows,
    load_transposed,
    make_accumulators,
    make_l0_halves,
    make_operands,
    multiply,
)
from pypto_ops.kernels.attention.blocks import (
    BOOL_MASK,
    GENERAL,
    GRAD_STRIDES,
    OUT_STRIDES,
    PLAIN,
    AttentionKey,
    AttentionTiling,
    locate_job,
    view_inputs,
    view_like_output,
    view_per_query,
)
from pypto_ops.kernels.attention.dropout import draw_kept, drop, set_up_dropout
from pypto_ops.kernels.attention.scores import (
    cap_product,
    is_on_edge,
    make_buffer,
    make_scores,
    open_products,
)
from pypto_ops.kernels.common.chunks import make_ring, make_scratch, read
from pypto_ops.kernels.common.handoff import SECOND_UB_CHANNEL, send_to_ub
from pypto_ops.kernels.common.per_row import make_per_row, per_row
from pypto_ops.kernels.common.share import ceil_div, my_share

DELTA_ROWS = 32

# The slots in L1 of an operand that stays for a whole job, and of one that changes with each block.
RESIDENT = 1
STREAMED = 2


def spare_slots(dtype, lag):
    """With a lag, one more slot lets an operand be loaded early. L1 has no room for it in fp32."""
    return 0 if dtype == pl.DT_FP32 else lag


def view_operands(q, k, v, grad, logsumexp, deltas, row_sums, dtype, t):
    inputs = view_inputs(q, k, v, dtype, t)
    return pl.make_tuple(
        q=inputs.q,
        k=inputs.k,
        v=inputs.v,
        grad=view_like_output(grad, dtype, t, GRAD_STRIDES),
        logsumexp=view_per_query(logsumexp, t),
        deltas=view_per_query(deltas, t),
        row_sums=view_per_query(row_sums, t),
    )


def set_up_cube(dtype, tile, width, query_slots, key_slots):
    """The tiles that make S and dP. The query side is q and grad, and the key side k and v."""
    queries = make_operands([tile, width], dtype, pl.NZ, query_slots)
    grads = make_operands([tile, width], dtype, pl.NZ, query_slots)
    keys = make_operands([width, tile], dtype, pl.ZN, key_slots)
    values = make_operands([width, tile], dtype, pl.ZN, key_slots)
    l0 = make_l0_halves(tile, width, width, dtype)
    sums = make_accumulators([tile, tile])
    return pl.make_tuple(queries=queries, grads=grads, keys=keys, values=values, l0=l0, sums=sums)


def set_up_state(vec, seed, split):
    """What a vector core needs to make P and dS, which it does in `scores`."""
    logsumexp = make_per_row(vec.rows)
    delta = make_per_row(vec.rows)
    row_sum = make_per_row(vec.rows)
    scores = make_buffer([vec.rows, vec.tile], pl.DT_FP32)
    dp = open_products([vec.rows, vec.tile], SECOND_UB_CHANNEL, split)
    dropout = set_up_dropout(vec, seed, False)
    return pl.make_tuple(
        logsumexp=logsumexp, delta=delta, row_sum=row_sum, scores=scores, dp=dp, dropout=dropout
    )


def load_query_side(gm, cube, t, at):
    load_rows(cube.queries, gm.q, at.batch, at.head, at.row, at.rows, t.head_size)
    load_rows(cube.grads, gm.grad, at.batch, at.head, at.row, at.rows, t.value_size)


def load_key_side(gm, cube, t, at):
    load_transposed(cube.keys, gm.k, at.batch, at.kv_head, at.col, at.cols, t.head_size)
    load_transposed(cube.values, gm.v, at.batch, at.kv_head, at.col, at.cols, t.value_size)


def send_product(cube, half, a_ring, b_ring, depth, at, channel):
    sums = cube.sums.next()
    a = a_ring.current()
    b = b_ring.current()
    multiply(cube.l0.making, half, sums, a, b, at.rows, depth, at.cols, False)
    send_to_ub(channel, sums, at.rows, at.cols)


def send_qk_and_dp(cube, vec, state, t, at, half=0):
    """The first takes this `half` of L0, and the second the other."""
    send_product(cube, half, cube.queries, cube.keys, t.head_size, at, vec.qk)
    send_product(cube, 1 - half, cube.grads, cube.values, t.value_size, at, state.dp)


def load_per_row(tiles, tensor, at):
    values = per_row(tiles, at.my_rows)
    pl.load(values.line, tensor, [at.batch, at.head, at.row + at.my_offset])
    return values.column


def recompute_probs(gm, vec, state, t, at, knows_row_sums):
    """Puts P in `state.scores`. Without the row sums, it leaves out their division."""
    logsumexp = load_per_row(state.logsumexp, gm.logsumexp, at)
    if vec.form == GENERAL and t.drop_below > 0:
        draw_kept(state.dropout, t, at)
    cap_product(vec, vec.qk.tile, t, at)
    make_scores(vec, state.scores, vec.qk.tile, t, at, is_on_edge(vec, t, at))
    pl.expand_sub(state.scores, state.scores, logsumexp)
    pl.exp(state.scores, state.scores)
    if knows_row_sums:
        row_sum = load_per_row(state.row_sum, gm.row_sums, at)
        pl.expand_div(state.scores, state.scores, row_sum)
    if vec.form != PLAIN and t.softcap > 0.0:
        # The next product may soon replace the tanh, so its derivative is taken now.
        pl.mul(vec.spare, vec.qk.tile, vec.qk.tile)
        pl.neg(vec.spare, vec.spare)
        pl.add(vec.spare, vec.spare, 1.0)


def through_cap(vec, state, t):
    """Turns dS into the gradient of the scores as they were before a soft cap."""
    if vec.form != PLAIN and t.softcap > 0.0:
        pl.mul(state.scores, state.scores, vec.spare)


def zero_hidden(vec, state):
    """What a bool mask hides has no gradient, even in a row of NaN.

    In a block on the edge of a causal mask or a window, `is_visible` holds that instead.
    """
    if vec.mask_kind == BOOL_MASK:
        pl.select(state.scores, vec.is_visible, state.scores, 0.0, vec.scratch)


def compute_ds(gm, vec, state, t, at):
    """Turns `state.scores` from P into dS, once `state.dp` has arrived."""
    delta = load_per_row(state.delta, gm.deltas, at)
    shape = [at.my_rows, at.cols]
    pl.set_validshape(state.dp.tile, shape)
    pl.set_validshape(state.scores, shape)
    pl.set_validshape(vec.scratch, shape)
    if vec.form == GENERAL and t.drop_below > 0:
        drop(state.dropout, state.dp.tile, state.dp.tile, t)
    pl.expand_sub(vec.scratch, state.dp.tile, delta)
    pl.mul(state.scores, state.scores, vec.scratch)
    zero_hidden(vec, state)


class DeltaKey:
    Width = AttentionKey.Width


@pl.jit(tiling_key=DeltaKey, datatype={"out": "dtype"})
def attention_deltas(
    out: pl.Ptr[pl.DT_UINT8],
    grad: pl.Ptr[pl.DT_UINT8],
    deltas: pl.Ptr[pl.DT_UINT8],
    tiling: AttentionTiling,
):
    """The first estimate of each query's delta: `sum(grad * out)`."""
    t = tiling
    outputs = view_like_output(out, dtype, t, OUT_STRIDES)
    grads = view_like_output(grad, dtype, t, GRAD_STRIDES)
    result = view_per_query(deltas, t)
    with pl.section_vector():
        shape = [DELTA_ROWS, Width]
        output_ring = make_ring(shape, dtype)
        grad_ring = make_ring(shape, dtype)
        products = make_scratch(shape)
        scratch = make_scratch(shape)
        sums = make_per_row(DELTA_ROWS)

        first, end = my_share(t.batches * t.heads * ceil_div(t.queries, DELTA_ROWS))
        for index in pl.range(first, end):
            job = locate_job(index, t.heads, t.queries, DELTA_ROWS)
            offsets = [job.batch, job.head, job.start, 0]
            place = pl.make_tuple(offsets=offsets, shape=[job.size, t.value_size])
            pl.set_validshape(products, place.shape)
            pl.set_validshape(scratch, place.shape)
            a = read(output_ring, outputs, dtype, place, products)
            b = read(grad_ring, grads, dtype, place, scratch)
            pl.mul(products, a, b)
            delta = per_row(sums, job.size)
            pl.sum(delta.column, products, scratch)
            pl.store(result, delta.line, [job.batch, job.head, job.start])
