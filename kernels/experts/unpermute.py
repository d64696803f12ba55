"""out[t] = the sum over j of rows[index[t, j]] * weights[t, j], and its gradients.

Where an index that is out of range does not stop the launch, its choice is left out.
"""

from dataclasses import dataclass

import pypto_ops.language as pl
from pypto_ops.kernels.common.chunks import clear, fetch, make_ring, make_scratch, read, write
from pypto_ops.kernels.common.indices import read_index, view_indices
from pypto_ops.kernels.common.share import ceil_div, my_share
from pypto_ops.kernels.experts.permute import MAX_TOP_K, TrapKey
from pypto_ops.kernels.tiling.rowwise import as_column

WIDTH = 2048  # of a segment of a row
MIN_COLS = 8  # of a tile of 32-bit elements, whose rows are multiples of 32 bytes


@dataclass
class UnpermuteTiling:
    tokens: int
    top_k: int
    rows: int
    width: int
    pitch: int  # of the rows
    index_bytes: int
    grad_pitch: int = 0


def count_segments(tiling):
    return tiling.tokens * ceil_div(tiling.width, WIDTH)


def view_rows(pointer, dtype, rows, width, pitch):
    return pl.make_tensor(pointer, [rows, width], [pitch, 1], dtype=dtype)


def view_line(pointer, dtype, count):
    return view_rows(pointer, dtype, 1, count, count)


def segment(row, col, width):
    return pl.make_tuple(offsets=[row, col], shape=[1, pl.min(WIDTH, width - col)])


def add_weighted(total, ring, tensor, dtype, place, weight, scratch):
    pl.set_validshape(scratch, place.shape)
    pl.mul(scratch, read(ring, tensor, dtype, place, scratch), weight)
    pl.add(total, total, scratch)


@pl.jit(tiling_key=TrapKey, datatype={"rows": "dtype", "weights": "weight_dtype"})
def unpermute(
    rows: pl.Ptr[pl.DT_UINT8],
    index: pl.Ptr[pl.DT_UINT8],
    weights: pl.Ptr[pl.DT_UINT8],
    out: pl.Ptr[pl.DT_UINT8],
    tiling: UnpermuteTiling,
):
    """A job is a segment of one token."""
    top_k, width = tiling.top_k, tiling.width
    terms = view_rows(rows, dtype, tiling.rows, width, tiling.pitch)
    row_of = view_indices(index, tiling.tokens * top_k, tiling.index_bytes)
    all_weights = view_line(weights, weight_dtype, tiling.tokens * top_k)
    result = view_rows(out, dtype, tiling.tokens, width, width)
    row_ring = make_ring([1, WIDTH], dtype, 8)  # transfers are short, so several are in flight
    out_ring = make_ring([1, WIDTH], dtype)
    weight_ring = make_ring([1, MAX_TOP_K], weight_dtype, 1)
    widened = make_ring([1, MAX_TOP_K], pl.DT_FP32, 1)
    value = make_scratch([1, WIDTH])
    total = make_scratch([1, WIDTH])

    with pl.section_vector():
        factors = widened.current()
        across = ceil_div(width, WIDTH)
        # Scalar code has to wait for the weights, so they are fetched for a run of jobs at once.
        run = MAX_TOP_K // top_k
        first, end = my_share(count_segments(tiling))
        for start in pl.range(first, end, run):
            stop = pl.min(start + run, end)
            base = start // across * top_k
            line = pl.make_tuple(
                offsets=[0, base], shape=[1, ceil_div(stop, across) * top_k - base]
            )
            fetch(factors, weight_ring, all_weights, weight_dtype, line)
            for job in pl.range(start, stop):
                token = job // across
                col = job % across * WIDTH
                place = segment(token, col, width)
                clear(total, place.shape)
                for choice in pl.range(token * top_k, (token + 1) * top_k):
                    row = read_index(row_of, choice)
                    if row >= 0 and row < tiling.rows:
                        weight = pl.getval(factors, choice - base)
                        term = segment(row, col, width)
                        add_weighted(total, row_ring, terms, dtype, term, weight, value)
                    elif Traps:
                        pl.trap()  # an index is negative, or past the last row
                write(out_ring, result, dtype, place, total)


@pl.jit()
def count_uses(index: pl.Ptr[pl.DT_UINT8], uses: pl.Ptr[pl.DT_INT32], tiling: UnpermuteTiling):
    """Adds to `uses` how many choices name each row. Integers have one sum in any order."""
    row_of = view_indices(index, tiling.tokens * tiling.top_k, tiling.index_bytes)
    counts = view_line(uses, pl.DT_INT32, tiling.rows)
    # It has no mutex id, with which each store would wait for the one before it.
    one = pl.make_tile(pl.TileType(shape=[1, MIN_COLS], dtype=pl.DT_INT32, valid_shape=[-1, -1]))

    with pl.section_vector():
        pl.set_validshape(one, [1, 1])
        pl.expands(one, 1)
        pl.system.sync_src(set_pipe=pl.PipeType.V, wait_pipe=pl.PipeType.MTE3, event_id=0)
        pl.system.sync_dst(set_pipe=pl.PipeType.V, wait_pipe=pl.PipeType.MTE3, event_id=0)
        first, end = my_share(tiling.tokens * tiling.top_k)
        for choice in pl.range(first, end):
            row = read_index(row_of, choice)
            if row >= 0 and row < tiling.rows:
                pl.store(counts, one, [0, row], atomic=pl.AtomicType.AtomicAdd)


@pl.jit(datatype={"rows": "dtype"})
def unpermute_backward(
    grad: pl.Ptr[pl.DT_UINT8],
    rows: pl.Ptr[pl.DT_UINT8],
    index: pl.Ptr[pl.DT_UINT8],
    weights: pl.Ptr[pl.DT_FP32],
    uses: pl.Ptr[pl.DT_INT32],
    grad_rows: pl.Ptr[pl.DT_UINT8],
    grad_weights: pl.Ptr[pl.DT_FP32],
    tiling: UnpermuteTiling,
):
    choices, width = tiling.tokens * tiling.top_k, tiling.width
    grads = view_rows(grad, dtype, tiling.tokens, width, tiling.grad_pitch)
    terms = view_rows(rows, dtype, tiling.rows, width, tiling.pitch)
    row_of = view_indices(index, choices, tiling.index_bytes)
    factors = view_line(weights, pl.DT_FP32, choices)
    counts = view_line(uses, pl.DT_INT32, tiling.rows)
    row_grads = view_rows(grad_rows, dtype, tiling.rows, width, width)
    weight_grads = view_line(grad_weights, pl.DT_FP32, choices)
    grad_ring = make_ring([1, WIDTH], dtype, 4)
    row_ring = make_ring([1, WIDTH], dtype, 4)
    out_ring = make_ring([1, WIDTH], dtype, 4)
    dot_ring = make_ring([1, MIN_COLS], pl.DT_FP32, 4)
    value = make_scratch([1, WIDTH])
    total = make_scratch([1, WIDTH])
    tmp = make_scratch([1, WIDTH])
    dot = make_scratch([1, MIN_COLS])
    part = make_scratch([1, MIN_COLS])
    part_column = as_column(part, MIN_COLS)

    with pl.section_vector():
        pl.set_validshape(part, [1, 1])
        pl.set_validshape(part_column, [1, 1])
        first, end = my_share(choices)
        for choice in pl.range(first, end):
            row = read_index(row_of, choice)
            clear(dot, [1, 1])
            if row >= 0 and row < tiling.rows:
                weight = pl.getval(factors, choice)
                is_only_use = pl.getval(counts, row) == 1
                for col in pl.range(0, width, WIDTH):
                    place = segment(row, col, width)
                    source = segment(choice // tiling.top_k, col, width)
                    fetch(total, grad_ring, grads, dtype, source)
                    pl.set_validshape(value, place.shape)
                    pl.mul(value, read(row_ring, terms, dtype, place, value), total)
                    pl.sum(part_column, value, tmp, dim=0)
                    pl.add(dot, dot, part)
                    if is_only_use:
                        pl.mul(total, total, weight)
                        write(out_ring, row_grads, dtype, place, total)
            element = pl.make_tuple(offsets=[0, choice], shape=[1, 1])
            write(dot_ring, weight_grads, pl.DT_FP32, element, dot)

        # The index of `permute` leaves no row for this loop, whose search for the uses is slow.
        first_row, end_row = my_share(tiling.rows)
        for other in pl.range(first_row, end_row):
            count = pl.getval(counts, other)
            for col in pl.range(0, 0 if count == 1 else width, WIDTH):
                target = segment(other, col, width)
                clear(total, target.shape)
                for use in pl.range(0, choices if count > 0 else 0):
                    if read_index(row_of, use) == other:
                        term = segment(use // tiling.top_k, col, width)
                        factor = pl.getval(factors, use)
                        add_weighted(total, grad_ring, grads, dtype, term, factor, value)
                write(out_ring, row_grads, dtype, target, total)
