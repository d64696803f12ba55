"""out = softmax(scale * q @ k^T + mask) @ v, without ever holding a whole row of scores.

This is flash attention. A job is one tile of one head's queries. It takes the keys block by block,
in four stages:

    cube     S = q @ k^T
    vector   P = exp(S - row_max), where row_max is the row's largest score so far
    cube     product = P @ v
    vector   acc = acc * rescale + product, where rescale makes up for a rise in row_max

With `Lag=1`, the last two stages run a block behind, so that both kinds of core have work.
"""

import pypto_ops.language as pl
from pypto_ops.kernels.attention.block_matmul import (
    load_rows,
    load_transposed,
    make_accumulators,
    make_blocks,
    make_l0,
    make_operands,
    multiply,
)
from pypto_ops.kernels.attention.blocks import (
    OUT_STRIDES,
    AttentionKey,
    AttentionTiling,
    block_at,
    key_blocks,
    locate_job,
    view_inputs,
    view_like_output,
    view_per_query,
)
from pypto_ops.kernels.attention.scores import (
    apply_causal_mask,
    insert_block,
    make_buffer,
    open_products,
    scale_and_mask,
    set_up_vector,
)
from pypto_ops.kernels.common.chunks import clear
from pypto_ops.kernels.common.handoff import (
    SECOND_UB_CHANNEL,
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
from pypto_ops.kernels.common.online_softmax import (
    accumulate,
    exponentiate,
    finalize,
    find_block_max,
    make_softmax,
    normalize,
    reset,
    update_row_sum,
)
from pypto_ops.kernels.common.share import ceil_div, my_share


def set_up_cube(dtype, tile, width):
    queries = make_operands([tile, width], dtype, pl.NZ, 2)
    keys = make_operands([width, tile], dtype, pl.ZN, 2)
    values = make_operands([tile, width], dtype, pl.NZ, 2)
    probs = make_blocks(tile, dtype, pl.NZ)
    qk_l0 = make_l0(tile, width, tile, dtype)
    pv_l0 = make_l0(tile, tile, width, dtype)
    qk_sums = make_accumulators([tile, tile])
    pv_sums = make_accumulators([tile, width])
    return pl.make_tuple(
        queries=queries,
        keys=keys,
        values=values,
        probs=probs,
        qk_l0=qk_l0,
        pv_l0=pv_l0,
        qk_sums=qk_sums,
        pv_sums=pv_sums,
    )


def set_up_state(rows, dtype, width, split):
    """What a vector core keeps about its queries from one block to the next."""
    softmax = make_softmax(rows)
    pv = open_products([rows, width], SECOND_UB_CHANNEL, split)
    acc = make_buffer([rows, width], pl.DT_FP32)
    output = acc
    if dtype != pl.DT_FP32:
        output = make_buffer([rows, width], dtype)
    # Starting from zeros costs two more ops in a job, but makes its first step like the others.
    # Triton, which never splits a block, can then prefetch that step's operands too.
    return pl.make_tuple(softmax=softmax, pv=pv, acc=acc, output=output, clears_acc=not split)


def start_job(inputs, cube, state, t, at):
    with pl.section_cube():
        load_rows(cube.queries, inputs.q, at.batch, at.head, at.row, at.rows, t.head_size)
    with pl.section_vector():
        if at.my_rows > 0:
            reset(state.softmax, at.my_rows, t.lowest)
            if state.clears_acc:
                clear(state.acc, [at.my_rows, t.value_size])


def compute_probs(inputs, cube, vec, state, t, at, step):
    """The first two stages, which leave the block's P in L1."""
    with pl.section_cube():
        keys = load_transposed(
            cube.keys, inputs.k, at.batch, at.kv_head, at.col, at.cols, t.head_size
        )
        queries = cube.queries.current()
        sums = cube.qk_sums.next()
        multiply(cube.qk_l0, sums, queries, keys, at.rows, t.head_size, at.cols, False)
        send_to_ub(vec.qk, sums, at.rows, at.cols)
    with pl.section_vector():
        wait_ub(vec.qk)
        if at.my_rows > 0:
            scale_and_mask(vec, t, at)
            apply_causal_mask(vec, t, at)
            find_block_max(state.softmax, vec.scores, vec.scratch, at.my_rows)
        if not vec.in_place:
            release_ub(vec.qk)
        acquire_l1()
        probs = cube.probs.next()
        if at.my_rows > 0:
            exponentiate(state.softmax, vec.scores, at.my_rows, step)
            insert_block(probs, vec, at)
            update_row_sum(state.softmax, vec.scores, vec.scratch, at.my_rows, step)
        if vec.in_place:
            release_ub(vec.qk)
        commit_l1()


def apply_probs(inputs, cube, state, t, at, step):
    """The last two stages, which add the block's `P @ v` to `acc`."""
    with pl.section_cube():
        values = load_rows(
            cube.values, inputs.v, at.batch, at.kv_head, at.col, at.cols, t.value_size
        )
        probs = cube.probs.next()
        sums = cube.pv_sums.next()
        wait_l1()
        multiply(cube.pv_l0, sums, probs, values, at.rows, at.cols, t.value_size, False)
        release_l1()
        send_to_ub(state.pv, sums, at.rows, t.value_size)
    with pl.section_vector():
        wait_ub(state.pv)
        if at.my_rows > 0:
            pl.set_validshape(state.pv.tile, [at.my_rows, t.value_size])
            pl.set_validshape(state.acc, [at.my_rows, t.value_size])
            if step == 0 and not state.clears_acc:
                pl.move(state.acc, state.pv.tile)
            else:
                accumulate(state.softmax, state.acc, state.pv.tile, at.my_rows, step)
        release_ub(state.pv)


def finish_job(out, logsumexp, state, dtype, t, at):
    row = at.row + at.my_offset
    line = finalize(state.softmax, at.my_rows, t.min_row_sum)
    pl.store(logsumexp, line, [at.batch, at.head, row])
    pl.set_validshape(state.output, [at.my_rows, t.value_size])
    normalize(state.softmax, state.output, state.acc, dtype, at.my_rows)
    pl.store(out, state.output, [at.batch, at.head, row, 0])


@pl.jit(tiling_key=AttentionKey, datatype={"q": "dtype"})
def attention(
    q: pl.Ptr[pl.DT_UINT8],
    k: pl.Ptr[pl.DT_UINT8],
    v: pl.Ptr[pl.DT_UINT8],
    mask: pl.Ptr[pl.DT_UINT8],
    out: pl.Ptr[pl.DT_UINT8],
    logsumexp: pl.Ptr[pl.DT_UINT8],
    tiling: AttentionTiling,
):
    t = tiling
    inputs = view_inputs(q, k, v, dtype, t)
    outputs = view_like_output(out, dtype, t, OUT_STRIDES)
    logsumexps = view_per_query(logsumexp, t)
    cube = set_up_cube(dtype, Tile, Width)
    # Without a lag, the cube core waits for P before it sends the next scores. So they can be
    # worked on in the tile where they arrive.
    vec = set_up_vector(mask, dtype, t, Tile, Mask, Split, Lag == 0)
    state = set_up_state(vec.rows, dtype, Width, Split)
    open_l1_channel()

    first, end = my_share(t.batches * t.heads * ceil_div(t.queries, Tile))
    for index in pl.range(first, end):
        job = locate_job(index, t.heads, t.queries, Tile)
        first_block = block_at(t, job.batch, job.head, job.start, 0, Tile, Split)
        start_job(inputs, cube, state, t, first_block)
        steps = key_blocks(t, job, Tile)
        for step in pl.range(0, steps + Lag):
            if step < steps:
                at = block_at(t, job.batch, job.head, job.start, step * Tile, Tile, Split)
                compute_probs(inputs, cube, vec, state, t, at, step)
            if step >= Lag:
                col = (step - Lag) * Tile
                behind = block_at(t, job.batch, job.head, job.start, col, Tile, Split)
                apply_probs(inputs, cube, state, t, behind, step - Lag)
        with pl.section_vector():
            if first_block.my_rows > 0:
                finish_job(outputs, logsumexps, state, dtype, t, first_block)

    close_l1_channel()
    close_ub_channel(state.pv)
    close_ub_channel(vec.qk)
