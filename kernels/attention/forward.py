"""out = softmax(scale * q @ k^T + mask) @ v, without ever holding a whole row of scores.

This is flash attention. A job is one tile of one head's queries. It takes the keys block by block,
in the stages of `stages.py`.
"""

import pypto_ops.language as pl
from pypto_ops.kernels.attention.blocks import (
    NO_MASK,
    OUT_STRIDES,
    PLAIN,
    AttentionKey,
    AttentionTiling,
    block_at,
    dense_sequence,
    locate_job,
    query_tile,
    view_inputs,
    view_like_output,
    view_per_query,
    view_sinks,
    visible_keys,
)
from pypto_ops.kernels.attention.dropout import set_up_dropout
from pypto_ops.kernels.attention.forward_jobs import count_my_jobs, job_in_wave
from pypto_ops.kernels.attention.parts import make_copies, store_part, view_parts
from pypto_ops.kernels.attention.scores import keep_distances, set_up_vector
from pypto_ops.kernels.attention.stages import (
    apply_probs,
    compute_probs,
    finish_job,
    set_up_cube,
    set_up_state,
    start_job,
)
from pypto_ops.kernels.common.handoff import close_l1_channel, close_ub_channel, open_l1_channel
from pypto_ops.kernels.common.online_softmax import softmax_of
from pypto_ops.kernels.common.share import ceil_div, my_share


def run_in_turn(gm, cube, vec, dropout, state, dtype, t, tile, split):
    softmax = softmax_of(state.softmax, 0, 0)
    first, end = my_share(t.batches * t.heads * ceil_div(t.queries, tile))
    for index in pl.range(first, end):
        job = locate_job(index, t.heads, t.queries, tile)
        sequence = dense_sequence(t, job.batch)
        queries = query_tile(t, sequence, job.head, job.start, t.queries, tile)
        keys = visible_keys(t, sequence, queries, tile, vec.form)
        first_block = block_at(queries, keys.first, keys.end, tile, split)
        start_job(gm, cube, state, softmax, t, first_block, 0)
        for step in pl.range(0, keys.blocks):
            at = block_at(queries, keys.first + step * tile, keys.end, tile, split)
            compute_probs(gm, cube, vec, dropout, softmax, t, at, 0)
            apply_probs(gm, cube, state, softmax, t, at, step)
        with pl.section_vector():
            if first_block.my_rows > 0:
                finish_job(gm, state, softmax, dtype, t, first_block, vec.form)


def block_of(job, step, tile, split):
    return block_at(job.queries, job.first + step * tile, job.end, tile, split)


def run_with_lag(gm, parts, cube, vec, dropout, state, dtype, t, tile, split, lag):
    copies = make_copies(vec)
    with pl.section_vector():
        if vec.form == PLAIN and vec.mask_kind == NO_MASK and t.causal == 1:
            keep_distances(vec, tile)
    waves = count_my_jobs(t, tile)
    begun = 0  # blocks, of all jobs
    late_wave = 0  # with `late_step`, the block that the last two stages take next
    late_step = 0
    # After the last job comes one more, which only lets the last two stages catch up.
    for wave in pl.range(0, waves + 1):
        job = job_in_wave(t, tile, vec.form, pl.min(wave, waves - 1))
        for step in pl.range(0, job.steps if wave < waves else lag):
            if wave < waves:
                at = block_of(job, step, tile, split)
                softmax = softmax_of(state.softmax, wave, begun)
                if step == 0:
                    start_job(gm, cube, state, softmax, t, at, job.part)
                compute_probs(gm, cube, vec, dropout, softmax, t, at, lag)
            if begun >= lag:
                late = job_in_wave(t, tile, vec.form, late_wave)
                behind = block_of(late, late_step, tile, split)
                late_softmax = softmax_of(state.softmax, late_wave, begun - lag)
                apply_probs(gm, cube, state, late_softmax, t, behind, late_step)
                late_step = late_step + 1
                if late_step == late.steps:
                    late_wave = late_wave + 1
                    late_step = 0
                    with pl.section_vector():
                        query = (behind.batch * t.heads + behind.head) * t.queries + behind.row
                        if behind.my_rows > 0 and t.parts > 1:
                            store_part(
                                parts, copies, late_softmax, state.acc, query, behind, late.part
                            )
                        elif behind.my_rows > 0:
                            finish_job(gm, state, late_softmax, dtype, t, behind, vec.form)
            begun = begun + 1


@pl.jit(tiling_key=AttentionKey, datatype={"q": "dtype"})
def attention(
    q: pl.Ptr[pl.DT_UINT8],
    k: pl.Ptr[pl.DT_UINT8],
    v: pl.Ptr[pl.DT_UINT8],
    mask: pl.Ptr[pl.DT_UINT8],
    seed: pl.Ptr[pl.DT_UINT8],
    sinks: pl.Ptr[pl.DT_UINT8],
    out: pl.Ptr[pl.DT_UINT8],
    logsumexp: pl.Ptr[pl.DT_UINT8],
    tiling: AttentionTiling,
):
    """If the keys are in parts, `out` and `logsumexp` get the parts' sums and statistics."""
    t = tiling
    inputs = view_inputs(q, k, v, dtype, t)
    gm = pl.make_tuple(
        q=inputs.q,
        k=inputs.k,
        v=inputs.v,
        sinks=view_sinks(sinks, t),
        out=view_like_output(out, dtype, t, OUT_STRIDES),
        logsumexp=view_per_query(logsumexp, t),
    )
    cube = set_up_cube(dtype, Tile, Width, Form, Lag)
    # Scores are worked on where they arrive. With a lag, the next ones arrive meanwhile.
    vec = set_up_vector(mask, dtype, t, Tile, Form, Mask, Split, 2 if Lag else 1)
    dropout = set_up_dropout(vec, seed, True)
    state = set_up_state(vec.rows, dtype, Width, Split, Lag)
    open_l1_channel()
    if Lag:
        parts = view_parts(out, logsumexp, t)
        run_with_lag(gm, parts, cube, vec, dropout, state, dtype, t, Tile, Split, Lag)
    else:
        run_in_turn(gm, cube, vec, dropout, state, dtype, t, Tile, Split)
    close_l1_channel()
    close_ub_channel(state.pv)
    close_ub_channel(vec.qk)
