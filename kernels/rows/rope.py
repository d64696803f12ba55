"""Rotary position embedding: out = x * cos + cat(-x_high, x_low) * sin, by halves of each row."""

import pypto_ops.language as pl
from pypto_ops.kernels.common.chunks import load, make_scratch, round_to, take, widen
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
WHOLE_CELLS = 10


class RopeKey:
    Width = TilingKeyField(bits=3, values=WIDTHS)
    # 1: the transposed map, which carries a gradient back. Each half takes the other's sines.
    Transposed = TilingKeyField(bits=1, values=[0, 1])
    # 1: each half is exactly `Width` wide, and a row is transferred whole. Halves are short runs of
    # bytes, which memory serves slowly.
    Whole = TilingKeyField(bits=1, values=[0, 1])


def multiply(out, half, half_dtype, table, dtype, place, scratch):
    factors = read_chunk(table, dtype, place, out)
    pl.mul(out, widen(half, half_dtype, scratch), factors)


def rotate_by_halves(
    x, cos, sin, out, x_dtype, cos_dtype, sin_dtype, dtype, tiling, width, transposed
):
    shape = chunk_shape(width, CELLS, 0)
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
            band = locate_band(tiling, width, index)
            for col in pl.range(0, half, width):
                cols = pl.min(width, half - col)
                low = place_in(band, col, cols)
                high = place_in(band, half + col, cols)
                pl.set_validshape(t0, low.shape)
                x_low = load(lows.ring, lows.tensor, low)
                x_high = load(highs.ring, highs.tensor, high)

                multiply(cos_term, x_low, x_dtype, cosines, cos_dtype, low, t0)
                if transposed:
                    multiply(sin_term, x_high, x_dtype, sines, sin_dtype, high, t0)
                    pl.add(cos_term, cos_term, sin_term)
                else:
                    multiply(sin_term, x_high, x_dtype, sines, sin_dtype, low, t0)
                    pl.sub(cos_term, cos_term, sin_term)
                write_chunk(result, dtype, low, cos_term)

                multiply(cos_term, x_high, x_dtype, cosines, cos_dtype, high, t0)
                if transposed:
                    multiply(sin_term, x_low, x_dtype, sines, sin_dtype, low, t0)
                    pl.sub(cos_term, cos_term, sin_term)
                else:
                    multiply(sin_term, x_low, x_dtype, sines, sin_dtype, high, t0)
                    pl.add(cos_term, cos_term, sin_term)
                write_chunk(result, dtype, high, cos_term)


def half_of(tile, number, place):
    width = place.shape[1]
    half = tile[0 : place.shape[0], number * width : (number + 1) * width]
    pl.set_validshape(half, place.shape)
    return half


def multiply_halves(out, x, x_dtype, table, table_dtype, scratch):
    pl.mul(out, widen(x, x_dtype, scratch), widen(table, table_dtype, out))


def rotate_half(rows, number, x_dtype, cos_dtype, sin_dtype, dtype, place, transposed, work):
    """Fills one half of `rows.out`."""
    x = half_of(rows.x, number, place)
    other = half_of(rows.x, 1 - number, place)
    cosines = half_of(rows.cos, number, place)
    sines = half_of(rows.sin, 1 - number if transposed else number, place)
    out = half_of(rows.out, number, place)
    multiply_halves(work.cos_term, x, x_dtype, cosines, cos_dtype, work.scratch)
    multiply_halves(work.sin_term, other, x_dtype, sines, sin_dtype, work.scratch)
    if number == transposed:
        pl.sub(work.cos_term, work.cos_term, work.sin_term)
    else:
        pl.add(work.cos_term, work.cos_term, work.sin_term)
    round_to(out, dtype, work.cos_term)


def rotate_whole_rows(
    x, cos, sin, out, x_dtype, cos_dtype, sin_dtype, dtype, tiling, width, transposed
):
    shape = chunk_shape(2 * width, WHOLE_CELLS, 0)
    xs = open_input(x, x_dtype, tiling, 0, shape)
    cosines = open_input(cos, cos_dtype, tiling, 1, shape)
    sines = open_input(sin, sin_dtype, tiling, 2, shape)
    result = open_output(out, dtype, tiling, shape)
    cos_term = make_scratch([shape[0], width])
    sin_term = make_scratch([shape[0], width])
    t0 = make_scratch([shape[0], width])
    work = pl.make_tuple(cos_term=cos_term, sin_term=sin_term, scratch=t0)

    with pl.section_vector():
        first, end = my_bands(tiling)
        for index in pl.range(first, end):
            band = locate_band(tiling, 2 * width, index)
            whole = place_in(band, 0, 2 * width)
            half = place_in(band, 0, width)
            x_rows = load(xs.ring, xs.tensor, whole)
            cos_rows = load(cosines.ring, cosines.tensor, whole)
            sin_rows = load(sines.ring, sines.tensor, whole)
            rows = pl.make_tuple(x=x_rows, cos=cos_rows, sin=sin_rows, out=take(result.ring, whole))
            pl.set_validshape(cos_term, half.shape)
            pl.set_validshape(sin_term, half.shape)
            pl.set_validshape(t0, half.shape)
            rotate_half(rows, 0, x_dtype, cos_dtype, sin_dtype, dtype, half, transposed, work)
            rotate_half(rows, 1, x_dtype, cos_dtype, sin_dtype, dtype, half, transposed, work)
            pl.store(result.tensor, rows.out, whole.offsets)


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
    if Whole:
        rotate_whole_rows(
            x, cos, sin, out, x_dtype, cos_dtype, sin_dtype, dtype, tiling, Width, Transposed
        )
    else:
        rotate_by_halves(
            x, cos, sin, out, x_dtype, cos_dtype, sin_dtype, dtype, tiling, Width, Transposed
        )
