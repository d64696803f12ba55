"""Views a kernel's pointers as batches of matrices: [outer, inner, rows, cols].

`tiling` has the fields `outer`, `inner` and `strides`. Each input has three strides there, in
elements: one for each batch axis, and one for its rows. A stride of zero broadcasts.
"""

import pypto_ops.language as pl


def input_matrices(pointer, dtype, tiling, number, rows, cols):
    """`number` counts the kernel's inputs from 0."""
    outer = tiling.strides[3 * number]
    inner = tiling.strides[3 * number + 1]
    steps = [outer, inner, tiling.strides[3 * number + 2], 1]
    return pl.make_tensor(pointer, [tiling.outer, tiling.inner, rows, cols], steps, dtype=dtype)


def output_matrices(pointer, dtype, tiling, rows, cols):
    """An output is contiguous."""
    matrix = rows * cols
    steps = [tiling.inner * matrix, matrix, cols, 1]
    return pl.make_tensor(pointer, [tiling.outer, tiling.inner, rows, cols], steps, dtype=dtype)
