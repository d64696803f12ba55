"""Attention whose keys are split into parts, so that a few queries can occupy every core.

For each query and part, the forward kernel stores its online softmax as it stands: `acc`, the row's
maximum and its sum. `merge_parts` then brings them to one maximum, and adds them in a fixed order.
"""

import pypto_ops.language as pl
from pypto_ops.kernels.attention.blocks import (
    OUT_STRIDES,
    AttentionKey,
    AttentionTiling,
    value_width,
    view_like_output,
    view_per_query,
)
from pypto_ops.kernels.attention.scores import borrow_buffer, make_buffer
from pypto_ops.kernels.common.chunks import clear, load, make_ring, make_scratch
from pypto_ops.kernels.common.online_softmax import finalize, make_softmax, normalize, softmax_of
from pypto_ops.kernels.common.per_row import make_per_row, per_row
from pypto_ops.kernels.common.share import my_share

MAX_PARTS = 32
# A transfer cannot spread a column's values over rows, so each is repeated to fill 32 bytes.
COPIES = 8


def view_parts(accs, statistics, t):
    """The statistics of a query are the maxima of its parts, and then their sums."""
    queries = t.batches * t.heads * t.queries
    return pl.make_tuple(
        accs=pl.make_tensor(accs, [queries, t.parts, t.value_size], dtype=pl.DT_FP32),
        statistics=pl.make_tensor(statistics, [queries, 2, t.parts, COPIES], dtype=pl.DT_FP32),
    )


def make_copies(vec):
    """The UB is full, so these borrow the bytes and the mutex ids of the tiles that P passes.

    With a tile for each statistic, the second store need not wait for the first. fp32 has only one.
    """
    shape = [vec.rows, COPIES]
    maxima = borrow_buffer(vec.fractals, shape, pl.DT_FP32)
    sums = borrow_buffer(vec.fractals if vec.is_fp32 else vec.rounded, shape, pl.DT_FP32)
    return pl.make_tuple(maxima=maxima, sums=sums)


def store_statistic(parts, copies, values, query, part, number, rows):
    clear(copies, [rows, COPIES])
    pl.row_expand_add(copies, copies, values.column)
    pl.store(parts.statistics, copies, [query, number, part, 0], order=[0, 3])


def store_part(parts, copies, softmax, acc, first_query, at, part):
    query = first_query + at.my_offset
    row_max = per_row(softmax.state.row_max, at.my_rows, softmax.job)
    row_sum = per_row(softmax.state.row_sum, at.my_rows, softmax.job)
    pl.store(parts.accs, acc, [query, part, 0], order=[0, 2])
    store_statistic(parts, copies.maxima, row_max, query, part, 0, at.my_rows)
    store_statistic(parts, copies.sums, row_sum, query, part, 1, at.my_rows)


def load_statistic(ring, parts, query, number, count):
    place = pl.make_tuple(offsets=[query, number, 0, 0], shape=[count, COPIES])
    return load(ring, parts.statistics, place)


def set_up_merge(dtype, head_width):
    width = value_width(head_width)
    acc_ring = make_ring([MAX_PARTS, width], pl.DT_FP32)
    max_ring = make_ring([MAX_PARTS, COPIES], pl.DT_FP32)
    sum_ring = make_ring([MAX_PARTS, COPIES], pl.DT_FP32)
    weights = make_per_row(MAX_PARTS)
    sums = make_per_row(MAX_PARTS)
    scratch = make_scratch([MAX_PARTS, width])
    total = make_scratch([1, width])
    output = make_buffer([1, width], dtype)
    softmax = softmax_of(make_softmax(COPIES, 0), 0, 0)
    return pl.make_tuple(
        acc_ring=acc_ring,
        max_ring=max_ring,
        sum_ring=sum_ring,
        weights=weights,
        sums=sums,
        scratch=scratch,
        total=total,
        output=output,
        softmax=softmax,
    )


def merge_query(merge, parts, dtype, t, query, count):
    """Fills `merge.output`, and returns the logsumexp. Each part is a row of a tile."""
    part_max = load_statistic(merge.max_ring, parts, query, 0, count)
    part_sum = load_statistic(merge.sum_ring, parts, query, 1, count)
    whole = pl.make_tuple(offsets=[query, 0, 0], shape=[count, t.value_size])
    acc = load(merge.acc_ring, parts.accs, whole)
    weight = per_row(merge.weights, count)
    summed = per_row(merge.sums, count)
    row_max = per_row(merge.softmax.state.row_max, 1)
    row_sum = per_row(merge.softmax.state.row_sum, 1)
    pl.maximum(weight.column, part_max, merge.scratch, dim=0)
    pl.maximum(summed.column, part_sum, merge.scratch, dim=0)
    pl.maximum(row_max.column, weight.line, merge.scratch, dim=0)
    pl.expand_sub(weight.line, weight.line, row_max.column)
    pl.exp(weight.line, weight.line)
    pl.mul(summed.line, summed.line, weight.line)
    pl.sum(row_sum.column, summed.line, merge.scratch)
    pl.expand_mul(acc, acc, weight.column)

    logsumexp = finalize(merge.softmax, 1, t.min_row_sum)
    pl.set_validshape(merge.total, [1, t.value_size])
    pl.set_validshape(merge.output, [1, t.value_size])
    pl.col_sum(merge.total, acc, merge.scratch)
    normalize(merge.softmax, merge.output, merge.total, dtype, 1)
    return logsumexp


class MergeKey:
    Width = AttentionKey.Width


@pl.jit(tiling_key=MergeKey, datatype={"out": "dtype"})
def merge_parts(
    accs: pl.Ptr[pl.DT_UINT8],
    statistics: pl.Ptr[pl.DT_UINT8],
    out: pl.Ptr[pl.DT_UINT8],
    logsumexp: pl.Ptr[pl.DT_UINT8],
    tiling: AttentionTiling,
):
    """A job is one query."""
    t = tiling
    parts = view_parts(accs, statistics, t)
    outputs = view_like_output(out, dtype, t, OUT_STRIDES)
    logsumexps = view_per_query(logsumexp, t)
    with pl.section_vector():
        merge = set_up_merge(dtype, Width)
        first, end = my_share(t.batches * t.heads * t.queries)
        for query in pl.range(first, end):
            line = merge_query(merge, parts, dtype, t, query, t.parts)
            head = query // t.queries
            offsets = [head // t.heads, head % t.heads, query % t.queries]
            pl.store(logsumexps, line, offsets)
            pl.store(outputs, merge.output, [offsets[0], offsets[1], offsets[2], 0])
