"""out = x + alpha * y"""

import pypto_ops.language as pl
from pypto_ops.kernels import chunks, elementwise
from pypto_ops.kernels.elementwise import CHUNK_BYTES
from pypto_ops.runtime.tilingkey import TilingKeyField


class AddKey(elementwise.ElementwiseKey):
    Scaled = TilingKeyField(bits=1, values=[0, 1])  # 0 if alpha is 1


@pl.jit(tiling_key=AddKey, datatype={"x": "x_dtype", "y": "y_dtype", "out": "dtype"})
def add(
    x: pl.Ptr[pl.DT_UINT8],
    y: pl.Ptr[pl.DT_UINT8],
    out: pl.Ptr[pl.DT_UINT8],
    alpha: pl.DT_FP32,
    tiling: elementwise.PairTiling,
):
    xs = elementwise.like_output(x, x_dtype, tiling, tiling.x_batch, tiling.x_pitch)
    ys = elementwise.like_output(y, y_dtype, tiling, tiling.y_batch, tiling.y_pitch)
    result = elementwise.output_tensor(out, dtype, tiling)
    shape = elementwise.chunk_shape(Width)
    x_ring = chunks.make_ring(shape, x_dtype, 0, 0)
    y_ring = chunks.make_ring(shape, y_dtype, 2 * CHUNK_BYTES, 2)
    out_ring = chunks.make_ring(shape, dtype, 4 * CHUNK_BYTES, 4)
    t0 = chunks.make_scratch(shape, 6 * CHUNK_BYTES)
    t1 = chunks.make_scratch(shape, 7 * CHUNK_BYTES)

    with pl.section_vector():
        first, end = elementwise.my_chunks(tiling, Width)
        for index in pl.range(first, end):
            place = elementwise.locate(tiling, Width, index)
            if x_dtype == dtype and y_dtype == dtype and not Scaled:
                total = chunks.take(out_ring, place)
                pl.add(total, chunks.load(x_ring, xs, place), chunks.load(y_ring, ys, place))
                pl.store(result, total, place.offsets)
            else:
                pl.set_validshape(t0, place.shape)
                pl.set_validshape(t1, place.shape)
                pl.mul(t1, chunks.read(y_ring, ys, y_dtype, place, t1), alpha)
                pl.add(t0, chunks.read(x_ring, xs, x_dtype, place, t0), t1)
                chunks.write(out_ring, result, dtype, place, t0)
