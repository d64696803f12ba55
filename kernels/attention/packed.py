"""Attention's forward pass over sequences that lie end to end, with their keys packed or paged.

The lengths are on the device, so no plan can deal out the jobs. Each block walks through the
sequences, counts their jobs, and takes those that fall to it.
"""

import pypto_ops.language as pl
from pypto_ops.kernels.attention.blocks import (
    K_STRIDES,
    NO_MASK,
    OUT_STRIDES,
    PAGED,
    Q_STRIDES,
    V_STRIDES,
    AttentionKey,
    AttentionTiling,
    block_at,
    strided,
    view_per_query,
    view_sinks,
)
from pypto_ops.kernels.attention.packed_jobs import job_in_sequence, shape_of_jobs
from pypto_ops.kernels.attention.parts import (
    make_copies,
    merge_query,
    set_up_merge,
    store_part,
    view_parts,
)
from pypto_ops.kernels.attention.scores import borrow_buffer, set_up_vector
from pypto_ops.kernels.attention.sequences import read_sequence, view_lengths
from pypto_ops.kernels.attention.stages import (
    apply_probs,
    compute_probs,
    finish_job,
    set_up_cube,
    set_up_state,
    start_job,
)
from pypto_ops.kernels.common.chunks import clear
from pypto_ops.kernels.common.handoff import close_l1_channel, close_ub_channel, open_l1_channel
from pypto_ops.kernels.common.indices import view_indices
from pypto_ops.kernels.common.online_softmax import softmax_of
from pypto_ops.kernels.common.share import count_my_waves, place_in_waves


def view_rows(pointer, dtype, t, first, width, slope):
    """q or the output, for any batch. With a slope of 0, its heads and tokens change places."""
    by_head = t.strides[first + 1]
    by_token = t.strides[first + 2]
    outer = t.heads if slope == 1 else t.queries
    rows = t.queries if slope == 1 else t.heads
    steps = [0, by_head if slope == 1 else by_token, by_token if slope == 1 else by_head, 1]
    return pl.make_tensor(pointer, [t.sequences + 1, outer, rows, width], steps, dtype=dtype)


def view_keys(pointer, dtype, t, first, width, form):
    batches = t.pages if form == PAGED else 1
    rows = t.page_size if form == PAGED else t.keys
    return strided(pointer, dtype, [batches, t.heads // t.group, rows, width], t, first)


def store_zeros(outputs, logsumexp, vec, zeros, t, at):
    """For queries that have no keys. `zeros` lies in `vec.spare`."""
    row = at.row + at.my_offset
    clear(vec.spare, [vec.rows, vec.tile])
    for col in pl.range(0, t.value_size, vec.tile):
        pl.set_validshape(zeros, [at.my_rows, pl.min(vec.tile, t.value_size - col)])
        pl.store(outputs, zeros, [at.batch, at.head, row, col])
    if vec.form != PAGED:
        pl.set_validshape(vec.spare, [1, at.my_rows])
        pl.store(logsumexp, vec.spare, [at.batch, at.head, row])


def make_pending():
    """What the last two stages need to know of each block that awaits them, at any lag."""
    pending = pl.struct_array(
        3,
        "Pending",
        batch=0,
        head=0,
        kv_head=0,
        row=0,
        rows=0,
        slope=0,
        col=0,
        end=0,
        job=0,
        step=0,
        steps=0,
        part=0,
        parts=0,
    )
    return pending


def remember(entry, job, at, job_number, step):
    entry.batch = at.batch
    entry.head = at.head
    entry.kv_head = at.kv_head
    entry.row = at.row
    entry.rows = at.rows
    entry.slope = at.slope
    entry.col = at.col
    entry.end = job.end
    entry.job = job_number
    entry.step = step
    entry.steps = job.steps
    entry.part = job.part
    entry.parts = job.parts


def catch_up(entry, number, gm, out, parts, copies, cube, state, dtype, t, tile, split):
    """Runs the last two stages of a block, and finishes its job if it is the last."""
    queries = pl.make_tuple(
        batch=entry.batch,
        head=entry.head,
        kv_head=entry.kv_head,
        row=entry.row,
        rows=entry.rows,
        slope=entry.slope,
        sink=0,
        low=0,
        high=0,
    )
    at = block_at(queries, entry.col, entry.end, tile, split, number)
    softmax = softmax_of(state.softmax, entry.job, number)
    apply_probs(gm, cube, state, softmax, t, at, entry.step)
    with pl.section_vector():
        if entry.step == entry.steps - 1 and at.my_rows > 0:
            if cube.form == PAGED and entry.parts > 1:
                query = at.head * t.heads + at.row
                store_part(parts, copies, softmax, state.acc, query, at, entry.part)
            else:
                outputs = view_rows(out, dtype, t, OUT_STRIDES, t.value_size, at.slope)
                results = pl.make_tuple(out=outputs, logsumexp=gm.logsumexp)
                finish_job(results, state, softmax, dtype, t, at, cube.form)


@pl.jit(tiling_key=AttentionKey, datatype={"q": "dtype"})
def packed_attention(
    q: pl.Ptr[pl.DT_UINT8],
    k: pl.Ptr[pl.DT_UINT8],
    v: pl.Ptr[pl.DT_UINT8],
    sinks: pl.Ptr[pl.DT_UINT8],
    cu_seq_q: pl.Ptr[pl.DT_UINT8],
    cu_seq_k: pl.Ptr[pl.DT_UINT8],
    seqused_k: pl.Ptr[pl.DT_UINT8],
    block_table: pl.Ptr[pl.DT_UINT8],
    out: pl.Ptr[pl.DT_UINT8],
    logsumexp: pl.Ptr[pl.DT_UINT8],
    accs: pl.Ptr[pl.DT_UINT8],
    statistics: pl.Ptr[pl.DT_UINT8],
    tiling: AttentionTiling,
):
    t = tiling
    gm = pl.make_tuple(
        k=view_keys(k, dtype, t, K_STRIDES, t.head_size, Form),
        v=view_keys(v, dtype, t, V_STRIDES, t.value_size, Form),
        table=view_indices(block_table, t.sequences * t.table_width, t.table_bytes),
        logsumexp=view_per_query(logsumexp, t),
    )
    sink_line = view_sinks(sinks, t)
    lengths = view_lengths(cu_seq_q, cu_seq_k, seqused_k, t)
    parts = view_parts(accs, statistics, t)
    cube = set_up_cube(dtype, Tile, Width, Form, Lag)
    vec = set_up_vector(q, dtype, t, Tile, Form, NO_MASK, Split, 2 if Lag else 1)
    state = set_up_state(vec.rows, dtype, Width, Split, Lag)
    copies = make_copies(vec)
    zeros = borrow_buffer(vec.spare, [vec.rows, Tile], dtype)
    pending = make_pending()
    open_l1_channel()

    dealt = 0  # jobs, of all blocks
    started = 0  # this block's jobs that have keys
    begun = 0  # and their blocks
    for number in pl.range(0, t.sequences + 1):
        sequence = read_sequence(lengths, t, number, Form)
        jobs = shape_of_jobs(t, sequence, Tile, Form)
        for wave in pl.range(count_my_waves(dealt), count_my_waves(dealt + jobs.count)):
            job = job_in_sequence(t, sequence, jobs, place_in_waves(wave) - dealt, Tile, Form)
            first_block = block_at(job.queries, job.first, job.end, Tile, Split)
            if sequence.keys == 0:
                with pl.section_vector():
                    if first_block.my_rows > 0:
                        outputs = view_rows(out, dtype, t, OUT_STRIDES, t.value_size, jobs.slope)
                        store_zeros(outputs, gm.logsumexp, vec, zeros, t, first_block)
            else:
                rows = view_rows(q, dtype, t, Q_STRIDES, t.head_size, jobs.slope)
                inputs = pl.make_tuple(q=rows, sinks=sink_line)
                softmax = softmax_of(state.softmax, started, 0)
                start_job(inputs, cube, state, softmax, t, first_block, job.part)
                for step in pl.range(0, job.steps):
                    at = block_at(job.queries, job.first + step * Tile, job.end, Tile, Split, begun)
                    current = softmax_of(state.softmax, started, begun)
                    compute_probs(gm, cube, vec, 0, current, t, at, Lag)
                    remember(pending[begun % (Lag + 1)], job, at, started, step)
                    if begun >= Lag:
                        late = begun - Lag
                        entry = pending[late % (Lag + 1)]
                        catch_up(
                            entry, late, gm, out, parts, copies, cube, state, dtype, t, Tile, Split
                        )
                    begun = begun + 1
                started = started + 1
        dealt = dealt + jobs.count
    if Lag:
        for last in pl.range(pl.max(begun, Lag) - Lag, begun):
            left = pending[last % (Lag + 1)]
            catch_up(left, last, gm, out, parts, copies, cube, state, dtype, t, Tile, Split)

    close_l1_channel()
    close_ub_channel(state.pv)
    close_ub_channel(vec.qk)


class PagedMergeKey:
    Width = AttentionKey.Width
    Tile = AttentionKey.Tile


@pl.jit(tiling_key=PagedMergeKey, datatype={"out": "dtype"})
def merge_paged_parts(
    accs: pl.Ptr[pl.DT_UINT8],
    statistics: pl.Ptr[pl.DT_UINT8],
    cu_seq_q: pl.Ptr[pl.DT_UINT8],
    seqused_k: pl.Ptr[pl.DT_UINT8],
    out: pl.Ptr[pl.DT_UINT8],
    tiling: AttentionTiling,
):
    """A job is one head of one token. A sequence that was not split has none."""
    t = tiling
    parts = view_parts(accs, statistics, t)
    lengths = view_lengths(cu_seq_q, cu_seq_q, seqused_k, t)
    outputs = strided(out, dtype, [1, t.heads, t.queries, t.value_size], t, OUT_STRIDES)
    with pl.section_vector():
        merge = set_up_merge(dtype, Width)
        dealt = 0
        for number in pl.range(0, t.sequences):
            sequence = read_sequence(lengths, t, number, PAGED)
            count = shape_of_jobs(t, sequence, Tile, PAGED).parts
            jobs = sequence.queries * t.heads if count > 1 else 0
            for wave in pl.range(count_my_waves(dealt), count_my_waves(dealt + jobs)):
                query = sequence.first_query * t.heads + place_in_waves(wave) - dealt
                merge_query(merge, parts, dtype, t, query, count)
                pl.store(outputs, merge.output, [0, query % t.heads, query // t.heads, 0])
            dealt = dealt + jobs
