"""Attention whose keys are split into parts, so that a few queries can occupy every core.

For each query and part, the forward kernel stores its online softmax as it stands: `acc`, the row's
maximum and its sum. `merge_parts` then brings them to one maximum, and adds them in a fixed order.
"""

import pypto_ops.language as pl
from pypto_ops.kernels.attention.blocks import (
    OUT_STRIDES,
    AttentionKey,
    AttentionTiling,
    view_like_output,
    view_per_query,
)
from pypto_ops.kernels.attention.scores import make_buffer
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
    kind = pl.TileType(shape=[vec.rows, COPIES], dtype=pl.DT_FP32, valid_shape=[-1, -1])
    maxima = pl.make_tile_group(type=kind, addrs=vec.fractals, depth=1)
    sums = pl.make_tile_group(
        type=kind, addrs=vec.fractals if vec.is_fp32 else vec.rounded, depth=1
    )
    return pl.make_tuple(maxima=maxima.current(), sums=sums.current())


def store_statistic(parts, copies, values, query, part, number, rows):
    clear(copies, [rows, COPIES])
    pl.row_expand_add(copies, copies, values.column)
    pl.store(parts.statistics, copies, [query, number, part, 0], order=[0, 3])


def store_part(parts, copies, softmax, acc, t, at, part):
    query = (at.batch * t.heads + at.head) * t.queries + at.row + at.my_offset
    row_max = per_row(softmax.state.row_max, at.my_rows, softmax.job)
    row_sum = per_row(softmax.state.row_sum, at.my_rows, softmax.job)
    pl.store(parts.accs, acc, [query, part, 0], order=[0, 2])
    store_statistic(parts, copies.maxima, row_max, query, part, 0, at.my_rows)
    store_statistic(parts, copies.sums, row_sum, query, part, 1, at.my_rows)


def load_statistic(ring, parts, t, query, number):
    place = pl.make_tuple(offsets=[query, number, 0, 0], shape=[t.parts, COPIES])
    return load(ring, parts.statistics, place)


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
    """A job is one query, and each of its parts is a row of a tile."""
    t = tiling
    parts = view_parts(accs, statistics, t)
    outputs = view_like_output(out, dtype, t, OUT_STRIDES)
    logsumexps = view_per_query(logsumexp, t)
    with pl.section_vector():
        acc_ring = make_ring([MAX_PARTS, Width], pl.DT_FP32)
        max_ring = make_ring([MAX_PARTS, COPIES], pl.DT_FP32)
        sum_ring = make_ring([MAX_PARTS, COPIES], pl.DT_FP32)
        weights = make_per_row(MAX_PARTS)
        sums = make_per_row(MAX_PARTS)
        scratch = make_scratch([MAX_PARTS, Width])
        total = make_scratch([1, Width])
        output = make_buffer([1, Width], dtype)
        softmax = softmax_of(make_softmax(COPIES, 0), 0, 0)

        first, end = my_share(t.batches * t.heads * t.queries)
        for query in pl.range(first, end):
            part_max = load_statistic(max_ring, parts, t, query, 0)
            part_sum = load_statistic(sum_ring, parts, t, query, 1)
            whole = pl.make_tuple(offsets=[query, 0, 0], shape=[t.parts, t.value_size])
            acc = load(acc_ring, parts.accs, whole)
            weight = per_row(weights, t.parts)
            summed = per_row(sums, t.parts)
            row_max = per_row(softmax.state.row_max, 1)
            row_sum = per_row(softmax.state.row_sum, 1)
            pl.maximum(weight.column, part_max, scratch, dim=0)
            pl.maximum(summed.column, part_sum, scratch, dim=0)
            pl.maximum(row_max.column, weight.line, scratch, dim=0)
            pl.expand_sub(weight.line, weight.line, row_max.column)
            pl.exp(weight.line, weight.line)
            pl.mul(summed.line, summed.line, weight.line)
            pl.sum(row_sum.column, summed.line, scratch)
            pl.expand_mul(acc, acc, weight.column)

            head = query // t.queries
            offsets = [head // t.heads, head % t.heads, query % t.queries]
            pl.store(logsumexps, finalize(softmax, 1, t.min_row_sum), offsets)
            pl.set_validshape(total, [1, t.value_size])
            pl.set_validshape(output, [1, t.value_size])
            pl.col_sum(total, acc, scratch)
            normalize(softmax, output, total, dtype, 1)
            pl.store(outputs, output, [offsets[0], offsets[1], offsets[2], 0])
