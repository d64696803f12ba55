"""The four stages in which the forward kernels take a block of scores.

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
from pypto_ops.kernels.attention.blocks import GENERAL, NO_MASK, PAGED, PLAIN, value_width
from pypto_ops.kernels.attention.dropout import draw_kept, drop
from pypto_ops.kernels.attention.pages import load_key_pages, load_value_pages, make_page_rings
from pypto_ops.kernels.attention.scores import (
    cap_product,
    insert_block,
    is_on_edge,
    make_buffer,
    make_diagonal_scores,
    make_scores,
    open_products,
)
from pypto_ops.kernels.common.chunks import clear
from pypto_ops.kernels.common.handoff import (
    SECOND_UB_CHANNEL,
    acquire_l1,
    commit_l1,
    next_tile,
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
    reset_to_sinks,
    update_row_sum,
)
from pypto_ops.kernels.common.per_row import per_row


def set_up_cube(dtype, tile, width, form, lag):
    # Where L1 has room, a third slot keeps the cube fed while the next job's queries are loaded.
    operand_bytes = tile * width * (4 if dtype == pl.DT_FP32 else 2)
    depth = 3 if lag > 0 and operand_bytes <= 32 * 1024 else 2
    queries = make_operands([tile, width], dtype, pl.NZ, 2)
    if form == PAGED:
        rings = make_page_rings(dtype, tile, width, depth)
        keys = rings.keys
        values = rings.values
    else:
        keys = make_operands([width, tile], dtype, pl.ZN, depth)
        values = make_operands([tile, width], dtype, pl.NZ, depth)
    probs = make_blocks(tile, dtype, pl.NZ)
    l0 = make_l0_halves(tile, width, value_width(width), dtype)
    qk_sums = make_accumulators([tile, tile])
    pv_sums = make_accumulators([tile, value_width(width)], 2 if width <= 256 else 1)
    return pl.make_tuple(
        form=form,
        queries=queries,
        keys=keys,
        values=values,
        probs=probs,
        l0=l0,
        qk_sums=qk_sums,
        pv_sums=pv_sums,
    )


def set_up_state(rows, dtype, head_width, split, lag):
    """What a vector core keeps about its queries from one block to the next."""
    width = value_width(head_width)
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


def start_from_sinks(softmax, sinks, t, at):
    line = per_row(softmax.state.row_sum, at.my_rows, softmax.job).line
    if at.slope == 1:
        pl.expands(line, pl.getval(sinks, at.sink))
    else:
        pl.load(line, sinks, [0, at.sink + at.my_offset])
    reset_to_sinks(softmax, at.my_rows, t.lowest)


def start_job(inputs, cube, state, softmax, t, at, part):
    with pl.section_cube():
        load_rows(cube.queries, inputs.q, at.batch, at.head, at.row, at.rows, t.head_size)
    with pl.section_vector():
        if at.my_rows > 0:
            if cube.form != PLAIN and t.has_sinks == 1 and part == 0:
                start_from_sinks(softmax, inputs.sinks, t, at)
            else:
                reset(softmax, at.my_rows, t.lowest)
            if state.clears_acc:
                clear(state.acc, [at.my_rows, t.value_size])


def scores_to_probs(vec, softmax, scores, probs, at):
    find_block_max(softmax, scores, vec.scratch, at.my_rows)
    exponentiate(softmax, scores, at.my_rows)
    insert_block(probs, vec, scores, at)
    update_row_sum(softmax, scores, vec.scratch, at.my_rows)


def scores_to_dropped_probs(vec, dropout, softmax, scores, probs, t, at):
    """The row's sum counts the probabilities that are dropped too."""
    draw_kept(dropout, t, at)
    make_scores(vec, scores, scores, t, at, True)
    find_block_max(softmax, scores, vec.scratch, at.my_rows)
    exponentiate(softmax, scores, at.my_rows)
    update_row_sum(softmax, scores, vec.scratch, at.my_rows)
    drop(dropout, scores, scores, t)
    insert_block(probs, vec, scores, at)


def compute_probs(inputs, cube, vec, dropout, softmax, t, at, lag):
    """The first two stages, which leave the block's P in L1."""
    with pl.section_cube():
        if cube.form == PAGED:
            keys = load_key_pages(cube.keys, inputs, t, at)
        else:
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
            cap_product(vec, scores, t, at)
            # With the branch outside, each side can become one vector function.
            if vec.form == GENERAL and t.drop_below > 0:
                scores_to_dropped_probs(vec, dropout, softmax, scores, probs, t, at)
            elif lag == 0:
                make_scores(vec, scores, scores, t, at, is_on_edge(vec, t, at))
                scores_to_probs(vec, softmax, scores, probs, at)
            elif is_on_edge(vec, t, at):
                if vec.form == PLAIN and vec.mask_kind == NO_MASK:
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
        if cube.form == PAGED:
            values = load_value_pages(cube.values, inputs, t, at)
        else:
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


def finish_job(results, state, softmax, dtype, t, at, form):
    row = at.row + at.my_offset
    line = finalize(softmax, at.my_rows, t.min_row_sum)
    if form != PAGED:  # which has no backward pass
        pl.store(results.logsumexp, line, [at.batch, at.head, row])
    pl.set_validshape(state.acc, [at.my_rows, t.value_size])
    pl.set_validshape(state.output, [at.my_rows, t.value_size])
    normalize(softmax, state.output, state.acc, dtype, at.my_rows)
    pl.store(results.out, state.output, [at.batch, at.head, row, 0])
