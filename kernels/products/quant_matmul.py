"""out = (a @ b) * scale_a * scale_b + bias, for int8 operands summed in int32, or fp8 in fp32."""

import pypto_ops.language as pl
from pypto_ops.kernels.common.chunks import fetch, load, make_column, make_ring, make_scratch, write
from pypto_ops.kernels.common.handoff import close_ub_channel, release_ub
from pypto_ops.kernels.tiling.epilogue import (
    CHUNK_ROWS,
    chunk_shape,
    locate_chunk,
    open_product,
    produce,
    product_chunk,
)
from pypto_ops.kernels.tiling.gemm import MAX_TILE, GemmTiling, my_tiles, output_tensor, set_up_cube
from pypto_ops.kernels.tiling.matrices import input_matrices
from pypto_ops.runtime.tilingkey import TilingKeyField

MIN_COLS = 8  # of an fp32 tile, whose rows are multiples of 32 bytes


class QuantKey:
    # The first four are those of `EpilogueKey`.
    TransA = TilingKeyField(bits=1, values=[0, 1])
    TransB = TilingKeyField(bits=1, values=[0, 1])
    Overlap = TilingKeyField(bits=1, values=[0, 1])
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
    is_integer = operand_dtype == pl.DT_INT8
    sum_dtype = pl.DT_INT32 if is_integer else pl.DT_FP32
    cube = set_up_cube(a, b, operand_dtype, tiling, TransA, TransB, Overlap)
    row_scales = input_matrices(scale_a, pl.DT_FP32, tiling, 2, tiling.m, 1)
    col_scales = pl.make_tensor(scale_b, [1, tiling.n], [tiling.n, 1])
    biases = pl.make_tensor(bias, [1, tiling.n], [tiling.n, 1], dtype=bias_dtype)
    result = output_tensor(out, dtype, tiling)

    product = open_product(sum_dtype, Split)
    shape = chunk_shape(CHUNK_ROWS, Split)
    outputs = make_ring(shape, dtype)
    value = make_scratch(shape)
    scale_ring = make_ring([1, MAX_TILE], pl.DT_FP32)
    bias_ring = make_ring([1, MAX_TILE], bias_dtype)
    bias_line = make_scratch([1, MAX_TILE])
    row_ring = make_ring([shape[0], MIN_COLS], pl.DT_FP32)
    column = make_column(shape[0])

    first, end = my_tiles(cube, tiling)
    for index in pl.range(first, end):
        share = produce(product, cube, tiling, index)
        with pl.section_vector():
            line = pl.make_tuple(offsets=[0, share.col], shape=[1, share.cols])
            if HasBias:
                fetch(bias_line, bias_ring, biases, bias_dtype, line)
            if share.rows > 0:
                scale_line = load(scale_ring, col_scales, line)
                for row in pl.range(0, share.rows, shape[0]):
                    place = locate_chunk(share, row, shape)
                    offsets = [share.outer, share.inner, share.row + row, 0]
                    per_row = pl.make_tuple(offsets=offsets, shape=[place.shape[0], 1])
                    scales = load(row_ring, row_scales, per_row)
                    # A sum over one element turns the loaded rows into the column of a broadcast.
                    pl.set_validshape(column, per_row.shape)
                    pl.sum(column, scales, value, dim=0)

                    pl.set_validshape(value, place.shape)
                    sums = product_chunk(product, sum_dtype, shape, row, place)
                    if is_integer:
                        pl.cast(value, sums, mode=pl.RoundMode.CAST_RINT)
                    pl.expand_mul(value, value if is_integer else sums, column, dim=0)
                    pl.expand_mul(value, value, scale_line, dim=1)
                    if HasBias:
                        pl.col_expand_add(value, value, bias_line)
                    write(outputs, result, dtype, place, value)
            release_ub(product)
    close_ub_channel(product)
