"""out = (x - mean) / sqrt(variance + eps) * weight + bias, along each row.

Without `Centered` the mean is taken to be zero, which makes this RMSNorm.
"""

import pypto_ops.language as pl
from pypto_ops.kernels import norms, rowwise, statistics
from pypto_ops.runtime.tilingkey import TilingKeyField

CELLS = 6
LINES = 6


class NormKey(norms.WeightedKey):
    Centered = TilingKeyField(bits=1, values=[0, 1])
    HasBias = TilingKeyField(bits=1, values=[0, 1])


@pl.jit(tiling_key=NormKey, datatype={"x": "dtype", "weight": "weight_dtype", "bias": "bias_dtype"})
def norm(
    x: pl.Ptr[pl.DT_UINT8],
    weight: pl.Ptr[pl.DT_UINT8],
    bias: pl.Ptr[pl.DT_UINT8],
    out: pl.Ptr[pl.DT_UINT8],
    eps: pl.DT_FP32,
    tiling: rowwise.RowTiling,
):
    shape = rowwise.chunk_shape(Width, CELLS, LINES)
    xs = rowwise.open_input(x, dtype, tiling, 0, shape, 0)
    result = rowwise.open_output(out, dtype, tiling, shape, 2)
    weights = norms.open_vector(weight, weight_dtype, tiling, shape, CELLS, 0)
    biases = norms.open_vector(bias, bias_dtype, tiling, shape, CELLS, 3)
    value = rowwise.make_scratch(shape, 4)
    t0 = rowwise.make_scratch(shape, 5)
    mean = statistics.make_statistic(shape, 0)
    scale = statistics.make_statistic(shape, 1)

    with pl.section_vector():
        first, end = rowwise.my_bands(tiling)
        for index in pl.range(first, end):
            band = rowwise.locate(tiling, Width, index)
            is_held = index > first and not Streamed
            norms.measure(value, xs, dtype, band, mean, scale, eps, Centered, Streamed, t0)
            for col in pl.range(0, tiling.cols, Width):
                place = rowwise.segment(band, col)
                norms.normalize(value, xs, dtype, place, mean, scale, Centered, Streamed)
                if HasWeight:
                    line = norms.line_at(weights, weight_dtype, col, is_held)
                    pl.expand_mul(value, value, line, dim=1)
                if HasBias:
                    pl.col_expand_add(value, value, norms.line_at(biases, bias_dtype, col, is_held))
                rowwise.write(result, dtype, place, value)
