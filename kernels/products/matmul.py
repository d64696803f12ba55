"""out = a @ b, on cube cores alone."""

import pypto_ops.language as pl
from pypto_ops.kernels.tiling.gemm import (
    GemmKey,
    GemmTiling,
    multiply_and_store,
    output_tensor,
    set_up_cube,
)


@pl.jit(tiling_key=GemmKey, datatype={"a": "dtype", "out": "out_dtype"})
def matmul(
    a: pl.Ptr[pl.DT_UINT8],
    b: pl.Ptr[pl.DT_UINT8],
    out: pl.Ptr[pl.DT_UINT8],
    tiling: GemmTiling,
):
    cube = set_up_cube(a, b, dtype, tiling, TransA, TransB, Overlap)
    multiply_and_store(output_tensor(out, out_dtype, tiling), cube, tiling)
