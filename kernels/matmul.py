"""out = a @ b, on cube cores alone."""

import pypto_ops.language as pl
from pypto_ops.kernels import gemm


@pl.jit(tiling_key=gemm.GemmKey, datatype={"a": "dtype"})
def matmul(
    a: pl.Ptr[pl.DT_UINT8],
    b: pl.Ptr[pl.DT_UINT8],
    out: pl.Ptr[pl.DT_UINT8],
    tiling: gemm.GemmTiling,
):
    cube = gemm.set_up_cube(a, b, dtype, tiling, TransA, TransB, TileM, TileN)
    result = gemm.output_tensor(out, dtype, tiling)
    with pl.section_cube():
        first, end = gemm.my_tiles(tiling)
        for index in pl.range(first, end):
            at = gemm.locate(tiling, index)
            pl.store(result, gemm.multiply(cube, at), [at.outer, at.inner, at.row, at.col])
