"""out = x + alpha * y"""

import pypto_ops.language as pl
from pypto_ops.kernels.common.chunks import load, make_ring, make_scratch, read, take, write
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


class AddKey:
    Width = TilingKeyField(bits=2, values=WIDTHS)
    Scaled = TilingKeyField(bits=1, values=[0, 1])  # 0 if alpha is 1


@pl.jit(tiling_key=AddKey, datatype={"x": "x_dtype", "y": "y_dtype", "out": "dtype"})
def add(
    x: pl.Ptr[pl.DT_UINT8],
    y: pl.Ptr[pl.DT_UINT8],
    out: pl.Ptr[pl.DT_UINT8],
    alpha: pl.DT_FP32,
    tiling: ElementwiseTiling,
):
    xs = input_tensor(x, x_dtype, tiling, 0)
    ys = input_tensor(y, y_dtype, tiling, 1)
    result = output_tensor(out, dtype, tiling)
    shape = chunk_shape(Width)
    x_ring = make_ring(shape, x_dtype)
    y_ring = make_ring(shape, y_dtype)
    out_ring = make_ring(shape, dtype)
    t0 = make_scratch(shape)
    t1 = make_scratch(shape)

    with pl.section_vector():
        first, end = my_chunks(tiling, Width)
        for index in pl.range(first, end):
            place = locate(tiling, Width, index)
            if x_dtype == dtype and y_dtype == dtype and not Scaled:
                total = take(out_ring, place)
                pl.add(total, load(x_ring, xs, place), load(y_ring, ys, place))
                pl.store(result, total, place.offsets)
            else:
                pl.set_validshape(t0, place.shape)
                pl.set_validshape(t1, place.shape)
                pl.mul(t1, read(y_ring, ys, y_dtype, place, t1), alpha)
                pl.add(t0, read(x_ring, xs, x_dtype, place, t0), t1)
                write(out_ring, result, dtype, place, t0)
