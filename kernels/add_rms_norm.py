"""total = x + residual, and out = total / sqrt(mean(total^2) + eps) * weight, along each row."""

import pypto_ops.language as pl
from pypto_ops.kernels import chunks, norms, rowwise, statistics

CELLS = 10
LINES = 3


def round_through(ring, dtype, place, value):
    """Rounds `value` to `dtype`, as a separate add would. Returns it in that dtype too."""
    rounded = chunks.narrow(ring, dtype, place, value)
    if dtype != pl.DT_FP32:
        pl.cast(value, rounded, mode=pl.RoundMode.CAST_NONE)
    return rounded


def add_chunks(value, xs, x_dtype, residuals, residual_dtype, place, scratch):
    left = rowwise.read(xs, x_dtype, place, value)
    pl.add(value, left, rowwise.read(residuals, residual_dtype, place, scratch))


@pl.jit(
    tiling_key=norms.WeightedKey,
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
    tiling: rowwise.RowTiling,
):
    shape = rowwise.chunk_shape(Width, CELLS, LINES)
    xs = rowwise.open_input(x, x_dtype, tiling, 0, shape, 0)
    residuals = rowwise.open_input(residual, residual_dtype, tiling, 1, shape, 2)
    result = rowwise.open_output(out, dtype, tiling, shape, 4)
    totals = rowwise.open_output(total, dtype, tiling, shape, 6)
    weights = norms.open_vector(weight, weight_dtype, tiling, shape, CELLS, 0)
    value = rowwise.make_scratch(shape, 8)
    t0 = rowwise.make_scratch(shape, 9)
    scale = statistics.make_statistic(shape, 0)

    with pl.section_vector():
        first, end = rowwise.my_bands(tiling)
        for index in pl.range(first, end):
            band = rowwise.locate(tiling, Width, index)
            statistics.start(scale, band, 0.0)
            for col in pl.range(0, tiling.cols, Width):
                place = rowwise.segment(band, col)
                add_chunks(value, xs, x_dtype, residuals, residual_dtype, place, t0)
                rounded = round_through(totals.ring, dtype, place, value)
                pl.store(totals.tensor, rounded, place.offsets)
                norms.add_squares(scale, value, place, t0)
            statistics.publish_inverse_root(scale, band, eps)

            for col in pl.range(0, tiling.cols, Width):
                place = rowwise.segment(band, col)
                if Streamed:
                    # Added again: no mutex would make a load wait for the store of the total.
                    add_chunks(value, xs, x_dtype, residuals, residual_dtype, place, t0)
                    round_through(totals.ring, dtype, place, value)
                pl.expand_mul(value, value, scale.column, dim=0)
                if HasWeight:
                    line = norms.line_at(weights, weight_dtype, col, index > first and not Streamed)
                    pl.expand_mul(value, value, line, dim=1)
                rowwise.write(result, dtype, place, value)
