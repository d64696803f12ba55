"""out = (a @ b) * scale_a * scale_b + bias, for int8 operands summed in int32, or fp8 in fp32."""

import pypto_ops.language as pl
from pypto_ops.kernels.common.chunks import fetch, load, make_column, make_ring, make_scratch, write
from pypto_ops.kernels.tiling.gemm import (
    TILE_SIZES,
    GemmTiling,
    close_product,
    locate,
    my_tiles,
    open_product_of,
    output_tensor,
    produce,
    product_rows,
    release_product,
    set_up_cube,
    strided_tensor,
)
from pypto_ops.runtime.tilingkey import TilingKeyField

CHUNK_ROWS = 16
BLOCK = 8  # fp32 elements in 32 bytes


class QuantKey:
    # The first five are explained in gemm.py.
    TransA = TilingKeyField(bits=1, values=[0, 1])
    TransB = TilingKeyField(bits=1, values=[0, 1])
    TileM = TilingKeyField(bits=2, values=TILE_SIZES)
    TileN = TilingKeyField(bits=2, values=TILE_SIZES)
    Split = TilingKeyField(bits=1, values=[0, 1])
    HasBias = TilingKeyField(bits=1, values=[0, 1])


@pl.jit(tiling_key=QuantKey, datatype={"a": "operand_dtype", "bias": "bias_dtype", "out": "dtype"})
def quant_matmul(
    a: pl.Ptr[pl.DT_UINT8],
    b: pl.Ptr[pl.DT_UINT8],
    scale_a: pl.Ptr[pl.DT_FP32],
    scale_b: pl.Ptr[pl.DT_FP32],
    bias: pl.Ptr[pl.DT_UINT8],
    out: pl.Ptr[pl.DT_UINT8],
    tiling: GemmTiling,
):
    """`scale_b` and `bias` are one dense row each. `scale_a` is a column."""
    t = tiling
    is_integer = operand_dtype == pl.DT_INT8
    cube = set_up_cube(a, b, operand_dtype, t, TransA, TransB, TileM, TileN)
    row_scales = strided_tensor(scale_a, pl.DT_FP32, t, 2, t.m, 1)
    col_scales = pl.make_tensor(scale_b, [1, t.n], [t.n, 1])
    biases = pl.make_tensor(bias, [1, t.n], [t.n, 1], dtype=bias_dtype)
    result = output_tensor(out, dtype, t)

    product = open_product_of(pl.DT_INT32 if is_integer else pl.DT_FP32, TileM, TileN, Split)
    chunk_rows = CHUNK_ROWS if Split else TileM
    shape = [chunk_rows, TileN]
    base = product_rows(TileM, Split) * TileN * 4
    size = chunk_rows * TileN * 4
    outputs = make_ring(shape, dtype, base, 0)
    value = make_scratch(shape, base + 2 * size)
    lines = base + 3 * size
    line_size = TileN * 4
    scale_ring = make_ring([1, TileN], pl.DT_FP32, lines, 2)
    bias_ring = make_ring([1, TileN], bias_dtype, lines + 2 * line_size, 4)
    bias_line = make_scratch([1, TileN], lines + 4 * line_size)
    columns = lines + 5 * line_size
    row_ring = make_ring([chunk_rows, BLOCK], pl.DT_FP32, columns, 6)
    column = make_column(chunk_rows, columns + 2 * chunk_rows * BLOCK * 4)

    first, end = my_tiles(t)
    for index in pl.range(first, end):
        at = locate(t, index, TransB)
        share = produce(product, cube, at, Split)
        with pl.section_vector():
            line = pl.make_tuple(offsets=[0, at.col], shape=[1, at.cols])
            if HasBias:
                fetch(bias_line, bias_ring, biases, bias_dtype, line)
            if share.rows > 0:
                scale_line = load(scale_ring, col_scales, line)
                for row in pl.range(0, share.rows, chunk_rows):
                    rows = pl.min(chunk_rows, share.rows - row)
                    edge = [at.outer, at.inner, share.row + row, 0]
                    scales = load(
                        row_ring, row_scales, pl.make_tuple(offsets=edge, shape=[rows, 1])
                    )
                    # A sum over one element turns the loaded rows into the column of a broadcast.
                    pl.set_validshape(column, [rows, 1])
                    pl.sum(column, scales, value, dim=0)

                    offsets = [at.outer, at.inner, share.row + row, at.col]
                    place = pl.make_tuple(offsets=offsets, shape=[rows, at.cols])
                    pl.set_validshape(value, place.shape)
                    sums = product[row : row + rows, 0 : at.cols]
                    if is_integer:
                        pl.cast(value, sums, mode=pl.RoundMode.CAST_RINT)
                    pl.expand_mul(value, value if is_integer else sums, column, dim=0)
                    pl.expand_mul(value, value, scale_line, dim=1)
                    if HasBias:
                        pl.col_expand_add(value, value, bias_line)
                    write(outputs, result, dtype, place, value)
        release_product()
    close_product()
