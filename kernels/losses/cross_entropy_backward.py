"""out = (softmax(logits) - labels) * grad, with one `grad` for each row, and 0 for an ignored one.

Every label but the target's is the same number. So a part is written as if it had no target, and
then the target's one element is written again.
"""

import pypto_ops.language as pl
from pypto_ops.kernels.common.chunks import make_ring, make_scratch, read, write
from pypto_ops.kernels.common.indices import read_index, view_indices
from pypto_ops.kernels.common.share import my_share
from pypto_ops.kernels.losses.row_parts import (
    BLOCK,
    MAX_WIDTH,
    LossTiling,
    count_jobs,
    holds,
    locate_part,
    place_in_row,
    place_of_target,
    view_line,
    view_logits,
)


def differentiate(value, ring, xs, dtype, place, row, label):
    pl.set_validshape(value, place.shape)
    pl.sub(value, read(ring, xs, dtype, place, value), row.max)
    pl.exp(value, value)
    pl.mul(value, value, row.reciprocal_sum)
    pl.sub(value, value, label)
    pl.mul(value, value, row.grad)


@pl.jit(datatype={"logits": "x_dtype", "out": "dtype"})
def cross_entropy_backward(
    grad: pl.Ptr[pl.DT_FP32],
    logits: pl.Ptr[pl.DT_UINT8],
    targets: pl.Ptr[pl.DT_UINT8],
    maxima: pl.Ptr[pl.DT_FP32],
    sums: pl.Ptr[pl.DT_FP32],
    out: pl.Ptr[pl.DT_UINT8],
    grad_stride: pl.DT_INT64,
    other_label: pl.DT_FP32,
    target_label: pl.DT_FP32,
    tiling: LossTiling,
):
    grads = view_line(grad, (tiling.rows - 1) * grad_stride + 1)
    xs = view_logits(logits, x_dtype, tiling)
    target_of = view_indices(targets, tiling.rows, tiling.target_bytes)
    row_maxima = view_line(maxima, tiling.rows)
    row_sums = view_line(sums, tiling.rows)
    shape = [tiling.rows // tiling.inner, tiling.inner, tiling.cols]
    result = pl.make_tensor(out, shape, [tiling.inner * tiling.cols, tiling.cols, 1], dtype=dtype)
    in_ring = make_ring([1, MAX_WIDTH], x_dtype)
    out_ring = make_ring([1, MAX_WIDTH], dtype)
    value = make_scratch([1, MAX_WIDTH])
    target_in_ring = make_ring([1, BLOCK], x_dtype)
    target_out_ring = make_ring([1, BLOCK], dtype)
    target_value = make_scratch([1, BLOCK])

    with pl.section_vector():
        first, end = my_share(count_jobs(tiling))
        for index in pl.range(first, end):
            part = locate_part(tiling, index)
            target = read_index(target_of, part.row)
            given = pl.getval(grads, part.row * grad_stride)
            row_max = pl.getval(row_maxima, part.row)
            row_sum = pl.getval(row_sums, part.row)
            if target < 0 or target >= tiling.classes:
                given = 0.0 / (row_sum - row_sum)  # NaN, like the loss where nothing could trap
            row = pl.make_tuple(
                max=row_max,
                reciprocal_sum=1.0 / row_sum,
                grad=0.0 if target == tiling.ignore_index else given,
            )
            place = place_in_row(tiling, part.row, part.col, part.cols)
            differentiate(value, in_ring, xs, x_dtype, place, row, other_label)
            write(out_ring, result, dtype, place, value)
            if holds(part, target):
                one = place_of_target(tiling, part, target)
                differentiate(target_value, target_in_ring, xs, x_dtype, one, row, target_label)
                pl.system.bar_mte3()  # or this store could overtake the part's
                write(target_out_ring, result, dtype, one, target_value)
