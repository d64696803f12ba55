"""out = softmax(scale * q @ k^T + mask) @ v, without ever holding a whole row of scores.

This is flash attention. A job is one tile of one head's queries. It takes the keys block by block,
in four stages:

    cube     S = q @ k^T
    vector   P = exp(S - row_max), where row_max is the row's largest score so far
    cube     product = P @ v
    vector   acc = acc * rescale + product, where rescale makes up for a rise in row_max

With a `Lag`, the last two stages run that many blocks behind, from one job into the next, so that
the cube core never waits for P.
"""

import pypto_ops.language as pl
from pypto_ops.kernels.attention.block_matmul import (
    load_rows,
    load_transposed,
    make_accumulators,
    make_blocks,
    make_l0_halves,
    make_operands,
    multiply,
)
from pypto_ops.kernels.attention.blocks import (
    NO_MASK,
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
from pypto_ops.kernels.attention.forward_jobs import count_my_jobs, job_in_wave
from pypto_ops.kernels.attention.parts import make_copies, store_part, view_parts
from pypto_ops.kernels.attention.scores import (
    insert_block,
    is_on_diagonal,
    keep_distances,
    make_buffer,
    make_diagonal_scores,
    make_scores,
    open_products,
    set_up_vector,
)
from pypto_ops.kernels.common.chunks import clear
from pypto_ops.kernels.common.handoff import (
    SECOND_UB_CHANNEL,
    acquire_l1,
    close_l1_channel,
    close_ub_channel,
    commit_l1,
    next_tile,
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
    softmax_of,
    update_row_sum,
)
from pypto_ops.kernels.common.share import ceil_div, my_share


def set_up_cube(dtype, tile, width, lag):
    # Where L1 has room, a third slot keeps the cube fed while the next job's queries are loaded.
    operand_bytes = tile * width * (4 if dtype == pl.DT_FP32 else 2)
    depth = 3 if lag > 0 and operand_bytes <= 32 * 1024 else 2
    queries = make_operands([tile, width], dtype, pl.NZ, 2)
    keys = make_operands([width, tile], dtype, pl.ZN, depth)
    values = make_operands([tile, width], dtype, pl.NZ, depth)
    probs = make_blocks(tile, dtype, pl.NZ)
    l0 = make_l0_halves(tile, width, dtype)
    qk_sums = make_accumulators([tile, tile])
    pv_sums = make_accumulators([tile, width])
    return pl.make_tuple(
        queries=queries,
        keys=keys,
        values=values,
        probs=probs,
        l0=l0,
        qk_sums=qk_sums,
        pv_sums=pv_sums,
    )


def set_up_state(rows, dtype, width, split, lag):
    """What a vector core keeps about its queries from one block to the next."""
    softmax = make_softmax(rows, lag)
    pv = open_products([rows, width], SECOND_UB_CHANNEL, split)
    acc = make_buffer([rows, width], pl.DT_FP32)
    output = acc
    if dtype != pl.DT_FP32:
        output = make_buffer([rows, width], dtype)
    # Starting from zeros costs two more ops in a job, but makes its first step like the others.
    # Triton, which never splits a block, can then prefetch that step's operands too.
    clears_acc = not split and lag == 0
    return pl.make_tuple(softmax=softmax, pv=pv, acc=acc, output=output, clears_acc=clears_acc)


def start_job(inputs, cube, state, softmax, t, at):
    with pl.section_cube():
        load_rows(cube.queries, inputs.q, at.batch, at.head, at.row, at.rows, t.head_size)
    with pl.section_vector():
        if at.my_rows > 0:
            reset(softmax, at.my_rows, t.lowest)
            if state.clears_acc:
                clear(state.acc, [at.my_rows, t.value_size])


def scores_to_probs(vec, softmax, scores, probs, at):
    find_block_max(softmax, scores, vec.scratch, at.my_rows)
    exponentiate(softmax, scores, at.my_rows)
    insert_block(probs, vec, scores, at)
    update_row_sum(softmax, scores, vec.scratch, at.my_rows)


def compute_probs(inputs, cube, vec, softmax, t, at, lag):
    """The first two stages, which leave the block's P in L1."""
    with pl.section_cube():
        keys = load_transposed(
            cube.keys, inputs.k, at.batch, at.kv_head, at.col, at.cols, t.head_size
        )
        queries = cube.queries.current()
        sums = cube.qk_sums.next()
        multiply(cube.l0.making, 0, sums, queries, keys, at.rows, t.head_size, at.cols, False)
        send_to_ub(vec.qk, sums, at.rows, at.cols)
    with pl.section_vector():
        wait_ub(vec.qk)
        acquire_l1()
        scores = next_tile(vec.qk)
        probs = cube.probs.next()
        if at.my_rows > 0:
            # With the branch outside, each side can become one vector function.
            if lag == 0:
                make_scores(vec, scores, scores, t, at, is_on_diagonal(t, at))
                scores_to_probs(vec, softmax, scores, probs, at)
            elif is_on_diagonal(t, at):
                if vec.mask_kind == NO_MASK:
                    make_diagonal_scores(vec, scores, t, at)
                else:
                    make_scores(vec, scores, scores, t, at, True)
                scores_to_probs(vec, softmax, scores, probs, at)
            else:
                make_scores(vec, scores, scores, t, at, False)
                scores_to_probs(vec, softmax, scores, probs, at)
        release_ub(vec.qk)
        commit_l1()


def apply_probs(inputs, cube, state, softmax, t, at, step):
    """The last two stages, which add the block's `P @ v` to `acc`."""
    with pl.section_cube():
        values = load_rows(
            cube.values, inputs.v, at.batch, at.kv_head, at.col, at.cols, t.value_size
        )
        probs = cube.probs.next()
        sums = cube.pv_sums.next()
        wait_l1()
        multiply(cube.l0.consuming, 1, sums, probs, values, at.rows, at.cols, t.value_size, False)
        release_l1()
        send_to_ub(state.pv, sums, at.rows, t.value_size)
    with pl.section_vector():
        wait_ub(state.pv)
        if at.my_rows > 0:
            pl.set_validshape(state.pv.tile, [at.my_rows, t.value_size])
            pl.set_validshape(state.acc, [at.my_rows, t.value_size])
            if step == 0 and not state.clears_acc:
                # These two become a vector function, which is quicker than a lone `move`.
                pl.expands(state.acc, 0.0)
                pl.add(state.acc, state.acc, state.pv.tile)
            else:
                accumulate(softmax, state.acc, state.pv.tile, at.my_rows)
        release_ub(state.pv)


def finish_job(results, state, softmax, dtype, t, at):
    row = at.row + at.my_offset
    line = finalize(softmax, at.my_rows, t.min_row_sum)
    pl.store(results.logsumexp, line, [at.batch, at.head, row])
    pl.set_validshape(state.acc, [at.my_rows, t.value_size])
    pl.set_validshape(state.output, [at.my_rows, t.value_size])
    normalize(softmax, state.output, state.acc, dtype, at.my_rows)
    pl.store(results.out, state.output, [at.batch, at.head, row, 0])


def run_in_turn(inputs, results, cube, vec, state, dtype, t, tile, split):
    softmax = softmax_of(state.softmax, 0, 0)
    first, end = my_share(t.batches * t.heads * ceil_div(t.queries, tile))
    for index in pl.range(first, end):
        job = locate_job(index, t.heads, t.queries, tile)
        first_block = block_at(t, job.batch, job.head, job.start, 0, tile, split)
        start_job(inputs, cube, state, softmax, t, first_block)
        for step in pl.range(0, key_blocks(t, job, tile)):
            at = block_at(t, job.batch, job.head, job.start, step * tile, tile, split)
            compute_probs(inputs, cube, vec, softmax, t, at, 0)
            apply_probs(inputs, cube, state, softmax, t, at, step)
        with pl.section_vector():
            if first_block.my_rows > 0:
                finish_job(results, state, softmax, dtype, t, first_block)


def block_of(t, job, step, tile, split):
    return block_at(t, job.batch, job.head, job.start, (job.first_step + step) * tile, tile, split)


def run_with_lag(inputs, results, parts, cube, vec, state, dtype, t, tile, split, lag):
    copies = make_copies(vec)
    with pl.section_vector():
        if vec.mask_kind == NO_MASK and t.causal == 1:
            keep_distances(vec, tile)
    waves = count_my_jobs(t, tile)
    begun = 0  # blocks, of all jobs
    late_wave = 0  # with `late_step`, the block that the last two stages take next
    late_step = 0
    # After the last job comes one more, which only lets the last two stages catch up.
    for wave in pl.range(0, waves + 1):
        job = job_in_wave(t, tile, pl.min(wave, waves - 1))
        for step in pl.range(0, job.steps if wave < waves else lag):
            if wave < waves:
                at = block_of(t, job, step, tile, split)
                softmax = softmax_of(state.softmax, wave, begun)
                if step == 0:
                    start_job(inputs, cube, state, softmax, t, at)
                compute_probs(inputs, cube, vec, softmax, t, at, lag)
            if begun >= lag:
                late = job_in_wave(t, tile, late_wave)
                behind = block_of(t, late, late_step, tile, split)
                late_softmax = softmax_of(state.softmax, late_wave, begun - lag)
                apply_probs(inputs, cube, state, late_softmax, t, behind, late_step)
                late_step = late_step + 1
                if late_step == late.steps:
                    late_wave = late_wave + 1
                    late_step = 0
                    with pl.section_vector():
                        if behind.my_rows > 0 and t.parts > 1:
                            store_part(parts, copies, late_softmax, state.acc, t, behind, late.part)
                        elif behind.my_rows > 0:
                            finish_job(results, state, late_softmax, dtype, t, behind)
            begun = begun + 1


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
    """If the keys are in parts, `out` and `logsumexp` get the parts' sums and statistics."""
    t = tiling
    inputs = view_inputs(q, k, v, dtype, t)
    results = pl.make_tuple(
        out=view_like_output(out, dtype, t, OUT_STRIDES), logsumexp=view_per_query(logsumexp, t)
    )
    cube = set_up_cube(dtype, Tile, Width, Lag)
    # Scores are worked on where they arrive. With a lag, the next ones arrive meanwhile.
    vec = set_up_vector(mask, dtype, t, Tile, Mask, Split, 2 if Lag else 1)
    state = set_up_state(vec.rows, dtype, Width, Split, Lag)
    open_l1_channel()
    if Lag:
        parts = view_parts(out, logsumexp, t)
        run_with_lag(inputs, results, parts, cube, vec, state, dtype, t, Tile, Split, Lag)
    else:
        run_in_turn(inputs, results, cube, vec, state, dtype, t, Tile, Split)
    close_l1_channel()
    close_ub_channel(state.pv)
    close_ub_channel(vec.qk)
