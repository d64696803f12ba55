"""Two products of one shape, `a @ b` and `a @ b1`, for an epilogue that reads both.

A tile is at most half as wide as a single product's, and each product has an accumulator and a
channel of its own. A is loaded once for both. The loop is that of `epilogue.py`.
"""

import pypto_ops.language as pl
from pypto_ops.kernels.common.handoff import (
    FIRST_UB_CHANNEL,
    SECOND_UB_CHANNEL,
    send_to_ub,
    wait_ub,
)
from pypto_ops.kernels.common.share import first_share
from pypto_ops.kernels.tiling.epilogue import open_product, share_of
from pypto_ops.kernels.tiling.gemm import (
    HALF_TILE,
    load_operand,
    locate_tile,
    multiply_loaded,
    operand_matrices,
)


def open_pair(cube, b1, dtype, tiling, split):
    """The channels of both products, and the kernel's third input as a tensor."""
    first = open_product(pl.DT_FP32, split, HALF_TILE, FIRST_UB_CHANNEL)
    second = open_product(pl.DT_FP32, split, HALF_TILE, SECOND_UB_CHANNEL)
    weights = operand_matrices(b1, dtype, tiling, 2, tiling.k, tiling.n, cube.trans_b)
    return pl.make_tuple(first=first, second=second, b1=weights)


def produce_pair(pair, cube, tiling, index):
    """As `produce`. The products take turns, so one is drained while the other is multiplied."""
    at = locate_tile(cube, tiling, index)
    with pl.section_cube():
        sums = cube.accumulators[0]
        sums1 = cube.accumulators[1]
        pl.set_validshape(sums, [at.rows, at.cols])
        pl.set_validshape(sums1, [at.rows, at.cols])
        for k in pl.range(0, at.k, cube.k1):
            loaded = pl.min(cube.k1, at.k - k)
            a = load_operand(cube.a_ring, cube.a, cube.trans_a, at, at.row, k, at.rows, loaded)
            b = load_operand(cube.b_ring, cube.b, cube.trans_b, at, k, at.col, loaded, at.cols)
            b1 = load_operand(cube.b_ring, pair.b1, cube.trans_b, at, k, at.col, loaded, at.cols)
            multiply_loaded(cube, sums, a, b, 0, at.rows, at.cols, k, loaded)
            multiply_loaded(cube, sums1, a, b1, 0, at.rows, at.cols, k, loaded)
        send_to_ub(pair.first, sums, at.rows, at.cols)
        send_to_ub(pair.second, sums1, at.rows, at.cols)
    with pl.section_vector():
        wait_ub(pair.first)
        wait_ub(pair.second)
    return share_of(at, first_share(at.rows, pair.first.split))
