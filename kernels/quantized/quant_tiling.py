"""What the products in this folder share: their tiles, their way through L0, and their output.

The output is one contiguous matrix. Blocks take its tiles in waves, as in `tiling/gemm.py`. Each
tile's sums go to the two vector cores, half of the rows to each, which add the bias and round.
"""

import pypto_ops.language as pl
from pypto_ops.kernels.common.chunks import clear, fetch, make_ring, make_scratch, write
from pypto_ops.kernels.common.cube import tail_type
from pypto_ops.kernels.common.handoff import FIRST_UB_CHANNEL, open_ub_channel, release_ub, wait_ub
from pypto_ops.kernels.common.share import ceil_div, my_block, row_share
from pypto_ops.kernels.tiling.gemm import count_pieces

TILE_ROWS = 128
SHARE_ROWS = TILE_ROWS // 2  # of one vector core
OUTPUT_ROWS = 8  # that are rounded and stored at once

# For operands of 8 or 4 bits that both come from global memory.
TILE_COLS = 256
L1_DEPTH = 512  # how much of K is loaded at once
L0_DEPTH = 128


def count_waves(tiling):
    return ceil_div(count_pieces(tiling) - my_block(), pl.get_block_num())


def input_matrix(pointer, dtype, tiling, number, rows, cols):
    """`tiling.strides` has the pitch of each input, in the order of the kernel's parameters."""
    return pl.make_tensor(pointer, [rows, cols], [tiling.strides[number], 1], dtype=dtype)


def cube_ring(shape, dtype, space, layout):
    return pl.make_tile_group(type=tail_type(shape, dtype, space, layout), depth=2)


def make_l0(dtype, depth, cols):
    sum_dtype = pl.DT_INT32 if dtype == pl.DT_INT8 else pl.DT_FP32
    lefts = cube_ring([TILE_ROWS, depth], dtype, pl.MemorySpace.Left, pl.NZ)
    rights = cube_ring([depth, cols], dtype, pl.MemorySpace.Right, pl.ZN)
    sums = cube_ring([TILE_ROWS, cols], sum_dtype, pl.MemorySpace.Acc, pl.NZ)
    return pl.make_tuple(lefts=lefts, rights=rights, sums=sums)


def next_with_shape(ring, rows, cols):
    tile = ring.next()
    pl.set_validshape(tile, [rows, cols])
    return tile


def extract(ring, source, row, col, rows, cols):
    """Moves a part of a tile in L1 to the ring's next tile in L0."""
    tile = next_with_shape(ring, rows, cols)
    pl.move(tile, source, [row, col])
    return tile


def open_operands(a, b, dtype, tiling):
    """A is stored as [M, K] and B as [N, K], so that each is read in long runs."""
    stored_k = tiling.k // 2 if dtype == pl.DT_FP4E2M1 else tiling.k
    a_ring = cube_ring([TILE_ROWS, L1_DEPTH], dtype, pl.MemorySpace.Mat, pl.NZ)
    b_ring = cube_ring([L1_DEPTH, TILE_COLS], dtype, pl.MemorySpace.Mat, pl.ZN)
    return pl.make_tuple(
        a=input_matrix(a, dtype, tiling, 0, tiling.m, stored_k),
        b=input_matrix(b, dtype, tiling, 1, tiling.n, stored_k),
        a_ring=a_ring,
        b_ring=b_ring,
    )


def load_operands(operands, dtype, at, k, depth):
    stored_k = k // 2 if dtype == pl.DT_FP4E2M1 else k
    a = next_with_shape(operands.a_ring, at.rows, depth)
    b = next_with_shape(operands.b_ring, depth, at.cols)
    pl.load(a, operands.a, [at.row, stored_k])
    pl.load(b, operands.b, [at.col, stored_k], order=[1, 0])
    return pl.make_tuple(a=a, b=b)


def open_sums(dtype, cols, slots):
    """The channel that brings each vector core its share of an accumulator."""
    kind = pl.TileType(shape=[SHARE_ROWS, cols], dtype=dtype, valid_shape=[-1, -1])
    ring = pl.make_tile_group(type=kind, depth=slots)
    return open_ub_channel(ring.current() if slots == 1 else ring, FIRST_UB_CHANNEL, 1, slots)


def open_result(out, dtype, bias, bias_bytes, tiling, cols):
    """`bias_bytes` is 0 for no bias, 4 for one in fp32, and 2 for one in the output's dtype.

    It is a run-time value, so that a bias does not multiply a kernel's variants.
    """
    ring = make_ring([OUTPUT_ROWS, cols], dtype)
    wide_ring = make_ring([1, cols], pl.DT_FP32, 1)
    narrow_ring = make_ring([1, cols], dtype, 1)
    line = make_scratch([1, cols])
    return pl.make_tuple(
        tensor=pl.make_tensor(out, [tiling.m, tiling.n], [tiling.n, 1], dtype=dtype),
        wide_bias=pl.make_tensor(bias, [1, tiling.n], [tiling.n, 1], dtype=pl.DT_FP32),
        narrow_bias=pl.make_tensor(bias, [1, tiling.n], [tiling.n, 1], dtype=dtype),
        bias_bytes=bias_bytes,
        ring=ring,
        wide_ring=wide_ring,
        narrow_ring=narrow_ring,
        line=line,
    )


def write_result(result, dtype, sums, at):
    """`sums` is this vector core's share of the output tile at `at`, in fp32. It is overwritten."""
    mine = row_share(at.rows, 1)
    columns = pl.make_tuple(offsets=[0, at.col], shape=[1, at.cols])
    if result.bias_bytes == 4:
        fetch(result.line, result.wide_ring, result.wide_bias, pl.DT_FP32, columns)
    elif result.bias_bytes == 2:
        fetch(result.line, result.narrow_ring, result.narrow_bias, dtype, columns)
    else:
        clear(result.line, columns.shape)
    for row in pl.range(0, mine.rows, OUTPUT_ROWS):
        rows = pl.min(OUTPUT_ROWS, mine.rows - row)
        place = pl.make_tuple(offsets=[at.row + mine.offset + row, at.col], shape=[rows, at.cols])
        chunk = sums[row : row + rows, 0 : at.cols]
        pl.set_validshape(chunk, place.shape)
        pl.col_expand_add(chunk, chunk, result.line)
        write(result.ring, result.tensor, dtype, place, chunk)


def receive_and_write(channel, result, dtype, at):
    """The vector cores' part of a tile whose whole sum the cube core has sent."""
    wait_ub(channel)
    write_result(result, dtype, channel.tile, at)
    release_ub(channel)
