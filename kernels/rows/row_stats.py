"""Row statistics: one number for each row of a band, such as its sum or its max.

A statistic is used in three steps: `reset`, `accumulate_*` for each segment, and `finish_*`. Its
value is then in `column`, and in `line`, which is a view of the same bytes. Reductions and
broadcasts need the first, and arithmetic needs the second.
"""

import pypto_ops.language as pl
from pypto_ops.kernels.common.chunks import clear, make_scratch
from pypto_ops.kernels.common.share import ceil_div
from pypto_ops.kernels.tiling.rowwise import MAX_HEIGHT, as_column

ALIGNMENT = 8  # fp32 elements in 32 bytes, of which a tile's row holds a whole number
# A streamed sum starts afresh after this many columns, so that few additions round a large total.
FLUSH_COLS = 8 * 4096


def make_statistic(shape, streamed):
    """A streamed one keeps a `running` value over its segments, and a `flushed` sum besides."""
    height = ceil_div(shape[0], ALIGNMENT) * ALIGNMENT
    line = make_scratch([1, height])
    running = make_scratch([1, height])
    return pl.make_tuple(
        column=as_column(line, height),
        line=line,
        running=running,
        flushed=make_scratch([1, height]) if streamed else running,
        tmp=make_scratch([1, ALIGNMENT]),  # the scratch that `pl.sum` asks for
        streamed=streamed,
    )


def make_row_value():
    """One that is computed from other statistics, or loaded, and so needs no running value."""
    line = make_scratch([1, MAX_HEIGHT])
    return pl.make_tuple(column=as_column(line, MAX_HEIGHT), line=line)


def set_rows(value, band):
    pl.set_validshape(value.column, [band.rows, 1])
    pl.set_validshape(value.line, [1, band.rows])


def spread(out, value):
    """Fills each row of `out` with that row's value. Multiplying by one keeps a zero's sign."""
    pl.expands(out, 1.0)
    pl.expand_mul(out, out, value.column, dim=0)


def reset(statistic, band):
    set_rows(statistic, band)
    if statistic.streamed:
        clear(statistic.running, [1, band.rows])
        clear(statistic.flushed, [1, band.rows])


def accumulate_sum(statistic, chunk, col):
    """`chunk` is the band's segment that starts at `col`."""
    pl.sum(statistic.column, chunk, statistic.tmp, dim=0)
    add_to_running_sum(statistic, col)


def accumulate_sums(first, first_chunk, second, second_chunk, col):
    """Two at once, with the reductions side by side so that a compiler can fuse them."""
    pl.sum(first.column, first_chunk, first.tmp, dim=0)
    pl.sum(second.column, second_chunk, second.tmp, dim=0)
    add_to_running_sum(first, col)
    add_to_running_sum(second, col)


def add_to_running_sum(statistic, col):
    if statistic.streamed:
        if col % FLUSH_COLS == 0:
            pl.add(statistic.flushed, statistic.flushed, statistic.running)
            pl.expands(statistic.running, 0.0)
        pl.add(statistic.running, statistic.running, statistic.line)


def accumulate_max(statistic, chunk, scratch, col):
    pl.maximum(statistic.column, chunk, scratch, dim=0)
    if statistic.streamed:
        if col == 0:
            pl.move(statistic.running, statistic.line)
        else:
            pl.maximum(statistic.running, statistic.running, statistic.line)


def finish_max(statistic):
    if statistic.streamed:
        pl.move(statistic.line, statistic.running)


def finish_sum(statistic):
    if statistic.streamed:
        pl.add(statistic.line, statistic.running, statistic.flushed)


def finish_mean(statistic, band):
    finish_sum(statistic)
    pl.div(statistic.line, statistic.line, band.cols * 1.0)


def add_eps_and_rsqrt(statistic, eps):
    pl.add(statistic.line, statistic.line, eps)
    pl.rsqrt(statistic.line, statistic.line)
