"""The cube side of a tiled GEMM.

Each block takes a run of output tiles. For one tile, the cube core streams K through L1 and L0,
both double-buffered, into one accumulator. `multiply_and_store` writes the tiles straight to a
tensor, and `epilogue.py` hands them to the vector cores instead.
"""

from dataclasses import dataclass

import pypto_ops.language as pl
from pypto_ops.kernels.common.cube import L0_SLOT_BYTES, order_products, tail_type
from pypto_ops.kernels.common.share import ceil_div, my_share
from pypto_ops.kernels.tiling.matrices import input_matrices, output_matrices
from pypto_ops.runtime.tilingkey import TilingKeyField

MAX_TILE = 256  # the accumulator's rows and columns, with which it fills L0C
L1_SLOT_BYTES = 128 * 1024


class GemmKey:
    # Whether A is stored as [K, M], and B as [N, K].
    TransA = TilingKeyField(bits=1, values=[0, 1])
    TransB = TilingKeyField(bits=1, values=[0, 1])


@dataclass
class GemmTiling:
    """Sizes, and strides in elements. There are two batch axes, and the output is contiguous."""

    outer: int
    inner: int
    m: int
    n: int
    k: int
    tile_m: int  # at most MAX_TILE
    tile_n: int  # at most MAX_TILE
    tile_k: int  # how much of K is loaded at once, if L1 holds that much
    strides: "int[12]"  # three for each input, A and B first. Zero broadcasts.


def my_tiles(tiling):
    """This block's first tile, and the one after its last."""
    per_matrix = ceil_div(tiling.m, tiling.tile_m) * ceil_div(tiling.n, tiling.tile_n)
    return my_share(tiling.outer * tiling.inner * per_matrix)


def locate_tile(tiling, index, trans_b):
    """Where an output tile lies. Consecutive tiles share the operand that a CPU has to pack."""
    across = ceil_div(tiling.n, tiling.tile_n)
    down = ceil_div(tiling.m, tiling.tile_m)
    batch = index // (across * down)
    row = (index // across if trans_b else index) % down * tiling.tile_m
    col = (index if trans_b else index // down) % across * tiling.tile_n
    return pl.make_tuple(
        outer=batch // tiling.inner,
        inner=batch % tiling.inner,
        row=row,
        col=col,
        rows=pl.min(tiling.tile_m, tiling.m - row),
        cols=pl.min(tiling.tile_n, tiling.n - col),
    )


def output_tensor(pointer, dtype, tiling):
    return output_matrices(pointer, dtype, tiling, tiling.m, tiling.n)


def set_up_cube(a, b, dtype, tiling, trans_a, trans_b):
    """The operands as tensors, and the cube core's tiles. L1 holds `k1` of K, and L0 `k0`."""
    element_bytes = (
        4 if dtype == pl.DT_FP32 else 2 if dtype == pl.DT_FP16 or dtype == pl.DT_BF16 else 1
    )
    column_bytes = MAX_TILE * element_bytes
    k1 = L1_SLOT_BYTES // column_bytes
    k0 = L0_SLOT_BYTES // column_bytes
    a_l1 = tail_type([MAX_TILE, k1], dtype, pl.MemorySpace.Mat, pl.ZN if trans_a else pl.NZ)
    b_l1 = tail_type([k1, MAX_TILE], dtype, pl.MemorySpace.Mat, pl.ZN if trans_b else pl.NZ)
    a_l0 = tail_type([MAX_TILE, k0], dtype, pl.MemorySpace.Left, pl.NZ)
    b_l0 = tail_type([k0, MAX_TILE], dtype, pl.MemorySpace.Right, pl.ZN)
    sum_dtype = pl.DT_INT32 if dtype == pl.DT_INT8 else pl.DT_FP32
    sums = tail_type([MAX_TILE, MAX_TILE], sum_dtype, pl.MemorySpace.Acc, pl.NZ)

    a_ring = pl.make_tile_group(type=a_l1, depth=2)
    b_ring = pl.make_tile_group(type=b_l1, depth=2)
    left_ring = pl.make_tile_group(type=a_l0, depth=2)
    right_ring = pl.make_tile_group(type=b_l0, depth=2)
    accumulator = pl.make_tile_group(type=sums, depth=1)

    m, n, k = tiling.m, tiling.n, tiling.k
    return pl.make_tuple(
        a=input_matrices(a, dtype, tiling, 0, k if trans_a else m, m if trans_a else k),
        b=input_matrices(b, dtype, tiling, 1, n if trans_b else k, k if trans_b else n),
        trans_a=trans_a,
        trans_b=trans_b,
        k=k,
        k1=pl.min(k1, tiling.tile_k),
        k0=k0,
        a_ring=a_ring,
        b_ring=b_ring,
        left_ring=left_ring,
        right_ring=right_ring,
        accumulator=accumulator,
    )


def load_operand(ring, tensor, transposed, at, row, col, rows, cols):
    tile = ring.next()
    pl.set_validshape(tile, [rows, cols])
    if transposed:
        pl.load(tile, tensor, [at.outer, at.inner, col, row], order=[3, 2])
    else:
        pl.load(tile, tensor, [at.outer, at.inner, row, col])
    return tile


def multiply(cube, at):
    """Computes the tile at `at`, and returns the accumulator that holds it."""
    sums = cube.accumulator.current()
    pl.set_validshape(sums, [at.rows, at.cols])
    for k in pl.range(0, cube.k, cube.k1):
        loaded = pl.min(cube.k1, cube.k - k)
        a = load_operand(cube.a_ring, cube.a, cube.trans_a, at, at.row, k, at.rows, loaded)
        b = load_operand(cube.b_ring, cube.b, cube.trans_b, at, k, at.col, loaded, at.cols)
        for step in pl.range(0, loaded, cube.k0):
            depth = pl.min(cube.k0, loaded - step)
            left = cube.left_ring.next()
            right = cube.right_ring.next()
            pl.set_validshape(left, [at.rows, depth])
            pl.set_validshape(right, [depth, at.cols])
            pl.move(left, a, [0, step])
            pl.move(right, b, [step, 0])
            if k + step == 0:
                pl.matmul(sums, left, right)
            else:
                pl.matmul_acc(sums, sums, left, right)
            order_products(at.rows, at.cols)
    return sums


def multiply_and_store(result, cube, tiling):
    """A whole GEMM that has no epilogue."""
    with pl.section_cube():
        first, end = my_tiles(tiling)
        for index in pl.range(first, end):
            at = locate_tile(tiling, index, cube.trans_b)
            pl.store(result, multiply(cube, at), [at.outer, at.inner, at.row, at.col])
