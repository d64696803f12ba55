"""The gradients of `norm`, which measures its rows again so that it need not store anything.

With n the normalized x, and g = grad * weight:

    out = (g - mean(g) - n * mean(g * n)) * scale + extra

`mean(g)` belongs to `Centered` alone. There n sums to zero, so g can lose its pivot before the
product, and a large mean of g does not cancel. The weight's gradient is the sum of `grad * n` over
all rows: each band's part of it goes to one row of `parts`, for `sum_rows` to add up.
"""

import pypto_ops.language as pl
from pypto_ops.kernels.common.chunks import make_ring
from pypto_ops.kernels.rows.normalize import (
    line_at,
    make_mean,
    measure,
    normalize,
    open_vector,
    reset_mean,
    subtract,
)
from pypto_ops.kernels.rows.row_stats import (
    add_up,
    add_up_both,
    make_statistic,
    publish_mean,
    reset,
)
from pypto_ops.kernels.tiling.rowwise import (
    WIDTHS,
    RowTiling,
    chunk_shape,
    count_bands,
    fetch_chunk,
    input_tensor,
    line_address,
    locate_band,
    make_cell,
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


def store_part(parts, ring, index, col, band, products, unused):
    cols = pl.min(band.width, band.cols - col)
    part = ring.next()
    pl.set_validshape(part, [1, cols])
    pl.sum(part, products, unused, dim=1)
    pl.store(parts, part, [index, col])


def find_pivot(pivot, chunk, place):
    """The mean of a row's first segment, which spares a streamed band another pass."""
    pl.sum(pivot.column, chunk, pivot.unused, dim=0)
    pl.div(pivot.line, pivot.line, place.shape[1] * 1.0)


@pl.jit(tiling_key=BackwardKey, datatype={"x": "dtype", "weight": "weight_dtype"})
def norm_backward(
    grad: pl.Ptr[pl.DT_UINT8],
    x: pl.Ptr[pl.DT_UINT8],
    extra: pl.Ptr[pl.DT_UINT8],
    weight: pl.Ptr[pl.DT_UINT8],
    out: pl.Ptr[pl.DT_UINT8],
    parts: pl.Ptr[pl.DT_FP32],
    eps: pl.DT_FP32,
    tiling: RowTiling,
):
    shape = chunk_shape(Width, CELLS, LINES)
    grads = open_input(grad, dtype, tiling, 0, shape, 0)
    xs = open_input(x, dtype, tiling, 1, shape, 2)
    extras = pl.make_tuple(tensor=input_tensor(extra, dtype, tiling, 2), ring=grads.ring)
    result = open_output(out, dtype, tiling, shape, 4)
    weights = open_vector(weight, weight_dtype, tiling, shape, CELLS, 0)
    part_ring = make_ring([1, Width], pl.DT_FP32, line_address(shape, CELLS, 3), CELLS + 3)
    bands = count_bands(tiling)
    all_parts = pl.make_tensor(parts, [bands, tiling.cols], [tiling.cols, 1])
    normed = make_cell(shape, 6)
    slope = make_cell(shape, 7)
    t0 = make_cell(shape, 8)
    mean = make_mean(shape, Streamed, 0)
    scale = make_statistic(shape, Streamed, 2)
    mean_slope = make_mean(shape, Streamed, 3)
    mean_product = make_statistic(shape, Streamed, 5)

    with pl.section_vector():
        first, end = my_bands(tiling)
        for index in pl.range(first, end):
            band = locate_band(tiling, Width, index)
            is_held = index > first and not Streamed
            held = measure(normed, xs, dtype, band, mean, scale, eps, Centered, Streamed, t0)

            if Centered:
                reset_mean(mean_slope, band)
            reset(mean_product, band, 0.0)
            for col in pl.range(0, tiling.cols, Width):
                place = segment(band, col)
                normalize(normed, held, xs, dtype, place, mean, scale, Centered, Streamed)
                fetch_chunk(slope, grads, dtype, place)
                pl.set_validshape(t0, place.shape)
                if HasParts:
                    pl.mul(t0, slope, normed)
                    store_part(all_parts, part_ring, index, col, band, t0, scale.unused)
                if HasWeight:
                    line = line_at(weights, weight_dtype, col, is_held)
                    pl.expand_mul(slope, slope, line, dim=1)
                if Centered:
                    if not Streamed or col == 0:
                        find_pivot(mean_slope.pivot, slope, place)
                    subtract(slope, slope, mean_slope.pivot)
                    pl.mul(t0, slope, normed)
                    add_up_both(mean_slope.rest, slope, mean_product, t0, col)
                else:
                    pl.mul(t0, slope, normed)
                    add_up(mean_product, t0, col)
            if Centered:
                publish_mean(mean_slope.rest, band)
            publish_mean(mean_product, band)

            for col in pl.range(0, tiling.cols, Width):
                place = segment(band, col)
                if Streamed:
                    normalize(normed, held, xs, dtype, place, mean, scale, Centered, Streamed)
                    fetch_chunk(slope, grads, dtype, place)
                    if HasWeight:
                        line = line_at(weights, weight_dtype, col, False)
                        pl.expand_mul(slope, slope, line, dim=1)
                    if Centered:
                        subtract(slope, slope, mean_slope.pivot)
                if Centered:
                    subtract(slope, slope, mean_slope.rest)
                pl.expand_mul(normed, normed, mean_product.column, dim=0)
                pl.sub(slope, slope, normed)
                pl.expand_mul(slope, slope, scale.column, dim=0)
                if HasExtra:
                    pl.add(slope, slope, read_chunk(extras, dtype, place, t0))
                write_chunk(result, dtype, place, slope)
