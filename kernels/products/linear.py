"""out = activation(a @ b + bias) + residual, with the epilogue on the vector cores."""

import pypto_ops.language as pl
from pypto_ops.kernels.common.activations import ACTIVATIONS, activate
from pypto_ops.kernels.common.chunks import make_ring, make_scratch, read, write
from pypto_ops.kernels.common.handoff import close_ub_channel, release_ub
from pypto_ops.kernels.tiling.epilogue import (
    CHUNK_ROWS,
    chunk_shape,
    input_tensor,
    locate_chunk,
    open_product,
    produce,
    product_chunk,
)
from pypto_ops.kernels.tiling.gemm import GemmTiling, my_tiles, output_tensor, set_up_cube
from pypto_ops.runtime.tilingkey import TilingKeyField


class LinearKey:
    # The first four are those of `EpilogueKey`.
    TransA = TilingKeyField(bits=1, values=[0, 1])
    TransB = TilingKeyField(bits=1, values=[0, 1])
    Overlap = TilingKeyField(bits=1, values=[0, 1])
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
    cube = set_up_cube(a, b, dtype, tiling, TransA, TransB, Overlap)
    biases = input_tensor(bias, dtype, tiling, 2)
    residuals = input_tensor(residual, dtype, tiling, 3)
    result = output_tensor(out, dtype, tiling)

    product = open_product(pl.DT_FP32, Split)
    shape = chunk_shape(CHUNK_ROWS, Split)
    bias_ring = make_ring(shape, dtype)
    residual_ring = bias_ring
    if dtype != pl.DT_FP32:  # with room for both chunks at once, the epilogue is one loop
        residual_ring = make_ring(shape, dtype)
    outputs = make_ring(shape, dtype)
    t0 = make_scratch(shape)
    t1 = make_scratch(shape)

    first, end = my_tiles(cube, tiling)
    for index in pl.range(first, end):
        share = produce(product, cube, tiling, index)
        with pl.section_vector():
            for row in pl.range(0, share.rows, shape[0]):
                place = locate_chunk(share, row, shape)
                pl.set_validshape(t0, place.shape)
                pl.set_validshape(t1, place.shape)
                value = product_chunk(product, pl.DT_FP32, shape, row, place)
                if HasBias:
                    pl.add(value, value, read(bias_ring, biases, dtype, place, t0))
                activate(value, Activation, t0, t1)
                if HasResidual:
                    pl.add(value, value, read(residual_ring, residuals, dtype, place, t0))
                write(outputs, result, dtype, place, value)
            release_ub(product)
    close_ub_channel(product)
