"""out = sum(losses), or sum(losses) / sum(live). One core adds them, in a fixed order."""

import pypto_ops.language as pl
from pypto_ops.kernels.common.chunks import load, make_ring, write
from pypto_ops.kernels.losses.row_parts import BLOCK, place_in_line, view_line
from pypto_ops.kernels.rows.row_stats import accumulate_sum, finish_sum, make_statistic, reset

WIDTH = 4096


def add_up(total, ring, pointer, count):
    terms = view_line(pointer, count)
    reset(total, pl.make_tuple(rows=1))
    for first in pl.range(0, count, WIDTH):
        chunk = load(ring, terms, place_in_line(first, pl.min(WIDTH, count - first)))
        accumulate_sum(total, chunk, first)
    finish_sum(total)


@pl.jit()
def sum_losses(
    losses: pl.Ptr[pl.DT_FP32],
    live: pl.Ptr[pl.DT_FP32],
    out: pl.Ptr[pl.DT_FP32],
    loss_count: pl.DT_INT64,
    live_count: pl.DT_INT64,
):
    """With a negative `live_count`, nothing is divided."""
    result = view_line(out, 1)
    in_ring = make_ring([1, WIDTH], pl.DT_FP32)
    out_ring = make_ring([1, BLOCK], pl.DT_FP32, 1)
    total = make_statistic([1, WIDTH], True)
    divisor = make_statistic([1, WIDTH], True)

    with pl.section_vector():
        add_up(total, in_ring, losses, loss_count)
        if live_count >= 0:
            add_up(divisor, in_ring, live, live_count)
            pl.div(total.line, total.line, divisor.line)
        write(out_ring, result, pl.DT_FP32, place_in_line(0, 1), total.line)
