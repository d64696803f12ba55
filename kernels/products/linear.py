"""out = activation(a @ b + bias) + residual, with the epilogue on the vector cores."""

import pypto_ops.language as pl
from pypto_ops.kernels.common.activations import ACTIVATIONS, activate
from pypto_ops.kernels.common.chunks import make_ring, make_scratch, read, write
from pypto_ops.kernels.tiling.gemm import (
    TILE_SIZES,
    GemmTiling,
    close_product,
    input_tensor,
    locate,
    my_tiles,
    open_product,
    output_tensor,
    produce,
    product_rows,
    release_product,
    set_up_cube,
)
from pypto_ops.runtime.tilingkey import TilingKeyField

CHUNK_ROWS = 16


class LinearKey:
    # The first five are explained in gemm.py.
    TransA = TilingKeyField(bits=1, values=[0, 1])
    TransB = TilingKeyField(bits=1, values=[0, 1])
    TileM = TilingKeyField(bits=2, values=TILE_SIZES)
    TileN = TilingKeyField(bits=2, values=TILE_SIZES)
    Split = TilingKeyField(bits=1, values=[0, 1])
    HasBias = TilingKeyField(bits=1, values=[0, 1])
    HasResidual = TilingKeyField(bits=1, values=[0, 1])
    Activation = TilingKeyField(bits=3, values=ACTIVATIONS)


@pl.jit(tiling_key=LinearKey, datatype={"a": "dtype"})
def linear(
    a: pl.Ptr[pl.DT_UINT8],
    b: pl.Ptr[pl.DT_UINT8],
    bias: pl.Ptr[pl.DT_UINT8],
    residual: pl.Ptr[pl.DT_UINT8],
    out: pl.Ptr[pl.DT_UINT8],
    tiling: GemmTiling,
):
    t = tiling
    cube = set_up_cube(a, b, dtype, t, TransA, TransB, TileM, TileN)
    biases = input_tensor(bias, dtype, t, 2)
    residuals = input_tensor(residual, dtype, t, 3)
    result = output_tensor(out, dtype, t)

    product = open_product(TileM, TileN, Split)
    chunk_rows = CHUNK_ROWS if Split else TileM
    shape = [chunk_rows, TileN]
    base = product_rows(TileM, Split) * TileN * 4
    size = chunk_rows * TileN * 4
    inputs = make_ring(shape, dtype, base, 0)
    outputs = make_ring(shape, dtype, base + 2 * size, 2)
    t0 = make_scratch(shape, base + 4 * size)
    t1 = make_scratch(shape, base + 5 * size)

    first, end = my_tiles(t)
    for index in pl.range(first, end):
        at = locate(t, index, TransB)
        share = produce(product, cube, at, Split)
        with pl.section_vector():
            for row in pl.range(0, share.rows, chunk_rows):
                rows = pl.min(chunk_rows, share.rows - row)
                offsets = [at.outer, at.inner, share.row + row, at.col]
                place = pl.make_tuple(offsets=offsets, shape=[rows, at.cols])
                pl.set_validshape(t0, place.shape)
                pl.set_validshape(t1, place.shape)
                value = product[row : row + rows, 0 : at.cols]
                if HasBias:
                    pl.add(value, value, read(inputs, biases, dtype, place, t0))
                activate(value, Activation, t0, t1)
                if HasResidual:
                    pl.add(value, value, read(inputs, residuals, dtype, place, t0))
                write(outputs, result, dtype, place, value)
        release_product()
    close_product()
