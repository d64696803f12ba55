"""Ends a product whose K was split: out = activation(the sum of the parts + bias) + residual.

The parts are added in a fixed order, so the result is the same in every run.
"""

from dataclasses import dataclass

import pypto_ops.language as pl
from pypto_ops.kernels.common.activations import ACTIVATIONS, activate
from pypto_ops.kernels.common.chunks import load, make_ring, make_scratch, read, write
from pypto_ops.kernels.common.share import ceil_div, my_share
from pypto_ops.runtime.tilingkey import TilingKeyField

MAX_PARTS = 32
WIDTH = 512


class SumKey:
    HasBias = TilingKeyField(bits=1, values=[0, 1])
    HasResidual = TilingKeyField(bits=1, values=[0, 1])
    Activation = TilingKeyField(bits=3, values=ACTIVATIONS)


@dataclass
class SumTiling:
    """The parts are contiguous fp32 matrices, and the output is contiguous too."""

    parts: int
    rows: int
    cols: int
    bias_pitch: int
    residual_pitch: int


def count_segments(tiling):
    return tiling.rows * ceil_div(tiling.cols, WIDTH)


@pl.jit(tiling_key=SumKey, datatype={"out": "dtype"})
def sum_parts(
    parts: pl.Ptr[pl.DT_FP32],
    bias: pl.Ptr[pl.DT_UINT8],
    residual: pl.Ptr[pl.DT_UINT8],
    out: pl.Ptr[pl.DT_UINT8],
    tiling: SumTiling,
):
    """A job is a segment of one row, and each of its parts is a row of a tile."""
    shape = [tiling.rows, tiling.cols]
    size = tiling.rows * tiling.cols
    terms = pl.make_tensor(parts, [tiling.parts, size], [size, 1])
    biases = pl.make_tensor(bias, shape, [tiling.bias_pitch, 1], dtype=dtype)
    residuals = pl.make_tensor(residual, shape, [tiling.residual_pitch, 1], dtype=dtype)
    result = pl.make_tensor(out, shape, [tiling.cols, 1], dtype=dtype)
    term_ring = make_ring([MAX_PARTS, WIDTH], pl.DT_FP32)
    bias_ring = make_ring([1, WIDTH], dtype)
    residual_ring = make_ring([1, WIDTH], dtype)
    outputs = make_ring([1, WIDTH], dtype)
    scratch = make_scratch([MAX_PARTS, WIDTH])
    value = make_scratch([1, WIDTH])
    t0 = make_scratch([1, WIDTH])
    t1 = make_scratch([1, WIDTH])

    with pl.section_vector():
        across = ceil_div(tiling.cols, WIDTH)
        first, end = my_share(count_segments(tiling))
        for index in pl.range(first, end):
            row = index // across
            col = index % across * WIDTH
            cols = pl.min(WIDTH, tiling.cols - col)
            place = pl.make_tuple(offsets=[row, col], shape=[1, cols])
            stack = pl.make_tuple(offsets=[0, row * tiling.cols + col], shape=[tiling.parts, cols])
            pl.set_validshape(value, place.shape)
            pl.set_validshape(t0, place.shape)
            pl.set_validshape(t1, place.shape)
            pl.sum(value, load(term_ring, terms, stack), scratch, dim=1)
            if HasBias:
                pl.add(value, value, read(bias_ring, biases, dtype, place, t0))
            activate(value, Activation, t0, t1)
            if HasResidual:
                pl.add(value, value, read(residual_ring, residuals, dtype, place, t0))
            write(outputs, result, dtype, place, value)
