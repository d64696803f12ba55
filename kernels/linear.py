"""out = activation(a @ b + bias) + residual, with the epilogue on the vector cores."""

from dataclasses import dataclass

import pypto_ops.language as pl
from pypto_ops.kernels import activations, chunks, gemm
from pypto_ops.runtime.tilingkey import TilingKeyField

CHUNK_ROWS = 16


class LinearKey(gemm.EpilogueKey):
    HasBias = TilingKeyField(bits=1, values=[0, 1])
    HasResidual = TilingKeyField(bits=1, values=[0, 1])
    Activation = TilingKeyField(bits=3, values=activations.ALL)


@dataclass
class LinearTiling(gemm.GemmTiling):
    bias_outer: int
    bias_inner: int
    bias_pitch: int
    residual_outer: int
    residual_inner: int
    residual_pitch: int


@pl.jit(tiling_key=LinearKey, datatype={"a": "dtype"})
def linear(
    a: pl.Ptr[pl.DT_UINT8],
    b: pl.Ptr[pl.DT_UINT8],
    bias: pl.Ptr[pl.DT_UINT8],
    residual: pl.Ptr[pl.DT_UINT8],
    out: pl.Ptr[pl.DT_UINT8],
    tiling: LinearTiling,
):
    t = tiling
    cube = gemm.set_up_cube(a, b, dtype, t, TransA, TransB, TileM, TileN)
    biases = gemm.like_output(bias, dtype, t, t.bias_outer, t.bias_inner, t.bias_pitch)
    residuals = gemm.like_output(
        residual, dtype, t, t.residual_outer, t.residual_inner, t.residual_pitch
    )
    result = gemm.output_tensor(out, dtype, t)

    product = gemm.open_product(TileM, TileN, Split)
    chunk_rows = CHUNK_ROWS if Split else TileM
    shape = [chunk_rows, TileN]
    base = gemm.product_rows(TileM, Split) * TileN * 4
    size = chunk_rows * TileN * 4
    inputs = chunks.make_ring(shape, dtype, base, 0)
    outputs = chunks.make_ring(shape, dtype, base + 2 * size, 2)
    t0 = chunks.make_scratch(shape, base + 4 * size)
    t1 = chunks.make_scratch(shape, base + 5 * size)

    first, end = gemm.my_tiles(t)
    for index in pl.range(first, end):
        at = gemm.locate(t, index)
        share = gemm.produce(product, cube, at, Split)
        with pl.section_vector():
            for row in pl.range(0, share.rows, chunk_rows):
                rows = pl.min(chunk_rows, share.rows - row)
                offsets = [at.outer, at.inner, share.row + row, at.col]
                place = pl.make_tuple(offsets=offsets, shape=[rows, at.cols])
                pl.set_validshape(t0, place.shape)
                pl.set_validshape(t1, place.shape)
                value = product[row : row + rows, 0 : at.cols]
                if HasBias:
                    pl.add(value, value, chunks.read(inputs, biases, dtype, place, t0))
                activations.activate(value, Activation, t0, t1)
                if HasResidual:
                    pl.add(value, value, chunks.read(inputs, residuals, dtype, place, t0))
                chunks.write(outputs, result, dtype, place, value)
        gemm.release_product()
    gemm.close_product()
