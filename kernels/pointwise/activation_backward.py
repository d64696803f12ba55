"""out = y * activation'(x): the gradient y, carried back through an activation of x."""

import pypto_ops.language as pl
from pypto_ops.kernels.common.activations import ACTIVATIONS, differentiate
from pypto_ops.kernels.common.chunks import make_ring, make_scratch, read, write
from pypto_ops.kernels.tiling.elementwise import (
    WIDTHS,
    ElementwiseTiling,
    chunk_shape,
    input_tensor,
    locate,
    my_chunks,
    output_tensor,
)
from pypto_ops.runtime.tilingkey import TilingKeyField


class BackwardKey:
    Width = TilingKeyField(bits=2, values=WIDTHS)
    Activation = TilingKeyField(bits=3, values=ACTIVATIONS[1:])


@pl.jit(tiling_key=BackwardKey, datatype={"out": "dtype"})
def activation_backward(
    x: pl.Ptr[pl.DT_UINT8],
    y: pl.Ptr[pl.DT_UINT8],
    out: pl.Ptr[pl.DT_UINT8],
    tiling: ElementwiseTiling,
):
    xs = input_tensor(x, dtype, tiling, 0)
    ys = input_tensor(y, dtype, tiling, 1)
    result = output_tensor(out, dtype, tiling)
    shape = chunk_shape(Width)
    x_ring = make_ring(shape, dtype)
    y_ring = make_ring(shape, dtype)
    out_ring = make_ring(shape, dtype)
    x_wide = make_scratch(shape)
    y_wide = make_scratch(shape)
    value = make_scratch(shape)
    t0 = make_scratch(shape)
    t1 = make_scratch(shape)
    mask = pl.make_tile(pl.TileType(shape=shape, dtype=pl.DT_UINT8))

    with pl.section_vector():
        first, end = my_chunks(tiling, Width)
        for index in pl.range(first, end):
            place = locate(tiling, Width, index)
            pl.set_validshape(x_wide, place.shape)
            pl.set_validshape(y_wide, place.shape)
            pl.set_validshape(value, place.shape)
            pl.set_validshape(t0, place.shape)
            pl.set_validshape(t1, place.shape)
            inputs = read(x_ring, xs, dtype, place, x_wide)
            grads = read(y_ring, ys, dtype, place, y_wide)
            differentiate(value, grads, inputs, Activation, t0, t1, mask)
            write(out_ring, result, dtype, place, value)
