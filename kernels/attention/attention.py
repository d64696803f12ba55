"""out = softmax(scale * q @ k^T + mask) @ v, without ever holding a whole row of scores.

A job is one tile of one head's queries. It meets the keys block by block, in four stages:

    cube     scores = q @ k^T
    vector   weights = exp(scores - peak), where peak is the row's largest score so far
    cube     product = weights @ v
    vector   result = result * decay + product, where decay makes up for a rise of the peak

If `Split` is 1, the last two run a block behind, so that neither kind of core waits for the other.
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
    IN_TURN,
    LINE_BYTES,
    OUT_STRIDES,
    AttentionKey,
    AttentionTiling,
    block_at,
    has_later_keys,
    hide_later_keys,
    insert_weights,
    key_blocks,
    lag_of,
    locate,
    make_per_row,
    per_row,
    scale_scores,
    set_up_vector,
    view_inputs,
    view_like_output,
    view_per_query,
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
from pypto_ops.kernels.common.share import ceil_div, my_share


def set_up_cube(dtype, tile, width):
    size = bytes_of(tile, width, dtype)
    queries = make_operands([tile, width], dtype, pl.NZ, 0, [4, 5])
    keys = make_operands([width, tile], dtype, pl.ZN, 2 * size, [6, 7])
    values = make_operands([tile, width], dtype, pl.NZ, 4 * size, [8, 9])
    weights = make_weights(tile, dtype, pl.NZ, 6 * size)
    score_feed = make_feed(tile, width, tile, dtype, 0)
    value_feed = make_feed(tile, tile, width, dtype, 1)
    scores = make_sums([tile, tile], 0, [10, 11])
    products = make_sums([tile, width], 2 * tile * tile * 4, [12, 13])
    return pl.make_tuple(
        queries=queries,
        keys=keys,
        values=values,
        weights=weights,
        score_feed=score_feed,
        value_feed=value_feed,
        scores=scores,
        products=products,
    )


def set_up_rows(ub, dtype, width, split):
    """What a vector core keeps about its queries from one block to the next."""
    shape = [ub.rows, width]
    size = ub.rows * width * 4
    base = ub.end + 6 * LINE_BYTES
    peaks = make_per_row(ub.rows, ub.end, [3])
    totals = make_per_row(ub.rows, ub.end + LINE_BYTES, [4])
    latest = make_per_row(ub.rows, ub.end + 2 * LINE_BYTES, [5])
    decays = make_per_row(ub.rows, ub.end + 3 * LINE_BYTES, [6, 7])
    logs = make_per_row(ub.rows, ub.end + 5 * LINE_BYTES, [8])
    inbox = open_inbox(shape, base, SECOND_UB_CHANNEL, split)
    result = make_buffer(shape, pl.DT_FP32, pl.ND, base + size, 9)
    if dtype == pl.DT_FP32:
        output = result
    else:
        output = make_buffer(shape, dtype, pl.ND, base + 2 * size, 10)
    return pl.make_tuple(
        # Larger shares of a block leave a GPU no registers for it.
        seeks_peak_early=width <= 128 and ub.rows <= 64,
        # Then every step is alike, and a GPU fetches the first one's operands ahead too.
        starts_from_zero=not split,
        peaks=peaks,
        totals=totals,
        latest=latest,
        decays=decays,
        logs=logs,
        inbox=inbox,
        result=result,
        output=output,
    )


def receive_scores_and_peaks(ub, state, t, at):
    """Fills `ub.scores`, and `state.latest` with each row's largest."""
    wait_ub(ub.inbox)
    if at.my_rows > 0:
        latest = per_row(state.latest, 0, at.my_rows)
        scale_scores(ub, t, at)
        # With no branch before it, a CPU finds this in the same loop.
        if state.seeks_peak_early:
            pl.maximum(latest.column, ub.scores, ub.scratch, dim=0)
        if has_later_keys(t, at):
            hide_later_keys(ub, t, at)
            if state.seeks_peak_early:
                pl.maximum(latest.column, ub.scores, ub.scratch, dim=0)
        if not state.seeks_peak_early:
            pl.maximum(latest.column, ub.scores, ub.scratch, dim=0)
    if not ub.holds_inbox:
        release_ub(ub.inbox)


def soften(ub, state, t, at, step, block):
    """Fills `block` with weights, and brings each row's peak and total weight up to date."""
    rows = at.my_rows
    peak = per_row(state.peaks, 0, rows)
    total = per_row(state.totals, 0, rows)
    latest = per_row(state.latest, 0, rows)
    decay = per_row(state.decays, step % 2, rows)
    pl.maximum(latest.line, latest.line, peak.line)
    pl.sub(decay.line, peak.line, latest.line)
    pl.exp(decay.line, decay.line)
    pl.move(peak.line, latest.line)

    pl.expand_sub(ub.scores, ub.scores, peak.column)
    pl.exp(ub.scores, ub.scores)
    insert_weights(ub, at, block)
    pl.sum(latest.column, ub.scores, ub.scratch)
    pl.mul(total.line, total.line, decay.line)
    pl.add(total.line, total.line, latest.line)


def accumulate(state, t, rows, step):
    pl.set_validshape(state.inbox.tile, [rows, t.value_size])
    pl.set_validshape(state.result, [rows, t.value_size])
    if step == 0 and not state.starts_from_zero:
        pl.move(state.result, state.inbox.tile)
    else:
        decay = per_row(state.decays, step % 2, rows)
        pl.expand_mul(state.result, state.result, decay.column)
        pl.add(state.result, state.result, state.inbox.tile)


def finish(state, dtype, t, at, output, logsumexp):
    peak = per_row(state.peaks, 0, at.my_rows)
    total = per_row(state.totals, 0, at.my_rows)
    seen = per_row(state.latest, 0, at.my_rows)
    logarithm = per_row(state.logs, 0, at.my_rows)
    # The peak has weight 1, so a total is less only if every key is hidden.
    pl.minimum(seen.line, total.line, 1.0)
    pl.maximum(total.line, total.line, t.least_total)
    pl.log(logarithm.line, total.line)
    pl.add(logarithm.line, logarithm.line, peak.line)
    pl.mul(logarithm.line, logarithm.line, seen.line)
    pl.store(logsumexp, logarithm.line, [at.batch, at.head, at.row + at.skipped])

    if dtype == pl.DT_FP32:
        pl.expand_div(state.result, state.result, total.column)
    else:
        # Multiplying is quicker, and the cast hides its one more rounding.
        inverse = seen
        pl.expands(inverse.line, 1.0)
        pl.div(inverse.line, inverse.line, total.line)
        pl.expand_mul(state.result, state.result, inverse.column)
        pl.set_validshape(state.output, [at.my_rows, t.value_size])
        pl.cast(state.output, state.result, mode=pl.RoundMode.CAST_RINT)
    pl.store(output, state.output, [at.batch, at.head, at.row + at.skipped, 0])


def start_job(inputs, l1, state, t, at):
    with pl.section_cube():
        load_rows(l1.queries, inputs.q, at.batch, at.head, at.row, at.rows, t.head_size)
    with pl.section_vector():
        if at.my_rows > 0:
            # A finite peak gives a hidden key the weight 0 even if the row has no other.
            pl.expands(per_row(state.peaks, 0, at.my_rows).line, t.lowest)
            pl.expands(per_row(state.totals, 0, at.my_rows).line, 0.0)
            if state.starts_from_zero:
                clear(state.result, [at.my_rows, t.value_size])


def weigh_block(inputs, l1, ub, state, t, at, step):
    with pl.section_cube():
        keys = load_transposed(
            l1.keys, inputs.k, at.batch, at.kv_head, at.col, at.cols, t.head_size
        )
        queries = l1.queries.current()
        scores = l1.scores.next()
        multiply(l1.score_feed, scores, queries, keys, at.rows, t.head_size, at.cols, False)
        send_to_ub(ub.inbox, scores, at.rows, at.cols)
    with pl.section_vector():
        receive_scores_and_peaks(ub, state, t, at)
        acquire_l1()
        block = l1.weights.next()
        if at.my_rows > 0:
            soften(ub, state, t, at, step, block)
        if ub.holds_inbox:
            release_ub(ub.inbox)
        commit_l1()


def add_block(inputs, l1, state, t, at, step):
    with pl.section_cube():
        values = load_rows(l1.values, inputs.v, at.batch, at.kv_head, at.col, at.cols, t.value_size)
        weights = l1.weights.next()
        sums = l1.products.next()
        wait_l1()
        multiply(l1.value_feed, sums, weights, values, at.rows, at.cols, t.value_size, False)
        release_l1()
        send_to_ub(state.inbox, sums, at.rows, t.value_size)
    with pl.section_vector():
        wait_ub(state.inbox)
        if at.my_rows > 0:
            accumulate(state, t, at.my_rows, step)
        release_ub(state.inbox)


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
    output = view_like_output(out, dtype, t, OUT_STRIDES)
    logarithms = view_per_query(logsumexp, t)
    l1 = set_up_cube(dtype, Tile, Width)
    ub = set_up_vector(mask, dtype, t, Tile, Mask, Split, Split == IN_TURN)
    state = set_up_rows(ub, dtype, Width, Split)
    open_l1_channel()

    lag = lag_of(Split)
    first, end = my_share(t.batches * t.heads * ceil_div(t.queries, Tile))
    for index in pl.range(first, end):
        job = locate(index, t.heads, t.queries, Tile)
        whole = block_at(t, job.batch, job.head, job.start, 0, Tile, Split)
        start_job(inputs, l1, state, t, whole)
        steps = key_blocks(t, job, Tile)
        for step in pl.range(0, steps + lag):
            if step < steps:
                at = block_at(t, job.batch, job.head, job.start, step * Tile, Tile, Split)
                weigh_block(inputs, l1, ub, state, t, at, step)
            if step >= lag:
                col = (step - lag) * Tile
                behind = block_at(t, job.batch, job.head, job.start, col, Tile, Split)
                add_block(inputs, l1, state, t, behind, step - lag)
        with pl.section_vector():
            if whole.my_rows > 0:
                finish(state, dtype, t, whole, output, logarithms)

    close_l1_channel()
    close_ub_channel(state.inbox)
    close_ub_channel(ub.inbox)
