"""out = y * activation'(x): the gradient y, carried back through an activation of x."""

import pypto_ops.language as pl
from pypto_ops.kernels import activations, chunks, elementwise
from pypto_ops.kernels.elementwise import CHUNK_BYTES
from pypto_ops.runtime.tilingkey import TilingKeyField


class BackwardKey(elementwise.ElementwiseKey):
    Activation = TilingKeyField(bits=3, values=activations.ALL[1:])


@pl.jit(tiling_key=BackwardKey, datatype={"out": "dtype"})
def activation_backward(
    x: pl.Ptr[pl.DT_UINT8],
    y: pl.Ptr[pl.DT_UINT8],
    out: pl.Ptr[pl.DT_UINT8],
    tiling: elementwise.PairTiling,
):
    xs = elementwise.like_output(x, dtype, tiling, tiling.x_batch, tiling.x_pitch)
    ys = elementwise.like_output(y, dtype, tiling, tiling.y_batch, tiling.y_pitch)
    result = elementwise.output_tensor(out, dtype, tiling)
    shape = elementwise.chunk_shape(Width)
    x_ring = chunks.make_ring(shape, dtype, 0, 0)
    y_ring = chunks.make_ring(shape, dtype, 2 * CHUNK_BYTES, 2)
    out_ring = chunks.make_ring(shape, dtype, 4 * CHUNK_BYTES, 4)
    x_wide = chunks.make_scratch(shape, 6 * CHUNK_BYTES)
    y_wide = chunks.make_scratch(shape, 7 * CHUNK_BYTES)
    value = chunks.make_scratch(shape, 8 * CHUNK_BYTES)
    t0 = chunks.make_scratch(shape, 9 * CHUNK_BYTES)
    t1 = chunks.make_scratch(shape, 10 * CHUNK_BYTES)
    mask = pl.make_tile(pl.TileType(shape=shape, dtype=pl.DT_UINT8), addr=11 * CHUNK_BYTES)

    with pl.section_vector():
        first, end = elementwise.my_chunks(tiling, Width)
        for index in pl.range(first, end):
            place = elementwise.locate(tiling, Width, index)
            pl.set_validshape(x_wide, place.shape)
            pl.set_validshape(y_wide, place.shape)
            pl.set_validshape(value, place.shape)
            pl.set_validshape(t0, place.shape)
            pl.set_validshape(t1, place.shape)
            inputs = chunks.read(x_ring, xs, dtype, place, x_wide)
            grads = chunks.read(y_ring, ys, dtype, place, y_wide)
            activations.differentiate(value, grads, inputs, Activation, t0, t1, mask)
            chunks.write(out_ring, result, dtype, place, value)
