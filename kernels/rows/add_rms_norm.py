"""total = x + residual, and out = total / sqrt(mean(total^2) + eps) * weight, along each row."""

import pypto_ops.language as pl
from pypto_ops.kernels.common.chunks import make_scratch, narrow
from pypto_ops.kernels.rows.normalize import accumulate_squares, open_vector, read_vector
from pypto_ops.kernels.rows.row_stats import add_eps_and_rsqrt, finish_mean, make_statistic, reset
from pypto_ops.kernels.tiling.rowwise import (
    WIDE,
    WIDTHS,
    RowTiling,
    chunk_shape,
    locate_band,
    my_bands,
    open_input,
    open_output,
    read_chunk,
    segment,
    write_chunk,
)
from pypto_ops.runtime.tilingkey import TilingKeyField

CELLS = 10
LINES = 3


class AddNormKey:
    Width = TilingKeyField(bits=4, values=[*WIDTHS, WIDE])
    Streamed = TilingKeyField(bits=1, values=[0, 1])
    HasWeight = TilingKeyField(bits=1, values=[0, 1])


def round_through(ring, dtype, place, value):
    """Rounds `value` to `dtype`, as a separate add would. Returns it in that dtype too."""
    rounded = narrow(ring, dtype, place, value)
    if dtype != pl.DT_FP32:
        pl.cast(value, rounded, mode=pl.RoundMode.CAST_NONE)
    return rounded


def add_chunks(value, xs, x_dtype, residuals, residual_dtype, place, scratch):
    left = read_chunk(xs, x_dtype, place, value)
    pl.add(value, left, read_chunk(residuals, residual_dtype, place, scratch))


@pl.jit(
    tiling_key=AddNormKey,
    datatype={
        "x": "x_dtype",
        "residual": "residual_dtype",
        "weight": "weight_dtype",
        "out": "dtype",
    },
)
def add_rms_norm(
    x: pl.Ptr[pl.DT_UINT8],
    residual: pl.Ptr[pl.DT_UINT8],
    weight: pl.Ptr[pl.DT_UINT8],
    out: pl.Ptr[pl.DT_UINT8],
    total: pl.Ptr[pl.DT_UINT8],
    eps: pl.DT_FP32,
    tiling: RowTiling,
):
    shape = chunk_shape(Width, CELLS, LINES)
    xs = open_input(x, x_dtype, tiling, 0, shape)
    residuals = open_input(residual, residual_dtype, tiling, 1, shape)
    result = open_output(out, dtype, tiling, shape)
    totals = open_output(total, dtype, tiling, shape)
    weights = open_vector(weight, weight_dtype, tiling, shape)
    value = make_scratch(shape)
    t0 = make_scratch(shape)
    rstd = make_statistic(shape, Streamed)

    with pl.section_vector():
        first, end = my_bands(tiling)
        for index in pl.range(first, end):
            band = locate_band(tiling, Width, index)
            reset(rstd, band)
            for col in pl.range(0, tiling.cols, Width):
                place = segment(band, col)
                add_chunks(value, xs, x_dtype, residuals, residual_dtype, place, t0)
                rounded = round_through(totals.ring, dtype, place, value)
                pl.store(totals.tensor, rounded, place.offsets)
                accumulate_squares(rstd, value, place, col, t0)
            finish_mean(rstd, band)
            add_eps_and_rsqrt(rstd, eps)

            for col in pl.range(0, tiling.cols, Width):
                place = segment(band, col)
                if Streamed:
                    # Adds again, since no mutex would make a load of `total` wait for its store.
                    add_chunks(value, xs, x_dtype, residuals, residual_dtype, place, t0)
                    round_through(totals.ring, dtype, place, value)
                if HasWeight:
                    line = read_vector(weights, weight_dtype, col, index > first and not Streamed)
                pl.expand_mul(value, value, rstd.column, dim=0)
                if HasWeight:
                    pl.expand_mul(value, value, line, dim=1)
                write_chunk(result, dtype, place, value)
