"""out = a @ b, on cube cores alone."""

import pypto_ops.language as pl
from pypto_ops.kernels.tiling.gemm import (
    GemmKey,
    GemmTiling,
    locate,
    multiply,
    my_tiles,
    output_tensor,
    set_up_cube,
)


@pl.jit(tiling_key=GemmKey, datatype={"a": "dtype"})
def matmul(
    a: pl.Ptr[pl.DT_UINT8],
    b: pl.Ptr[pl.DT_UINT8],
    out: pl.Ptr[pl.DT_UINT8],
    tiling: GemmTiling,
):
    cube = set_up_cube(a, b, dtype, tiling, TransA, TransB, TileM, TileN)
    result = output_tensor(out, dtype, tiling)
    with pl.section_cube():
        first, end = my_tiles(tiling)
        for index in pl.range(first, end):
            at = locate(tiling, index, TransB)
            pl.store(result, multiply(cube, at), [at.outer, at.inner, at.row, at.col])
