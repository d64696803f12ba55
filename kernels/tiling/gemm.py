"""The cube side of a tiled GEMM.

Each block takes a run of output tiles. For one tile, the cube core streams K through L1 and L0,
both double-buffered, into L0C. `multiply_and_store` writes the tiles straight to a tensor, and
`epilogue.py` hands them to the vector cores instead.

The `Overlap` key is for a chip whose cores, and whose pipes, run side by side:

- L0C holds two accumulators of half the height, and a tall tile takes both. One is drained while
  the cube multiplies into the other.
- The blocks take tiles in waves. A wave covers a window of the output that is a few tiles high, so
  its blocks share their operands through L2.
- If the last wave would leave most blocks idle, its tiles are cut into pieces.
- The inner batch axis may count parts of K, of which the last may be shorter.
- A launch may hold several products. The tiles of each carry on the last wave of the one before.
"""

from dataclasses import dataclass

import pypto_ops.language as pl
from pypto_ops.kernels.common.cube import L0_SLOT_BYTES, order_products, tail_type
from pypto_ops.kernels.common.share import ceil_div, my_block, my_share
from pypto_ops.kernels.tiling.matrices import input_matrices, output_matrices
from pypto_ops.runtime.tilingkey import TilingKeyField

MAX_TILE = 256  # the accumulator's rows and columns, with which it fills L0C
L1_SLOT_BYTES = 128 * 1024
HALF_TILE = MAX_TILE // 2
WINDOW_TILES = 4  # the height of a wave's window


class GemmKey:
    # Whether A is stored as [K, M], and B as [N, K].
    TransA = TilingKeyField(bits=1, values=[0, 1])
    TransB = TilingKeyField(bits=1, values=[0, 1])
    Overlap = TilingKeyField(bits=1, values=[0, 1])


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
    # The rest are for `Overlap`. Tiles after the first `uncut` are cut into a grid of pieces.
    last_k: int = 0  # the K of the inner axis's last product
    uncut: int = 0
    pieces_down: int = 1
    pieces_across: int = 1


def count_tiles(tiling):
    per_matrix = ceil_div(tiling.m, tiling.tile_m) * ceil_div(tiling.n, tiling.tile_n)
    return tiling.outer * tiling.inner * per_matrix


def count_pieces(tiling):
    """A tile that is not cut counts as one."""
    cut = count_tiles(tiling) - tiling.uncut
    return tiling.uncut + cut * tiling.pieces_down * tiling.pieces_across


def my_turn(first_block):
    """This block's place in each wave of a product whose first tile falls to `first_block`."""
    return (my_block() + pl.get_block_num() - first_block) % pl.get_block_num()


def my_tiles(cube, tiling):
    """The range of the indices that this block gives to `locate_tile`."""
    if cube.overlap:
        first = 0
        turn = my_turn(tiling.first_block) if cube.follows else my_block()
        end = ceil_div(count_pieces(tiling) - turn, pl.get_block_num())
    else:
        first, end = my_share(count_tiles(tiling))
    return first, end


def locate_tile(cube, tiling, index):
    """Where an output tile lies, and its `k`."""
    return (
        locate_in_wave(tiling, index, cube.follows)
        if cube.overlap
        else locate_in_run(cube, tiling, index)
    )


def locate_in_run(cube, tiling, index):
    """Consecutive tiles share the operand that a CPU has to pack."""
    across = ceil_div(tiling.n, tiling.tile_n)
    down = ceil_div(tiling.m, tiling.tile_m)
    batch = index // (across * down)
    row = (index // across if cube.trans_b else index) % down * tiling.tile_m
    col = (index if cube.trans_b else index // down) % across * tiling.tile_n
    return pl.make_tuple(
        outer=batch // tiling.inner,
        inner=batch % tiling.inner,
        row=row,
        col=col,
        rows=pl.min(tiling.tile_m, tiling.m - row),
        cols=pl.min(tiling.tile_n, tiling.n - col),
        k=tiling.k,
    )


def piece_of(tile, side, size, piece, pieces):
    """One of equal pieces of a tile, along an axis of `size` elements."""
    length = pl.min(side, size - tile * side)
    start = length * piece // pieces
    return pl.make_tuple(start=tile * side + start, size=length * (piece + 1) // pieces - start)


def locate_in_wave(tiling, wave, follows=False):
    place = wave * pl.get_block_num() + (my_turn(tiling.first_block) if follows else my_block())
    pieces_down = 1 if place < tiling.uncut else tiling.pieces_down
    pieces_across = 1 if place < tiling.uncut else tiling.pieces_across
    past = pl.max(place - tiling.uncut, 0)
    index = place - past + past // (pieces_down * pieces_across)
    piece = past % (pieces_down * pieces_across)

    across = ceil_div(tiling.n, tiling.tile_n)
    down = ceil_div(tiling.m, tiling.tile_m)
    batch = index // (across * down)
    top = index % (across * down) // (WINDOW_TILES * across) * WINDOW_TILES
    height = pl.min(WINDOW_TILES, down - top)
    in_window = index % (across * down) - top * across
    rows = piece_of(
        top + in_window % height, tiling.tile_m, tiling.m, piece // pieces_across, pieces_down
    )
    cols = piece_of(
        in_window // height, tiling.tile_n, tiling.n, piece % pieces_across, pieces_across
    )
    inner = batch % tiling.inner
    return pl.make_tuple(
        outer=batch // tiling.inner,
        inner=inner,
        row=rows.start,
        col=cols.start,
        rows=rows.size,
        cols=cols.size,
        k=tiling.last_k if inner == tiling.inner - 1 else tiling.k,
    )


def upper_rows(rows):
    """How many of a tall tile's rows go to its first accumulator: half, in whole fractals."""
    return ceil_div(rows, 32) * 16


def output_tensor(pointer, dtype, tiling):
    return output_matrices(pointer, dtype, tiling, tiling.m, tiling.n)


def operand_matrices(pointer, dtype, tiling, number, rows, cols, transposed):
    return input_matrices(
        pointer, dtype, tiling, number, cols if transposed else rows, rows if transposed else cols
    )


def set_up_cube(a, b, dtype, tiling, trans_a, trans_b, overlap, products=1):
    """The operands as tensors, and the cube core's tiles. L1 holds `k1` of K, and L0 `k0`.

    For two `products`, the tiles of B and the accumulators are half as wide, and twice as many.
    """
    element_bytes = (
        4 if dtype == pl.DT_FP32 else 2 if dtype == pl.DT_FP16 or dtype == pl.DT_BF16 else 1
    )
    column_bytes = MAX_TILE * element_bytes
    k1 = L1_SLOT_BYTES // column_bytes
    k0 = L0_SLOT_BYTES // column_bytes
    a_l1 = tail_type([MAX_TILE, k1], dtype, pl.MemorySpace.Mat, pl.ZN if trans_a else pl.NZ)
    width = MAX_TILE // products
    b_l1 = tail_type([k1, width], dtype, pl.MemorySpace.Mat, pl.ZN if trans_b else pl.NZ)
    height = HALF_TILE if overlap and products == 1 else MAX_TILE
    a_l0 = tail_type([height, k0], dtype, pl.MemorySpace.Left, pl.NZ)
    b_l0 = tail_type([k0, width], dtype, pl.MemorySpace.Right, pl.ZN)
    sum_dtype = pl.DT_INT32 if dtype == pl.DT_INT8 else pl.DT_FP32
    sums = tail_type([height, width], sum_dtype, pl.MemorySpace.Acc, pl.NZ)

    a_ring = pl.make_tile_group(type=a_l1, depth=2)
    b_ring = pl.make_tile_group(type=b_l1, depth=2 * products)
    left_ring = pl.make_tile_group(type=a_l0, depth=2)
    right_ring = pl.make_tile_group(type=b_l0, depth=2)
    accumulators = pl.make_tile_group(type=sums, depth=products * MAX_TILE // height)

    return pl.make_tuple(
        a=operand_matrices(a, dtype, tiling, 0, tiling.m, tiling.k, trans_a),
        b=operand_matrices(b, dtype, tiling, 1, tiling.k, tiling.n, trans_b),
        follows=False,
        trans_a=trans_a,
        trans_b=trans_b,
        overlap=overlap,
        k1=pl.min(k1, tiling.tile_k),
        k0=k0,
        a_ring=a_ring,
        b_ring=b_ring,
        left_ring=left_ring,
        right_ring=right_ring,
        accumulators=accumulators,
    )


def next_product(cube, a, b, dtype, tiling):
    """The same tiles, for a product that follows another. Its `tiling` has a `first_block`."""
    return pl.make_tuple(
        a=operand_matrices(a, dtype, tiling, 0, tiling.m, tiling.k, cube.trans_a),
        b=operand_matrices(b, dtype, tiling, 1, tiling.k, tiling.n, cube.trans_b),
        follows=True,
        trans_a=cube.trans_a,
        trans_b=cube.trans_b,
        overlap=cube.overlap,
        k1=cube.k1,
        k0=cube.k0,
        a_ring=cube.a_ring,
        b_ring=cube.b_ring,
        left_ring=cube.left_ring,
        right_ring=cube.right_ring,
        accumulators=cube.accumulators,
    )


def load_operand(ring, tensor, transposed, at, row, col, rows, cols):
    tile = ring.next()
    pl.set_validshape(tile, [rows, cols])
    if transposed:
        pl.load(tile, tensor, [at.outer, at.inner, col, row], order=[3, 2])
    else:
        pl.load(tile, tensor, [at.outer, at.inner, row, col])
    return tile


def multiply_loaded(cube, sums, a, b, row, rows, cols, k, loaded):
    """Adds to `sums` the product of some of the rows of `a`, and `b`. Both are in L1."""
    for step in pl.range(0, loaded, cube.k0):
        depth = pl.min(cube.k0, loaded - step)
        left = cube.left_ring.next()
        right = cube.right_ring.next()
        pl.set_validshape(left, [rows, depth])
        pl.set_validshape(right, [depth, cols])
        pl.move(left, a, [row, step])
        pl.move(right, b, [step, 0])
        if k + step == 0:
            pl.matmul(sums, left, right)
        else:
            pl.matmul_acc(sums, sums, left, right)
        order_products(rows, cols)


def multiply(cube, at, first_k=0):
    """Computes the tile at `at`. Its first `rows` end up in `upper`, and any others in `lower`.

    The sum runs over `at.k` positions of K, from `first_k` on.
    """
    upper = cube.accumulators.next() if cube.overlap else cube.accumulators.current()
    lower = upper
    rows = at.rows
    if cube.overlap and at.rows > HALF_TILE:
        lower = cube.accumulators.next()
        rows = upper_rows(at.rows)
        pl.set_validshape(lower, [at.rows - rows, at.cols])
    pl.set_validshape(upper, [rows, at.cols])
    for k in pl.range(0, at.k, cube.k1):
        loaded = pl.min(cube.k1, at.k - k)
        source = first_k + k
        a = load_operand(cube.a_ring, cube.a, cube.trans_a, at, at.row, source, at.rows, loaded)
        b = load_operand(cube.b_ring, cube.b, cube.trans_b, at, source, at.col, loaded, at.cols)
        multiply_loaded(cube, upper, a, b, 0, rows, at.cols, k, loaded)
        if cube.overlap and rows < at.rows:
            multiply_loaded(cube, lower, a, b, rows, at.rows - rows, at.cols, k, loaded)
    return pl.make_tuple(upper=upper, lower=lower, rows=rows)


def store_sums(result, cube, sums, at):
    pl.store(result, sums.upper, [at.outer, at.inner, at.row, at.col])
    if cube.overlap and sums.rows < at.rows:
        pl.store(result, sums.lower, [at.outer, at.inner, at.row + sums.rows, at.col])


def multiply_and_store(result, cube, tiling):
    """A whole GEMM that has no epilogue."""
    with pl.section_cube():
        first, end = my_tiles(cube, tiling)
        for index in pl.range(first, end):
            at = locate_tile(cube, tiling, index)
            store_sums(result, cube, multiply(cube, at), at)
