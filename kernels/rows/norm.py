"""out = (x - mean) / sqrt(variance + eps) * weight + bias, along each row.

Without `Centered` the mean is taken to be zero, which makes this RMSNorm.
"""

import pypto_ops.language as pl
from pypto_ops.kernels.common.chunks import make_scratch
from pypto_ops.kernels.rows.normalize import (
    compute_stats,
    make_mean,
    normalize,
    open_vector,
    read_vector,
)
from pypto_ops.kernels.rows.row_stats import make_statistic
from pypto_ops.kernels.tiling.rowwise import (
    WIDE,
    WIDTHS,
    RowTiling,
    chunk_shape,
    locate_band,
    my_bands,
    open_input,
    open_output,
    segment,
    write_chunk,
)
from pypto_ops.runtime.tilingkey import TilingKeyField

CELLS = 6
LINES = 6


class NormKey:
    Width = TilingKeyField(bits=4, values=[*WIDTHS, WIDE])
    Streamed = TilingKeyField(bits=1, values=[0, 1])
    HasWeight = TilingKeyField(bits=1, values=[0, 1])
    Centered = TilingKeyField(bits=1, values=[0, 1])
    HasBias = TilingKeyField(bits=1, values=[0, 1])


@pl.jit(tiling_key=NormKey, datatype={"x": "dtype", "weight": "weight_dtype", "bias": "bias_dtype"})
def norm(
    x: pl.Ptr[pl.DT_UINT8],
    weight: pl.Ptr[pl.DT_UINT8],
    bias: pl.Ptr[pl.DT_UINT8],
    out: pl.Ptr[pl.DT_UINT8],
    eps: pl.DT_FP32,
    adds_one: pl.DT_INT64,
    tiling: RowTiling,
):
    shape = chunk_shape(Width, CELLS, LINES)
    xs = open_input(x, dtype, tiling, 0, shape)
    result = open_output(out, dtype, tiling, shape)
    weights = open_vector(weight, weight_dtype, tiling, shape, adds_one)
    biases = open_vector(bias, bias_dtype, tiling, shape)
    value = make_scratch(shape)
    t0 = make_scratch(shape)
    mean = make_mean(shape, Streamed)
    rstd = make_statistic(shape, Streamed)

    with pl.section_vector():
        first, end = my_bands(tiling)
        for index in pl.range(first, end):
            band = locate_band(tiling, Width, index)
            is_loaded = index > first and not Streamed
            resident = compute_stats(
                value, xs, dtype, band, mean, rstd, eps, Centered, Streamed, t0
            )
            for col in pl.range(0, tiling.cols, Width):
                place = segment(band, col)
                if HasWeight:
                    weight_line = read_vector(weights, weight_dtype, col, is_loaded)
                if HasBias:
                    bias_line = read_vector(biases, bias_dtype, col, is_loaded)
                normalize(value, resident, xs, dtype, place, mean, rstd, Centered, Streamed)
                if HasWeight:
                    pl.expand_mul(value, value, weight_line, dim=1)
                if HasBias:
                    pl.col_expand_add(value, value, bias_line)
                write_chunk(result, dtype, place, value)
