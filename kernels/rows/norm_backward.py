"""The gradients of `norm`. It recomputes the row statistics, so the forward pass saves none.

With n the normalized x, and g = grad * weight:

    out = (g - mean(g) - n * mean(g * n)) * rstd + extra

Only `Centered` has the term mean(g). There n sums to zero, so an estimate of mean(g) can be taken
off g before the product, and a large mean does not cancel. The weight's gradient is the sum of
`grad * n` over all rows. Each band stores its partial sum in one row of `parts`, for `sum_rows`.
"""

import pypto_ops.language as pl
from pypto_ops.kernels.common.chunks import make_ring, make_scratch
from pypto_ops.kernels.rows.normalize import (
    compute_stats,
    make_mean,
    normalize,
    open_vector,
    read_vector,
    reset_mean,
    subtract,
)
from pypto_ops.kernels.rows.row_stats import (
    accumulate_sum,
    accumulate_sums,
    finish_mean,
    make_statistic,
    reset,
)
from pypto_ops.kernels.tiling.rowwise import (
    WIDTHS,
    RowTiling,
    chunk_shape,
    count_bands,
    fetch_chunk,
    input_tensor,
    locate_band,
    my_bands,
    open_input,
    open_output,
    read_chunk,
    segment,
    write_chunk,
)
from pypto_ops.runtime.tilingkey import TilingKeyField

CELLS = 9
LINES = 5


class BackwardKey:
    Width = TilingKeyField(bits=3, values=WIDTHS)
    Streamed = TilingKeyField(bits=1, values=[0, 1])
    HasWeight = TilingKeyField(bits=1, values=[0, 1])
    Centered = TilingKeyField(bits=1, values=[0, 1])
    HasExtra = TilingKeyField(bits=1, values=[0, 1])
    HasParts = TilingKeyField(bits=1, values=[0, 1])


def store_partial_sum(parts, ring, index, col, band, products, tmp):
    cols = pl.min(band.width, band.cols - col)
    part = ring.next()
    pl.set_validshape(part, [1, cols])
    pl.sum(part, products, tmp, dim=1)
    pl.store(parts, part, [index, col])


def estimate_mean(estimate, chunk, place):
    """Uses only a row's first segment, which spares a streamed band another pass."""
    pl.sum(estimate.column, chunk, estimate.tmp, dim=0)
    pl.div(estimate.line, estimate.line, place.shape[1] * 1.0)


@pl.jit(tiling_key=BackwardKey, datatype={"x": "dtype", "weight": "weight_dtype"})
def norm_backward(
    grad: pl.Ptr[pl.DT_UINT8],
    x: pl.Ptr[pl.DT_UINT8],
    extra: pl.Ptr[pl.DT_UINT8],
    weight: pl.Ptr[pl.DT_UINT8],
    out: pl.Ptr[pl.DT_UINT8],
    parts: pl.Ptr[pl.DT_FP32],
    eps: pl.DT_FP32,
    adds_one: pl.DT_INT64,
    tiling: RowTiling,
):
    shape = chunk_shape(Width, CELLS, LINES)
    grads = open_input(grad, dtype, tiling, 0, shape)
    xs = open_input(x, dtype, tiling, 1, shape)
    extras = pl.make_tuple(tensor=input_tensor(extra, dtype, tiling, 2), ring=grads.ring)
    result = open_output(out, dtype, tiling, shape)
    weights = open_vector(weight, weight_dtype, tiling, shape, adds_one)
    part_ring = make_ring([1, Width], pl.DT_FP32)
    bands = count_bands(tiling)
    all_parts = pl.make_tensor(parts, [bands, tiling.cols], [tiling.cols, 1])
    normed = make_scratch(shape)
    g = make_scratch(shape)
    t0 = make_scratch(shape)
    mean = make_mean(shape, Streamed)
    rstd = make_statistic(shape, Streamed)
    mean_g = make_mean(shape, Streamed)
    mean_gn = make_statistic(shape, Streamed)

    with pl.section_vector():
        first, end = my_bands(tiling)
        for index in pl.range(first, end):
            band = locate_band(tiling, Width, index)
            is_loaded = index > first and not Streamed
            resident = compute_stats(
                normed, xs, dtype, band, mean, rstd, eps, Centered, Streamed, t0
            )

            if Centered:
                reset_mean(mean_g, band)
            reset(mean_gn, band)
            for col in pl.range(0, tiling.cols, Width):
                place = segment(band, col)
                normalize(normed, resident, xs, dtype, place, mean, rstd, Centered, Streamed)
                fetch_chunk(g, grads, dtype, place)
                pl.set_validshape(t0, place.shape)
                if HasParts:
                    pl.mul(t0, g, normed)
                    store_partial_sum(all_parts, part_ring, index, col, band, t0, rstd.tmp)
                if HasWeight:
                    line = read_vector(weights, weight_dtype, col, is_loaded)
                    pl.expand_mul(g, g, line, dim=1)
                if Centered:
                    if not Streamed or col == 0:
                        estimate_mean(mean_g.estimate, g, place)
                    subtract(g, g, mean_g.estimate)
                    pl.mul(t0, g, normed)
                    accumulate_sums(mean_g.correction, g, mean_gn, t0, col)
                else:
                    pl.mul(t0, g, normed)
                    accumulate_sum(mean_gn, t0, col)
            if Centered:
                finish_mean(mean_g.correction, band)
            finish_mean(mean_gn, band)

            for col in pl.range(0, tiling.cols, Width):
                place = segment(band, col)
                if Streamed:
                    normalize(normed, resident, xs, dtype, place, mean, rstd, Centered, Streamed)
                    fetch_chunk(g, grads, dtype, place)
                    if HasWeight:
                        line = read_vector(weights, weight_dtype, col, False)
                        pl.expand_mul(g, g, line, dim=1)
                    if Centered:
                        subtract(g, g, mean_g.estimate)
                if Centered:
                    subtract(g, g, mean_g.correction)
                pl.expand_mul(normed, normed, mean_gn.column, dim=0)
                pl.sub(g, g, normed)
                pl.expand_mul(g, g, rstd.column, dim=0)
                if HasExtra:
                    pl.add(g, g, read_chunk(extras, dtype, place, t0))
                write_chunk(result, dtype, place, g)
