"""The cube core's part of attention, and how tiles pass between it and the vector cores.

A *block* is `tile` queries by `tile` keys, and a head is at most `width` wide. All of attention is
two kinds of product: `[tile, width] @ [width, tile]` makes a block, and
`[tile, tile] @ [tile, width]` consumes one. They alternate, so each has one half of L0A and L0B,
and is fed while the other multiplies.

This uses mutex ids 0 to 3 of the cube core and 24 to 31 of every core.
Every tile of a `move` has an id, since Huawei's compiler locks neither tile unless both have one.
"""

import pypto_ops.language as pl
from pypto_ops.kernels.common.cube import L0_SLOT_BYTES, order_products, tail_type
from pypto_ops.kernels.common.handoff import L1_CHANNEL, open_ub_channel

CHANNEL_MUTEX = 24  # plus the channel


def bytes_of(rows, cols, dtype):
    return rows * cols * (4 if dtype == pl.DT_FP32 else 2)


def make_buffer(shape, dtype, layout, address, mutex):
    kind = pl.TileType(shape=shape, dtype=dtype, layout=layout, valid_shape=[-1, -1])
    ring = pl.make_tile_group(type=kind, addrs=address, mutex_ids=[mutex])
    return ring.current()


def make_operands(shape, dtype, layout, address, mutex_ids):
    operand = tail_type(shape, dtype, pl.MemorySpace.Mat, layout)
    return pl.make_tile_group(type=operand, addrs=address, mutex_ids=mutex_ids)


def make_sums(shape, address, mutex_ids):
    sums = tail_type(shape, pl.DT_FP32, pl.MemorySpace.Acc, pl.NZ)
    return pl.make_tile_group(type=sums, addrs=address, mutex_ids=mutex_ids)


def make_feed(m, k, n, dtype, half):
    """The L0 tiles for products of at most `[m, k] @ [k, n]`."""
    step = pl.min(k, L0_SLOT_BYTES // bytes_of(pl.max(m, n), 16, dtype) * 16)
    left = tail_type([m, step], dtype, pl.MemorySpace.Left, pl.NZ)
    right = tail_type([step, n], dtype, pl.MemorySpace.Right, pl.ZN)
    address = half * L0_SLOT_BYTES
    left_ring = pl.make_tile_group(type=left, addrs=address, mutex_ids=[2 * half])
    right_ring = pl.make_tile_group(type=right, addrs=address, mutex_ids=[2 * half + 1])
    return pl.make_tuple(left=left_ring, right=right_ring, step=step)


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


def multiply(feed, sums, a, b, m, k, n, accumulates):
    """`sums = a @ b`, or `sums += a @ b`, for operands in L1."""
    left = feed.left.current()
    right = feed.right.current()
    pl.set_validshape(sums, [m, n])
    for start in pl.range(0, k, feed.step):
        depth = pl.min(feed.step, k - start)
        pl.set_validshape(left, [m, depth])
        pl.set_validshape(right, [depth, n])
        pl.move(left, a, [0, start])
        pl.move(right, b, [start, 0])
        if accumulates or start > 0:
            pl.matmul_acc(sums, sums, left, right)
        else:
            pl.matmul(sums, left, right)
        order_products(m, n)


# Products go to the vector cores through an inbox: a tile in each of their UBs.


def open_inbox(shape, address, channel, split):
    tile = make_buffer(shape, pl.DT_FP32, pl.ND, address, CHANNEL_MUTEX + channel)
    return open_ub_channel(tile, channel, split)


# Blocks of weights come back through rings in L1, which the vector cores fill.


def make_weights(tile, dtype, layout, address):
    """A ring of blocks. If it is ZN, the cube core sees them transposed."""
    block = pl.TileType(
        shape=[tile, tile], dtype=dtype, target_memory=pl.MemorySpace.Mat, layout=layout
    )
    mutex = CHANNEL_MUTEX + L1_CHANNEL
    return pl.make_tile_group(type=block, addrs=address, mutex_ids=[mutex, mutex + 1])
