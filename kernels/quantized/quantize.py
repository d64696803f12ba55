"""Symmetric quantization of rows: scale = max(abs(x)) / largest, and values = round(x / scale)."""

import pypto_ops.language as pl
from pypto_ops.kernels.common.chunks import copy, make_ring, make_scratch, take
from pypto_ops.kernels.common.per_row import make_per_row, per_row
from pypto_ops.kernels.tiling.rowwise import (
    RowTiling,
    fetch_chunk,
    locate_band,
    my_bands,
    open_input,
    open_output,
    per_row_place,
    per_row_tensor,
    segment,
)
from pypto_ops.runtime.tilingkey import TilingKeyField

WIDTHS = [128, 1024, 4096]
CHUNK = 12288  # elements
LINE = CHUNK // WIDTHS[0]  # holds a value for each row of any chunk
# The last place of this number is 1, so adding it rounds to a whole number.
ROUNDER = 1.5 * 2**23


class QuantizeKey:
    Width = TilingKeyField(bits=2, values=WIDTHS)  # a chunk's columns. Longer rows are read twice.


def find_scales(scale, divisor, largest, least):
    """Turns the maxima in `scale` into scales, which are zero or else at least `least`.

    The chip divides as if a subnormal were zero, so `least` is the smallest normal number.
    """
    pl.mul(divisor, scale, 16777216.0)  # which is `least` or more, unless it is zero
    pl.minimum(divisor, divisor, least)
    pl.div(scale, scale, largest)
    pl.maximum(scale, scale, divisor)
    pl.maximum(divisor, scale, least)


def round_values(out, out_dtype, value, halves):
    if out_dtype == pl.DT_INT8:
        # The chip's way to INT8 leads through FP16, and only whole numbers pass that unchanged.
        pl.add(value, value, ROUNDER)
        pl.sub(value, value, ROUNDER)
        pl.cast(halves, value, mode=pl.RoundMode.CAST_RINT)
        pl.cast(out, halves, mode=pl.RoundMode.CAST_RINT)
    else:
        pl.cast(out, value, mode=pl.RoundMode.CAST_RINT)


@pl.jit(tiling_key=QuantizeKey, datatype={"x": "dtype", "values": "out_dtype"})
def quantize(
    x: pl.Ptr[pl.DT_UINT8],
    values: pl.Ptr[pl.DT_UINT8],
    scales: pl.Ptr[pl.DT_FP32],
    largest: pl.DT_FP32,
    least: pl.DT_FP32,
    tiling: RowTiling,
):
    shape = [CHUNK // Width, Width]
    xs = open_input(x, dtype, tiling, 0, shape)
    outputs = open_output(values, out_dtype, tiling, shape)
    scale_tensor = per_row_tensor(scales, pl.DT_FP32, tiling)
    scale_ring = make_ring([1, LINE], pl.DT_FP32)
    value = make_scratch(shape)
    magnitude = make_scratch(shape)
    halves = pl.make_tile(pl.TileType(shape=shape, dtype=pl.DT_FP16, valid_shape=[-1, -1]))
    maxima = make_per_row(LINE)
    others = make_per_row(LINE)

    with pl.section_vector():
        first, end = my_bands(tiling)
        for index in pl.range(first, end):
            band = locate_band(tiling, Width, index)
            scale = per_row(maxima, band.rows)
            other = per_row(others, band.rows)
            pl.expands(scale.line, 0.0)
            for col in pl.range(0, band.cols, Width):
                place = segment(band, col)
                pl.set_validshape(magnitude, place.shape)
                fetch_chunk(value, xs, dtype, place)
                pl.abs(magnitude, value)
                pl.maximum(other.column, magnitude, magnitude, dim=0)
                pl.maximum(scale.line, scale.line, other.line)

            find_scales(scale.line, other.line, largest, least)
            line = per_row_place(band)
            stored = take(scale_ring, line)
            copy(stored, scale.line)
            pl.store(scale_tensor, stored, line.offsets)

            for col in pl.range(0, band.cols, Width):
                place = segment(band, col)
                if band.cols > Width:
                    fetch_chunk(value, xs, dtype, place)
                out = take(outputs.ring, place)
                pl.set_validshape(value, place.shape)
                pl.set_validshape(halves, place.shape)
                pl.expand_div(value, value, other.column, dim=0)
                round_values(out, out_dtype, value, halves)
                pl.store(outputs.tensor, out, place.offsets)
