"""Rotary position embedding by neighbouring pairs: out = x * cos + turn(x) * sin.

No tile op swaps neighbours at the speed of memory, so that one step is a vector function.
"""

import pypto_ops.language as pl
from pypto_ops.kernels.common.chunks import fetch, load, make_scratch, widen
from pypto_ops.kernels.tiling.rowwise import (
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

CELLS = 11
WIDTH = 128  # two registers of fp32


class InterleavedKey:
    # 1: the transposed map, which carries a gradient back: out = x * cos - turn(x * sin).
    Transposed = TilingKeyField(bits=1, values=[0, 1])


@pl.vector_function
def turn(out, pairs, rows):
    """Each pair (a, b) becomes (-b, a)."""
    lanes = vf.create_mask(pattern=pl.MaskPattern.ALL, dtype=pl.DT_FP32)
    for row in pl.range(0, rows):
        even, odd = vf.load_align(pairs, row * WIDTH, dist=pl.LoadDist.DINTLV_B32)
        negated = vf.neg(odd, lanes)
        vf.store_align(out + row * WIDTH, negated, even, lanes, dist=pl.StoreDist.INTLV_B32)


@pl.jit(
    tiling_key=InterleavedKey,
    datatype={"x": "x_dtype", "cos": "cos_dtype", "sin": "sin_dtype", "out": "dtype"},
)
def interleaved_rope(
    x: pl.Ptr[pl.DT_UINT8],
    cos: pl.Ptr[pl.DT_UINT8],
    sin: pl.Ptr[pl.DT_UINT8],
    out: pl.Ptr[pl.DT_UINT8],
    tiling: RowTiling,
):
    shape = chunk_shape(WIDTH, CELLS, 0)
    xs = open_input(x, x_dtype, tiling, 0, shape)
    cosines = open_input(cos, cos_dtype, tiling, 1, shape)
    sines = open_input(sin, sin_dtype, tiling, 2, shape)
    result = open_output(out, dtype, tiling, shape)
    value = make_scratch(shape)
    turned = make_scratch(shape)
    t0 = make_scratch(shape)

    with pl.section_vector():
        first, end = my_bands(tiling)
        for index in pl.range(first, end):
            band = locate_band(tiling, WIDTH, index)
            for col in pl.range(0, tiling.cols, WIDTH):
                place = segment(band, col)
                pl.set_validshape(turned, place.shape)
                pl.set_validshape(t0, place.shape)
                fetch(value, xs.ring, xs.tensor, x_dtype, place)
                sin_chunk = load(sines.ring, sines.tensor, place)
                cos_chunk = load(cosines.ring, cosines.tensor, place)
                if Transposed:
                    pl.mul(t0, value, widen(sin_chunk, sin_dtype, t0))
                    turn(turned, t0, band.rows)
                    pl.mul(value, value, widen(cos_chunk, cos_dtype, t0))
                    pl.sub(value, value, turned)
                else:
                    turn(turned, value, band.rows)
                    pl.mul(turned, turned, widen(sin_chunk, sin_dtype, t0))
                    pl.mul(value, value, widen(cos_chunk, cos_dtype, t0))
                    pl.add(value, value, turned)
                write_chunk(result, dtype, place, value)
