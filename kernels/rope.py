"""Rotary position embedding: out = x * cos + cat(-x_high, x_low) * sin, by halves of each row."""

import pypto_ops.language as pl
from pypto_ops.kernels import rowwise
from pypto_ops.runtime.tilingkey import TilingKeyField

CELLS = 12


class RopeKey(rowwise.RowKey):
    # 1: the transposed map, which carries a gradient back. Each half takes the other's sines.
    Transposed = TilingKeyField(bits=1, values=[0, 1])


def multiply(out, half, table, dtype, place):
    pl.mul(out, half, rowwise.read(table, dtype, place, out))


@pl.jit(
    tiling_key=RopeKey,
    datatype={"x": "x_dtype", "cos": "cos_dtype", "sin": "sin_dtype", "out": "dtype"},
)
def rope(
    x: pl.Ptr[pl.DT_UINT8],
    cos: pl.Ptr[pl.DT_UINT8],
    sin: pl.Ptr[pl.DT_UINT8],
    out: pl.Ptr[pl.DT_UINT8],
    tiling: rowwise.RowTiling,
):
    shape = rowwise.chunk_shape(Width, CELLS, 0)
    xs = rowwise.open_input(x, x_dtype, tiling, 0, shape, 0)
    cosines = rowwise.open_input(cos, cos_dtype, tiling, 1, shape, 2)
    sines = rowwise.open_input(sin, sin_dtype, tiling, 2, shape, 4)
    result = rowwise.open_output(out, dtype, tiling, shape, 6)
    x_low = rowwise.make_scratch(shape, 8)
    x_high = rowwise.make_scratch(shape, 9)
    straight = rowwise.make_scratch(shape, 10)
    crossed = rowwise.make_scratch(shape, 11)

    with pl.section_vector():
        half = tiling.cols // 2
        first, end = rowwise.my_bands(tiling)
        for index in pl.range(first, end):
            band = rowwise.locate(tiling, Width, index)
            for col in pl.range(0, half, Width):
                cols = pl.min(Width, half - col)
                low = rowwise.place_in(band, col, cols)
                high = rowwise.place_in(band, half + col, cols)
                rowwise.fetch(x_low, xs, x_dtype, low)
                rowwise.fetch(x_high, xs, x_dtype, high)

                multiply(straight, x_low, cosines, cos_dtype, low)
                if Transposed:
                    multiply(crossed, x_high, sines, sin_dtype, high)
                    pl.add(straight, straight, crossed)
                else:
                    multiply(crossed, x_high, sines, sin_dtype, low)
                    pl.sub(straight, straight, crossed)
                rowwise.write(result, dtype, low, straight)

                multiply(straight, x_high, cosines, cos_dtype, high)
                if Transposed:
                    multiply(crossed, x_low, sines, sin_dtype, low)
                    pl.sub(straight, straight, crossed)
                else:
                    multiply(crossed, x_low, sines, sin_dtype, high)
                    pl.add(straight, straight, crossed)
                rowwise.write(result, dtype, high, straight)
