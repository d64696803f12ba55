"""Each row's cross entropy, in two steps.

`scan_logits` reduces each part to three statistics, and picks out the target's logit.
`merge_losses` then joins each row's parts, in a fixed order. All sums are taken relative to a
maximum, so logits that are far from zero cost no accuracy.
"""

import pypto_ops.language as pl
from pypto_ops.kernels.common.chunks import clear, load, make_ring, make_scratch, read, take, write
from pypto_ops.kernels.common.indices import read_index, view_indices
from pypto_ops.kernels.common.share import ceil_div, my_share
from pypto_ops.kernels.losses.row_parts import (
    BLOCK,
    MAX_WIDTH,
    LossTiling,
    count_jobs,
    holds,
    locate_part,
    place_in_line,
    place_in_row,
    place_of_target,
    view_line,
    view_logits,
)
from pypto_ops.kernels.rows.row_stats import make_statistic, set_rows
from pypto_ops.runtime.tilingkey import TilingKeyField

# A part's statistics: max(x), sum(exp(x - max)), and sum(x - max), which label smoothing needs.
MAX, EXP_SUM, GAP_SUM = 0, 1, 2
MERGED_ROWS = 128
SHORT_TRANSFERS = 8  # how many are kept in flight


class ScanKey:
    # Whether a target that is out of range stops the launch. Otherwise no logit is picked for it.
    Traps = TilingKeyField(bits=1, values=[0, 1])


def view_statistics(pointer, tiling):
    return pl.make_tensor(pointer, [3, ceil_div(tiling.classes, tiling.width), tiling.rows])


def place_of(kind, number, row, rows):
    return pl.make_tuple(offsets=[kind, number, row], shape=[1, rows])


def store_statistic(ring, found, tiling, part, kind, statistic):
    place = place_of(kind, part.first_class // tiling.width, part.row, 1)
    write(ring, found, pl.DT_FP32, place, statistic.line)


@pl.jit(tiling_key=ScanKey, datatype={"logits": "dtype"})
def scan_logits(
    logits: pl.Ptr[pl.DT_UINT8],
    targets: pl.Ptr[pl.DT_UINT8],
    statistics: pl.Ptr[pl.DT_FP32],
    picked: pl.Ptr[pl.DT_FP32],
    live: pl.Ptr[pl.DT_FP32],
    lowest: pl.DT_FP32,
    tiling: LossTiling,
):
    """`live` is 0 for an ignored row, and else 1. `lowest` is fp32's most negative number."""
    xs = view_logits(logits, dtype, tiling)
    target_of = view_indices(targets, tiling.rows, tiling.target_bytes)
    found = view_statistics(statistics, tiling)
    picks = view_line(picked, tiling.rows)
    lives = view_line(live, tiling.rows)
    shape = [1, MAX_WIDTH]
    part_ring = make_ring(shape, dtype)
    pick_ring = make_ring([1, BLOCK], dtype)
    out_ring = make_ring([1, BLOCK], pl.DT_FP32, SHORT_TRANSFERS)
    value = make_scratch(shape)
    pick = make_scratch([1, BLOCK])
    part_max = make_statistic(shape, False)
    exp_sum = make_statistic(shape, False)
    gap_sum = make_statistic(shape, False)

    with pl.section_vector():
        one_row = pl.make_tuple(rows=1)
        set_rows(part_max, one_row)
        set_rows(exp_sum, one_row)
        set_rows(gap_sum, one_row)
        pl.set_validshape(pick, [1, 1])
        first, end = my_share(count_jobs(tiling))
        for index in pl.range(first, end):
            part = locate_part(tiling, index)
            if part.cols > 0:
                place = place_in_row(tiling, part.row, part.col, part.cols)
                pl.set_validshape(value, place.shape)
                chunk = read(part_ring, xs, dtype, place, value)
                pl.maximum(part_max.column, chunk, part_max.tmp, dim=0)
                # With a finite maximum, a part that is all -inf has a sum of 0 and not NaN.
                pl.maximum(part_max.line, part_max.line, lowest)
                pl.expand_sub(value, chunk, part_max.column, dim=0)
                pl.sum(gap_sum.column, value, gap_sum.tmp, dim=0)
                pl.exp(value, value)
                pl.sum(exp_sum.column, value, exp_sum.tmp, dim=0)
                store_statistic(out_ring, found, tiling, part, MAX, part_max)
                store_statistic(out_ring, found, tiling, part, EXP_SUM, exp_sum)
                store_statistic(out_ring, found, tiling, part, GAP_SUM, gap_sum)

            target = read_index(target_of, part.row)
            is_live = target != tiling.ignore_index
            of_row = place_in_line(part.row, 1)
            if holds(part, target):
                logit = read(pick_ring, xs, dtype, place_of_target(tiling, part, target), pick)
                write(out_ring, picks, pl.DT_FP32, of_row, logit)
            if part.first_class == 0:
                if Traps and is_live and (target < 0 or target >= tiling.classes):
                    pl.trap()  # the target is not a class, and is not ignore_index
                flag = take(out_ring, of_row)
                pl.expands(flag, 1.0 if is_live else 0.0)
                pl.store(lives, flag, of_row.offsets)


def merge_maxima(row_max, ring, found, tiling, row, rows, lowest):
    pl.set_validshape(row_max, [1, rows])
    pl.expands(row_max, lowest)
    for number in pl.range(0, ceil_div(tiling.classes, tiling.width)):
        pl.maximum(row_max, row_max, load(ring, found, place_of(MAX, number, row, rows)))


def merge_sums(exp_sum, gap_sum, row_max, ring, found, tiling, row, rows, shift, term):
    """Brings each part's sums from its own maximum to the row's, and adds them up."""
    clear(exp_sum, [1, rows])
    clear(gap_sum, [1, rows])
    for number in pl.range(0, ceil_div(tiling.classes, tiling.width)):
        cols = pl.min(tiling.width, tiling.classes - number * tiling.width)
        part_max = load(ring, found, place_of(MAX, number, row, rows))
        exps = load(ring, found, place_of(EXP_SUM, number, row, rows))
        gaps = load(ring, found, place_of(GAP_SUM, number, row, rows))
        pl.sub(shift, part_max, row_max)
        pl.mul(term, shift, cols * 1.0)
        pl.add(term, term, gaps)
        pl.add(gap_sum, gap_sum, term)
        pl.exp(term, shift)
        pl.mul(term, term, exps)
        pl.add(exp_sum, exp_sum, term)


@pl.jit()
def merge_losses(
    statistics: pl.Ptr[pl.DT_FP32],
    picked: pl.Ptr[pl.DT_FP32],
    live: pl.Ptr[pl.DT_FP32],
    losses: pl.Ptr[pl.DT_FP32],
    maxima: pl.Ptr[pl.DT_FP32],
    sums: pl.Ptr[pl.DT_FP32],
    lowest: pl.DT_FP32,
    smoothing: pl.DT_FP32,
    tiling: LossTiling,
):
    """The gradient needs `maxima` and `sums`, with which softmax(x) = exp(x - max) / sum."""
    found = view_statistics(statistics, tiling)
    picks = view_line(picked, tiling.rows)
    lives = view_line(live, tiling.rows)
    row_losses = view_line(losses, tiling.rows)
    row_maxima = view_line(maxima, tiling.rows)
    row_sums = view_line(sums, tiling.rows)
    shape = [1, MERGED_ROWS]
    in_ring = make_ring(shape, pl.DT_FP32, SHORT_TRANSFERS)
    out_ring = make_ring(shape, pl.DT_FP32, 3)
    row_max = make_scratch(shape)
    exp_sum = make_scratch(shape)
    gap_sum = make_scratch(shape)
    loss = make_scratch(shape)
    t0 = make_scratch(shape)
    t1 = make_scratch(shape)
    is_live = pl.make_tile(pl.TileType(shape=[1, 32], dtype=pl.DT_UINT8))

    with pl.section_vector():
        first, end = my_share(ceil_div(tiling.rows, MERGED_ROWS))
        for index in pl.range(first, end):
            row = index * MERGED_ROWS
            rows = pl.min(MERGED_ROWS, tiling.rows - row)
            place = place_in_line(row, rows)
            pl.set_validshape(loss, place.shape)
            pl.set_validshape(t0, place.shape)
            pl.set_validshape(t1, place.shape)
            merge_maxima(row_max, in_ring, found, tiling, row, rows, lowest)
            merge_sums(exp_sum, gap_sum, row_max, in_ring, found, tiling, row, rows, t0, t1)

            pl.log(t0, exp_sum)
            pl.sub(loss, row_max, load(in_ring, picks, place))
            pl.add(loss, loss, t0)
            if smoothing > 0.0:  # otherwise a logit of -inf would give 0 * inf
                pl.div(t1, gap_sum, tiling.classes * 1.0)
                pl.sub(t1, t0, t1)
                pl.mul(t1, t1, smoothing)
                pl.mul(loss, loss, 1.0 - smoothing)
                pl.add(loss, loss, t1)
            pl.gt(is_live, load(in_ring, lives, place), 0.0)
            pl.select(loss, is_live, loss, 0.0, t1)
            write(out_ring, row_losses, pl.DT_FP32, place, loss)
            write(out_ring, row_maxima, pl.DT_FP32, place, row_max)
            write(out_ring, row_sums, pl.DT_FP32, place, exp_sum)
