"""out = (a @ b) * scale_a * scale_b + bias, for int8 operands whose product is summed in int32."""

from dataclasses import dataclass

import pypto_ops.language as pl
from pypto_ops.kernels import chunks, gemm
from pypto_ops.runtime.tilingkey import TilingKeyField

CHUNK_ROWS = 16
BLOCK = 8  # fp32 elements in 32 bytes


class QuantKey(gemm.EpilogueKey):
    HasBias = TilingKeyField(bits=1, values=[0, 1])


@dataclass
class QuantTiling(gemm.GemmTiling):
    """`scale_b` and `bias` are one dense row each. `scale_a` is a column."""

    scale_outer: int
    scale_inner: int
    scale_pitch: int


@pl.jit(tiling_key=QuantKey, datatype={"bias": "bias_dtype", "out": "dtype"})
def quant_matmul(
    a: pl.Ptr[pl.DT_INT8],
    b: pl.Ptr[pl.DT_INT8],
    scale_a: pl.Ptr[pl.DT_FP32],
    scale_b: pl.Ptr[pl.DT_FP32],
    bias: pl.Ptr[pl.DT_UINT8],
    out: pl.Ptr[pl.DT_UINT8],
    tiling: QuantTiling,
):
    t = tiling
    cube = gemm.set_up_cube(a, b, pl.DT_INT8, t, TransA, TransB, TileM, TileN)
    steps = [t.scale_outer, t.scale_inner, t.scale_pitch, 1]
    row_scales = pl.make_tensor(scale_a, [t.outer, t.inner, t.m, 1], steps)
    col_scales = pl.make_tensor(scale_b, [1, t.n], [t.n, 1])
    biases = pl.make_tensor(bias, [1, t.n], [t.n, 1], dtype=bias_dtype)
    result = gemm.output_tensor(out, dtype, t)

    product = gemm.open_product_of(pl.DT_INT32, TileM, TileN, Split)
    chunk_rows = CHUNK_ROWS if Split else TileM
    shape = [chunk_rows, TileN]
    base = gemm.product_rows(TileM, Split) * TileN * 4
    size = chunk_rows * TileN * 4
    outputs = chunks.make_ring(shape, dtype, base, 0)
    value = chunks.make_scratch(shape, base + 2 * size)
    lines = base + 3 * size
    line_size = TileN * 4
    scale_ring = chunks.make_ring([1, TileN], pl.DT_FP32, lines, 2)
    bias_ring = chunks.make_ring([1, TileN], bias_dtype, lines + 2 * line_size, 4)
    bias_line = chunks.make_scratch([1, TileN], lines + 4 * line_size)
    columns = lines + 5 * line_size
    row_ring = chunks.make_ring([chunk_rows, BLOCK], pl.DT_FP32, columns, 6)
    column = chunks.make_column(chunk_rows, columns + 2 * chunk_rows * BLOCK * 4)

    first, end = gemm.my_tiles(t)
    for index in pl.range(first, end):
        at = gemm.locate(t, index)
        share = gemm.produce(product, cube, at, Split)
        with pl.section_vector():
            line = pl.make_tuple(offsets=[0, at.col], shape=[1, at.cols])
            if HasBias:
                chunks.fetch(bias_line, bias_ring, biases, bias_dtype, line)
            if share.rows > 0:
                scale_line = chunks.load(scale_ring, col_scales, line)
                for row in pl.range(0, share.rows, chunk_rows):
                    rows = pl.min(chunk_rows, share.rows - row)
                    edge = [at.outer, at.inner, share.row + row, 0]
                    scales = chunks.load(
                        row_ring, row_scales, pl.make_tuple(offsets=edge, shape=[rows, 1])
                    )
                    # A sum over one element turns the loaded rows into the column of a broadcast.
                    pl.set_validshape(column, [rows, 1])
                    pl.sum(column, scales, value, dim=0)

                    offsets = [at.outer, at.inner, share.row + row, at.col]
                    place = pl.make_tuple(offsets=offsets, shape=[rows, at.cols])
                    pl.set_validshape(value, place.shape)
                    sums = product[row : row + rows, 0 : at.cols]
                    pl.cast(value, sums, mode=pl.RoundMode.CAST_RINT)
                    pl.expand_mul(value, value, column, dim=0)
                    pl.expand_mul(value, value, scale_line, dim=1)
                    if HasBias:
                        pl.col_expand_add(value, value, bias_line)
                    chunks.write(outputs, result, dtype, place, value)
        gemm.release_product()
    gemm.close_product()
