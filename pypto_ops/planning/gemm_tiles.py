"""Chooses the size of the output tiles into which a product is cut."""

from __future__ import annotations

import functools
import itertools
from typing import NamedTuple

from pypto_ops.analysis import costs
from pypto_ops.ir.enums import PipeType
from pypto_ops.kernels.products.linear import CHUNK_ROWS
from pypto_ops.kernels.tiling.gemm import L0_SLOT_BYTES, L1_SLOT_BYTES, ceil_div

MAX_TILE = 256
_CPU_SIZES = (256, 240, 224, 208, 192, 176, 160, 144, 128, 96, 80, 64, 48, 32, 16)
_ASCEND_SIZES = range(MAX_TILE, 0, -16)
# On a CPU, in outputs' worth of sums: packing a line of an operand, streaming one, turning one
# that is streamed but has K across its lines, and widening one that is streamed.
_PACK_COST, _STREAM_COST, _TURN_COST, _WIDEN_COST = 12, 4, 24, 6
_CPU_CACHE_BYTES = 512 * 1024  # of a core's L2 cache, for a packed operand
# The same with AMX, whose sums are far cheaper, by the bytes of an element: packing a line,
# streaming one, and the factor for a packed operand that spills from the cache.
_AMX_COSTS = {1: (150, 70, 1.3), 2: (150, 70, 1.3), 4: (100, 45, 1.03)}
_AMX_CACHE_BYTES = 800 * 1024


class Problem(NamedTuple):
    batch: int
    m: int
    n: int
    k: int
    element_bytes: int
    vector_ops: int  # that an epilogue applies to each chunk
    trans_b: bool
    trans_a: bool = False
    is_widened: bool = False  # to 32 bits, by a CPU
    has_amx: bool = False

    def tiles(self, rows: int, cols: int) -> int:
        return self.batch * ceil_div(self.m, rows) * ceil_div(self.n, cols)


@functools.lru_cache(maxsize=4096)
def choose_tiles(problem: Problem, workers: int, is_cpu: bool) -> tuple[int, int, int]:
    """The tile's rows and columns, and the block count, with which the work ends soonest."""
    sizes, cost = (_CPU_SIZES, _cpu_cost) if is_cpu else (_ASCEND_SIZES, _ascend_cycles)
    best = min(
        itertools.product(sizes, sizes),
        key=lambda tile: cost(problem, min(tile[0], problem.m), min(tile[1], problem.n), workers),
    )
    return *best, min(problem.tiles(*best), workers)


def _cpu_cost(problem: Problem, rows: int, cols: int, workers: int) -> float:
    """One operand is packed into vectors and kept from tile to tile, and the other streams by."""
    lanes, lines, length = (rows, cols, problem.n) if problem.trans_b else (cols, rows, problem.m)
    count = ceil_div(problem.tiles(rows, cols), workers)
    packs = ceil_div(count, ceil_div(length, lines))
    if problem.has_amx:
        packing, streaming, spilling = _AMX_COSTS[problem.element_bytes]
        spills = lanes * problem.k * problem.element_bytes > _AMX_CACHE_BYTES
        each = _amx_extent(lines) * _amx_extent(lanes) + streaming * lines + 2048
        # Cores seldom keep pace, and the last tile's share is lost in waiting.
        return (count + 0.25) * each * (spilling if spills else 1) + packs * packing * lanes
    vectors = ceil_div(lanes, 16)
    # The register block is 6 lines by 4 vectors, and smaller ones do less for each load.
    sums = (lines + (lines % 6 > 0)) * (16 * vectors + 2 * ceil_div(vectors, 4))
    spills = (
        lanes * problem.k * (4 if problem.is_widened else problem.element_bytes) > _CPU_CACHE_BYTES
    )
    streaming = _TURN_COST if problem.trans_a and not problem.trans_b else _STREAM_COST
    streaming += _WIDEN_COST if problem.is_widened else 0
    each = sums * (1.04 if spills else 1) + streaming * lines + 512
    return count * each + packs * _PACK_COST * lanes


def _amx_extent(size: int) -> int:
    """AMX takes 32 rows or lanes at a time, and 16 or fewer in three quarters of that time."""
    halves = ceil_div(size, 16)
    return 16 * halves + 8 * (halves % 2)


def _ascend_cycles(problem: Problem, rows: int, cols: int, workers: int) -> float:
    """What `pypto_ops.profile` would estimate for the busiest block, in closed form."""
    count, depth = problem.tiles(rows, cols), problem.k * problem.element_bytes
    blocks = min(count, workers)
    loads = ceil_div(depth * MAX_TILE, L1_SLOT_BYTES)
    steps = ceil_div(depth * MAX_TILE, L0_SLOT_BYTES)

    # Each byte of an operand comes from HBM once, and from L2 after that.
    missed = problem.batch * (problem.m + problem.n) * depth / count
    miss_cost = max(0, blocks / costs.HBM_BYTES_PER_CYCLE - 1 / costs.L2_BYTES_PER_CYCLE)
    loading = (rows + cols) * depth / costs.L2_BYTES_PER_CYCLE + missed * miss_cost
    loading += 2 * loads * costs.TRANSFER_START
    fractals = 256 * ceil_div(rows, 16) * ceil_div(cols, 16)
    multiplying = fractals * problem.k / costs.CUBE_RATES[problem.element_bytes]
    multiplying += steps * costs.MATMUL_START
    draining = 4 * rows * cols / costs.ON_CHIP_BYTES_PER_CYCLE[PipeType.FIX]
    share = ceil_div(rows, 2)
    finishing = problem.vector_ops * (
        ceil_div(share, CHUNK_ROWS) * costs.VECTOR_START
        + share * ceil_div(4 * cols, costs.REGISTER_BYTES)
    )

    first = max(loading, multiplying) + min(loading, multiplying) / loads + draining + finishing
    further = max(loading, multiplying + draining, finishing + draining)
    return first + (ceil_div(count, blocks) - 1) * further
