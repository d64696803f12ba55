"""The tiled matrix product that `matmul`, `linear` and the compiler backend's kernels share.

Each block takes a run of output tiles. For one tile, the cube core streams K through L1 and L0,
both double-buffered, into one accumulator. A kernel with an epilogue then hands the accumulator to
the block's vector cores, and goes on to the next tile while they finish this one.

Mutex ids 0 to 9 of the cube core, and cross-core flags 0 and 1, are used here.
"""

from dataclasses import dataclass

import pypto_ops.language as pl
from pypto_ops.kernels.common.cube import (
    FOR_HUAWEIS_COMPILER,
    L0_SLOT_BYTES,
    move_to_ub,
    order_products,
    tail_type,
)
from pypto_ops.kernels.common.share import ceil_div, product_rows
from pypto_ops.runtime.tilingkey import TilingKeyField

TILE_SIZES = [32, 64, 128, 256]
L1_SLOT_BYTES = 128 * 1024
PRODUCT_READY = 0
PRODUCT_FREE = 1


class GemmKey:
    # Whether A is stored as [K, M], and B as [N, K].
    TransA = TilingKeyField(bits=1, values=[0, 1])
    TransB = TilingKeyField(bits=1, values=[0, 1])
    # The accumulator's shape.
    TileM = TilingKeyField(bits=2, values=TILE_SIZES)
    TileN = TilingKeyField(bits=2, values=TILE_SIZES)


class EpilogueKey:
    TransA = TilingKeyField(bits=1, values=[0, 1])
    TransB = TilingKeyField(bits=1, values=[0, 1])
    TileM = TilingKeyField(bits=2, values=TILE_SIZES)
    TileN = TilingKeyField(bits=2, values=TILE_SIZES)
    # 1: each vector core gets half of the rows, and works through them in chunks.
    # 0: the first gets them all as one chunk, for targets that cannot slice an accumulator.
    Split = TilingKeyField(bits=1, values=[0, 1])


@dataclass
class GemmTiling:
    """Sizes, and strides in elements. There are two batch axes, and the output is contiguous."""

    outer: int
    inner: int
    m: int
    n: int
    k: int
    tile_m: int  # at most TileM
    tile_n: int  # at most TileN
    tile_k: int  # how much of K is loaded at once, if L1 holds that much
    strides: "int[12]"  # three for each input, A and B first. Zero broadcasts.


def my_tiles(tiling):
    """This block's first tile, and the one after its last."""
    per_matrix = ceil_div(tiling.m, tiling.tile_m) * ceil_div(tiling.n, tiling.tile_n)
    count = tiling.outer * tiling.inner * per_matrix
    block = pl.get_block_idx() // pl.get_subblock_num()
    return count * block // pl.get_block_num(), count * (block + 1) // pl.get_block_num()


def locate(tiling, index, trans_b):
    """Where a tile lies. Consecutive tiles share the operand that a CPU has to rearrange."""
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


def strided_tensor(pointer, dtype, tiling, number, rows, cols):
    """The input of this number, as matrices of this shape."""
    outer = tiling.strides[3 * number]
    inner = tiling.strides[3 * number + 1]
    steps = [outer, inner, tiling.strides[3 * number + 2], 1]
    return pl.make_tensor(pointer, [tiling.outer, tiling.inner, rows, cols], steps, dtype=dtype)


def input_tensor(pointer, dtype, tiling, number):
    """An input of the epilogue, which has the output's shape."""
    return strided_tensor(pointer, dtype, tiling, number, tiling.m, tiling.n)


def output_tensor(pointer, dtype, tiling):
    matrix = tiling.m * tiling.n
    shape = [tiling.outer, tiling.inner, tiling.m, tiling.n]
    return pl.make_tensor(pointer, shape, [tiling.inner * matrix, matrix, tiling.n, 1], dtype=dtype)


def set_up_cube(a, b, dtype, tiling, trans_a, trans_b, tile_m, tile_n):
    """The operands as tensors, and the cube core's tiles."""
    element_bytes = (
        4 if dtype == pl.DT_FP32 else 2 if dtype == pl.DT_FP16 or dtype == pl.DT_BF16 else 1
    )
    column_bytes = pl.max(tile_m, tile_n) * element_bytes
    k1 = L1_SLOT_BYTES // column_bytes
    k0 = L0_SLOT_BYTES // column_bytes
    a_l1 = tail_type([tile_m, k1], dtype, pl.MemorySpace.Mat, pl.ZN if trans_a else pl.NZ)
    b_l1 = tail_type([k1, tile_n], dtype, pl.MemorySpace.Mat, pl.ZN if trans_b else pl.NZ)
    a_l0 = tail_type([tile_m, k0], dtype, pl.MemorySpace.Left, pl.NZ)
    b_l0 = tail_type([k0, tile_n], dtype, pl.MemorySpace.Right, pl.ZN)
    sum_dtype = pl.DT_INT32 if dtype == pl.DT_INT8 else pl.DT_FP32
    sums = tail_type([tile_m, tile_n], sum_dtype, pl.MemorySpace.Acc, pl.NZ)

    a_ring = pl.make_tile_group(type=a_l1, addrs=0, mutex_ids=[0, 1])
    b_ring = pl.make_tile_group(type=b_l1, addrs=2 * L1_SLOT_BYTES, mutex_ids=[2, 3])
    left_ring = pl.make_tile_group(type=a_l0, addrs=0, mutex_ids=[4, 5])
    right_ring = pl.make_tile_group(type=b_l0, addrs=0, mutex_ids=[6, 7])
    accumulator = pl.make_tile_group(type=sums, addrs=0, mutex_ids=[8])

    m, n, k = tiling.m, tiling.n, tiling.k
    return pl.make_tuple(
        a=strided_tensor(a, dtype, tiling, 0, k if trans_a else m, m if trans_a else k),
        b=strided_tensor(b, dtype, tiling, 1, n if trans_b else k, k if trans_b else n),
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


# The hand-over to the vector cores. Each of these is called by both kinds of core.


def open_product(tile_m, tile_n, split):
    """The tile, at the start of the UB, in which each vector core receives its share."""
    return open_product_of(pl.DT_FP32, tile_m, tile_n, split)


def open_product_of(dtype, tile_m, tile_n, split):
    shape = [product_rows(tile_m, split), tile_n]
    share = pl.TileType(shape=shape, dtype=dtype)
    with pl.section_cube():
        # Huawei's compiler locks the accumulator for a `move` only if both tiles have a mutex.
        product = pl.make_tile_group(type=share, addrs=0, mutex_ids=[9]).current()
    with pl.section_vector():
        product = pl.make_tile(share, addr=0)
    release_product()
    return product


def produce(product, cube, at, split):
    """Computes a tile into `product`. Returns where this vector core's share of it lies."""
    with pl.section_cube():
        sums = multiply(cube, at)
        pl.system.wait_cross_core(pipe=pl.PipeType.FIX, event_id=PRODUCT_FREE)
        move_to_ub(product, sums, at.rows, at.cols, split)
        pl.system.set_cross_core(pipe=pl.PipeType.FIX, event_id=PRODUCT_READY)
    with pl.section_vector():
        pl.system.wait_cross_core(pipe=pl.PipeType.V, event_id=PRODUCT_READY)
    most = ceil_div(at.rows, 2) if split else at.rows
    skipped = pl.get_subblock_idx() * most
    return pl.make_tuple(row=at.row + skipped, rows=pl.min(most, at.rows - skipped))


def product_chunk(product, height, shape, row, valid):
    """The `valid` part of the chunk at `row`, in an fp32 `product` that has `height` rows.

    To Huawei's compiler a slice has the type of the whole tile, and `select` takes only one type.
    """
    if FOR_HUAWEIS_COMPILER:
        kind = pl.TileType(shape=shape, dtype=pl.DT_FP32, valid_shape=[-1, -1])
        chunks = pl.make_tile_group(type=kind, addrs=0, depth=height // shape[0])
        chunk = chunks[row // shape[0]]
        pl.set_validshape(chunk, valid)
    else:
        chunk = product[row : row + valid[0], 0 : valid[1]]
    return chunk


def release_product():
    with pl.section_vector():
        pl.system.set_cross_core(pipe=pl.PipeType.V, event_id=PRODUCT_FREE)


def close_product():
    """Takes the last release, so that no flag is left set for the next kernel."""
    with pl.section_cube():
        pl.system.wait_cross_core(pipe=pl.PipeType.FIX, event_id=PRODUCT_FREE)
