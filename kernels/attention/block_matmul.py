"""The cube core's part of attention: its tiles, loads and products.

A *block* is `tile` queries by `tile` keys, and a head is at most `width` wide. All of attention is
two kinds of product: `[tile, width] @ [width, tile]` makes a block, and
`[tile, tile] @ [tile, width]` consumes one. Products take the two halves of L0A and L0B in turn,
so that one half is filled while the other is multiplied.
"""

import pypto_ops.language as pl
from pypto_ops.kernels.common.cube import L0_SLOT_BYTES, order_products, tail_type
from pypto_ops.kernels.common.handoff import L1_CHANNEL_SLOTS


def make_operands(shape, dtype, layout, depth):
    """A ring in L1, for operands from global memory."""
    operand = tail_type(shape, dtype, pl.MemorySpace.Mat, layout)
    return pl.make_tile_group(type=operand, depth=depth)


def make_blocks(tile, dtype, layout):
    """A ring in L1, which the vector cores fill. If it is ZN, the cube core sees it transposed."""
    block = pl.TileType(
        shape=[tile, tile], dtype=dtype, target_memory=pl.MemorySpace.Mat, layout=layout
    )
    return pl.make_tile_group(type=block, depth=L1_CHANNEL_SLOTS)


def make_accumulators(shape, depth=2):
    sums = tail_type(shape, pl.DT_FP32, pl.MemorySpace.Acc, pl.NZ)
    return pl.make_tile_group(type=sums, depth=depth)


def make_l0_halves(tile, width, value_width, dtype):
    """Tiles in L0A and L0B for the products that make a block, and for those that consume one."""
    half = [128, L0_SLOT_BYTES // 256]  # in 16 bits. Only its size matters.
    left_type = pl.TileType(shape=half, dtype=pl.DT_FP16, target_memory=pl.MemorySpace.Left)
    right_type = pl.TileType(shape=half, dtype=pl.DT_FP16, target_memory=pl.MemorySpace.Right)
    left = pl.make_tile_group(type=left_type, depth=2)
    right = pl.make_tile_group(type=right_type, depth=2)
    making = make_l0(left, right, tile, width, tile, dtype)
    consuming = make_l0(left, right, tile, tile, value_width, dtype)
    return pl.make_tuple(making=making, consuming=consuming)


def make_l0(left_halves, right_halves, m, k, n, dtype):
    """For products of at most `[m, k] @ [k, n]`. The tiles hold `step` of K."""
    fractal_row_bytes = pl.max(m, n) * 16 * (4 if dtype == pl.DT_FP32 else 2)
    step = pl.min(k, L0_SLOT_BYTES // fractal_row_bytes * 16)
    left_type = tail_type([m, step], dtype, pl.MemorySpace.Left, pl.NZ)
    right_type = tail_type([step, n], dtype, pl.MemorySpace.Right, pl.ZN)
    left = pl.make_tile_group(type=left_type, addrs=left_halves)
    right = pl.make_tile_group(type=right_type, addrs=right_halves)
    return pl.make_tuple(left=left, right=right, step=step)


def load_rows(ring, tensor, batch, head, row, rows, width):
    operand = ring.next()
    pl.set_validshape(operand, [rows, width])
    pl.load(operand, tensor, [batch, head, row, 0])
    return operand


def load_transposed(ring, tensor, batch, head, row, rows, width):
    operand = ring.next()
    pl.set_validshape(operand, [width, rows])
    pl.load(operand, tensor, [batch, head, row, 0], order=[3, 2])
    return operand


def multiply(l0, half, sums, a, b, m, k, n, accumulates):
    """`sums = a @ b`, or `sums += a @ b`, for operands in L1."""
    left = l0.left[half]
    right = l0.right[half]
    pl.set_validshape(sums, [m, n])
    for start in pl.range(0, k, l0.step):
        depth = pl.min(l0.step, k - start)
        pl.set_validshape(left, [m, depth])
        pl.set_validshape(right, [depth, n])
        pl.move(left, a, [0, start])
        pl.move(right, b, [start, 0])
        if accumulates or start > 0:
            pl.matmul_acc(sums, sums, left, right)
        else:
            pl.matmul(sums, left, right)
        order_products(m, n)
