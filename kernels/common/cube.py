"""What every kernel that uses the cube core needs: its tile type, and two rules of the chip."""

import pypto_ops.language as pl
from pypto_ops.kernels.common.share import ceil_div

L0_SLOT_BYTES = 32 * 1024  # half of L0A or L0B
# Our compiler keeps to two rules of the chip by itself, and Huawei's leaves them to the kernel.
# `emit --target pypto` sets this in its copy.
FOR_HUAWEIS_COMPILER = False


def tail_type(shape, dtype, space, layout):
    """The type of a tile in L1 or L0 whose valid shape is set at run time."""
    return pl.TileType(
        shape=shape,
        dtype=dtype,
        target_memory=space,
        layout=layout,
        valid_shape=[-1, -1],
        compact=1,
    )


def order_products(rows, cols):
    """Follows each matmul, since the next one could overtake a small one."""
    if FOR_HUAWEIS_COMPILER and (rows // 16) * (cols // 16) < 10:
        pl.system.bar_m()


def signed(value):
    """Huawei's compiler makes a loop's counter unsigned, and so all that is computed from it."""
    result = value
    if FOR_HUAWEIS_COMPILER:
        result = 0
        if value != 0:
            result = value
    return result


def move_to_ub(product, sums, rows, cols, mode):
    """Rows leave L0C in multiples of 32 bytes. `product` has 4 bytes in each element."""
    if FOR_HUAWEIS_COMPILER:
        pl.set_validshape(sums, [rows, ceil_div(cols, 8) * 8])
    pl.move(product, sums, acc_to_vec_mode=mode)
