"""Rotary position embedding: out = x * cos + cat(-x_high, x_low) * sin, by halves of each row."""

import pypto_ops.language as pl
from pypto_ops.kernels.common.chunks import load, make_scratch, widen
from pypto_ops.kernels.tiling.rowwise import (
    WIDTHS,
    RowTiling,
    chunk_shape,
    locate_band,
    my_bands,
    open_input,
    open_output,
    place_in,
    read_chunk,
    write_chunk,
)
from pypto_ops.runtime.tilingkey import TilingKeyField

CELLS = 13


class RopeKey:
    Width = TilingKeyField(bits=3, values=WIDTHS)
    # 1: the transposed map, which carries a gradient back. Each half takes the other's sines.
    Transposed = TilingKeyField(bits=1, values=[0, 1])


def multiply(out, half, half_dtype, table, dtype, place, scratch):
    factors = read_chunk(table, dtype, place, out)
    pl.mul(out, widen(half, half_dtype, scratch), factors)


@pl.jit(
    tiling_key=RopeKey,
    datatype={"x": "x_dtype", "cos": "cos_dtype", "sin": "sin_dtype", "out": "dtype"},
)
def rope(
    x: pl.Ptr[pl.DT_UINT8],
    cos: pl.Ptr[pl.DT_UINT8],
    sin: pl.Ptr[pl.DT_UINT8],
    out: pl.Ptr[pl.DT_UINT8],
    tiling: RowTiling,
):
    shape = chunk_shape(Width, CELLS, 0)
    lows = open_input(x, x_dtype, tiling, 0, shape)
    highs = open_input(x, x_dtype, tiling, 0, shape)
    cosines = open_input(cos, cos_dtype, tiling, 1, shape)
    sines = open_input(sin, sin_dtype, tiling, 2, shape)
    result = open_output(out, dtype, tiling, shape)
    cos_term = make_scratch(shape)
    sin_term = make_scratch(shape)
    t0 = make_scratch(shape)

    with pl.section_vector():
        half = tiling.cols // 2
        first, end = my_bands(tiling)
        for index in pl.range(first, end):
            band = locate_band(tiling, Width, index)
            for col in pl.range(0, half, Width):
                cols = pl.min(Width, half - col)
                low = place_in(band, col, cols)
                high = place_in(band, half + col, cols)
                pl.set_validshape(t0, low.shape)
                x_low = load(lows.ring, lows.tensor, low)
                x_high = load(highs.ring, highs.tensor, high)

                multiply(cos_term, x_low, x_dtype, cosines, cos_dtype, low, t0)
                if Transposed:
                    multiply(sin_term, x_high, x_dtype, sines, sin_dtype, high, t0)
                    pl.add(cos_term, cos_term, sin_term)
                else:
                    multiply(sin_term, x_high, x_dtype, sines, sin_dtype, low, t0)
                    pl.sub(cos_term, cos_term, sin_term)
                write_chunk(result, dtype, low, cos_term)

                multiply(cos_term, x_high, x_dtype, cosines, cos_dtype, high, t0)
                if Transposed:
                    multiply(sin_term, x_low, x_dtype, sines, sin_dtype, low, t0)
                    pl.sub(cos_term, cos_term, sin_term)
                else:
                    multiply(sin_term, x_low, x_dtype, sines, sin_dtype, high, t0)
                    pl.add(cos_term, cos_term, sin_term)
                write_chunk(result, dtype, high, cos_term)
