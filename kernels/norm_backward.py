"""The gradients of `norm`, which measures its rows again so that it need not store anything.

With n the normalized x, and g = grad * weight:

    out = (g - mean(g) - n * mean(g * n)) * scale + extra

`mean(g)` belongs to `Centered` alone. The weight's gradient is the sum of `grad * n` over all rows:
each band's part of it goes to one row of `parts`, for `sum_rows` to add up.
"""

import pypto_ops.language as pl
from pypto_ops.kernels import chunks, norms, rowwise, statistics
from pypto_ops.runtime.tilingkey import TilingKeyField

CELLS = 9
LINES = 5


class BackwardKey(norms.WeightedKey):
    Centered = TilingKeyField(bits=1, values=[0, 1])
    HasExtra = TilingKeyField(bits=1, values=[0, 1])
    HasParts = TilingKeyField(bits=1, values=[0, 1])


def store_part(parts, ring, index, col, band, products, unused):
    cols = pl.min(band.width, band.cols - col)
    part = ring.next()
    pl.set_validshape(part, [1, cols])
    pl.sum(part, products, unused, dim=1)
    pl.store(parts, part, [index, col])


@pl.jit(tiling_key=BackwardKey, datatype={"x": "dtype", "weight": "weight_dtype"})
def norm_backward(
    grad: pl.Ptr[pl.DT_UINT8],
    x: pl.Ptr[pl.DT_UINT8],
    extra: pl.Ptr[pl.DT_UINT8],
    weight: pl.Ptr[pl.DT_UINT8],
    out: pl.Ptr[pl.DT_UINT8],
    parts: pl.Ptr[pl.DT_FP32],
    eps: pl.DT_FP32,
    tiling: rowwise.RowTiling,
):
    shape = rowwise.chunk_shape(Width, CELLS, LINES)
    grads = rowwise.open_input(grad, dtype, tiling, 0, shape, 0)
    xs = rowwise.open_input(x, dtype, tiling, 1, shape, 2)
    extras = pl.make_tuple(tensor=rowwise.input_tensor(extra, dtype, tiling, 2), ring=grads.ring)
    result = rowwise.open_output(out, dtype, tiling, shape, 4)
    weights = norms.open_vector(weight, weight_dtype, tiling, shape, CELLS, 0)
    part_ring = chunks.make_ring(
        [1, Width], pl.DT_FP32, rowwise.line_address(shape, CELLS, 3), CELLS + 3
    )
    bands = rowwise.count_bands(tiling)
    all_parts = pl.make_tensor(parts, [bands, tiling.cols], [tiling.cols, 1])
    normed = rowwise.make_scratch(shape, 6)
    slope = rowwise.make_scratch(shape, 7)
    t0 = rowwise.make_scratch(shape, 8)
    mean = statistics.make_statistic(shape, 0)
    scale = statistics.make_statistic(shape, 1)
    mean_slope = statistics.make_statistic(shape, 2)
    mean_product = statistics.make_statistic(shape, 3)

    with pl.section_vector():
        first, end = rowwise.my_bands(tiling)
        for index in pl.range(first, end):
            band = rowwise.locate(tiling, Width, index)
            is_held = index > first and not Streamed
            norms.measure(normed, xs, dtype, band, mean, scale, eps, Centered, Streamed, t0)

            statistics.start(mean_slope, band, 0.0)
            statistics.start(mean_product, band, 0.0)
            for col in pl.range(0, tiling.cols, Width):
                place = rowwise.segment(band, col)
                norms.normalize(normed, xs, dtype, place, mean, scale, Centered, Streamed)
                rowwise.fetch(slope, grads, dtype, place)
                pl.set_validshape(t0, place.shape)
                if HasParts:
                    pl.mul(t0, slope, normed)
                    store_part(all_parts, part_ring, index, col, band, t0, mean.unused)
                if HasWeight:
                    line = norms.line_at(weights, weight_dtype, col, is_held)
                    pl.expand_mul(slope, slope, line, dim=1)
                if Centered:
                    statistics.add_up(mean_slope, slope)
                pl.mul(t0, slope, normed)
                statistics.add_up(mean_product, t0)
            statistics.publish_mean(mean_slope, band)
            statistics.publish_mean(mean_product, band)

            for col in pl.range(0, tiling.cols, Width):
                place = rowwise.segment(band, col)
                if Streamed:
                    norms.normalize(normed, xs, dtype, place, mean, scale, Centered, Streamed)
                    rowwise.fetch(slope, grads, dtype, place)
                    if HasWeight:
                        line = norms.line_at(weights, weight_dtype, col, False)
                        pl.expand_mul(slope, slope, line, dim=1)
                if Centered:
                    pl.expand_sub(slope, slope, mean_slope.column, dim=0)
                pl.expand_mul(normed, normed, mean_product.column, dim=0)
                pl.sub(slope, slope, normed)
                pl.expand_mul(slope, slope, scale.column, dim=0)
                if HasExtra:
                    pl.add(slope, slope, rowwise.read(extras, dtype, place, t0))
                rowwise.write(result, dtype, place, slope)
