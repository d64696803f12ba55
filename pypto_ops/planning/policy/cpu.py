"""Plans for the `cpu` target."""

from __future__ import annotations

import functools
import itertools

import torch

from pypto_ops.ir.enums import CoreKind
from pypto_ops.kernels.tiling.elementwise import CHUNK
from pypto_ops.kernels.tiling.gemm import ceil_div
from pypto_ops.planning.policy.base import AttentionProblem, GemmProblem, Key, Policy
from pypto_ops.runtime.plan import Plan
from pypto_ops.runtime.torch_dtypes import FROM_TORCH
from pypto_ops.targets.host.toolchain import instruction_set, uses_amx, widens

# Threads run at uneven speeds, and one that is done takes blocks from the others.
_BLOCKS_PER_THREAD = 32
_TILE_SIDES = (256, 240, 224, 208, 192, 176, 160, 144, 128, 96, 80, 64, 48, 32, 16)
# In outputs' worth of sums: packing a line of an operand, streaming one, transposing one that is
# streamed but has K across its lines, and widening one that is streamed.
_PACK_COST, _STREAM_COST, _TRANSPOSE_COST, _WIDEN_COST = 12, 4, 24, 6
_CACHE_BYTES = 512 * 1024  # of a core's L2 cache, for a packed operand
# The same with AMX, whose sums are far cheaper, by the bytes of an element: packing a line,
# streaming one, and the factor for a packed operand that spills from the cache.
_AMX_COSTS = {1: (150, 70, 1.3), 2: (150, 70, 1.3), 4: (100, 45, 1.03)}
_AMX_CACHE_BYTES = 800 * 1024


class CpuPolicy(Policy):
    min_elements_per_core = 8 * CHUNK  # with fewer, a thread costs more to start than it saves

    def cube_blocks(self, jobs: int) -> int:
        return min(jobs, self.target.workers(CoreKind.CUBE) * _BLOCKS_PER_THREAD)

    def gemm_tile(self, plan: Plan, problem: GemmProblem) -> tuple[int, int, int]:
        dtype, threads = FROM_TORCH[problem.dtype], self.target.workers(CoreKind.CUBE)
        return *_best_tile(problem, threads, widens(dtype), uses_amx(dtype)), problem.k

    def attention_key(self, problem: AttentionProblem) -> Key:
        if problem.width <= 128 and _is_short(problem):
            return {"Tile": 64, "Split": 0, "Lag": 0}
        return super().attention_key(problem)

    def forward_attention_key(self, plan: Plan, problem: AttentionProblem, key: Key) -> Key:
        """With no lag, a block's scores stay in the L1 cache until they have been used."""
        return {"Lag": 0}

    def hardware(self, device: torch.device) -> str:
        return instruction_set()


def _is_short(problem: AttentionProblem) -> bool:
    """Whether small blocks gain: one holds it all, or a causal mask hides more."""
    if not problem.is_causal:
        return 1 < problem.queries <= 64 and problem.keys <= 64
    # AMX gains little on a small block's products.
    return problem.queries <= (256 if uses_amx(FROM_TORCH[problem.dtype]) else 512)


@functools.lru_cache(maxsize=4096)
def _best_tile(
    problem: GemmProblem, threads: int, is_widened: bool, has_amx: bool
) -> tuple[int, int]:
    def cost(tile: tuple[int, int]) -> float:
        rows, cols = min(tile[0], problem.m), min(tile[1], problem.n)
        return _gemm_cost(problem, rows, cols, threads, is_widened, has_amx)

    return min(itertools.product(_TILE_SIDES, _TILE_SIDES), key=cost)


def _gemm_cost(
    problem: GemmProblem, rows: int, cols: int, workers: int, is_widened: bool, has_amx: bool
) -> float:
    """One operand is packed into vectors and kept from tile to tile, and the other streams by."""
    lanes, lines, length = (rows, cols, problem.n) if problem.trans_b else (cols, rows, problem.m)
    count = ceil_div(problem.tiles(rows, cols), workers)
    packs = ceil_div(count, ceil_div(length, lines))
    if has_amx:
        packing, streaming, spilling = _AMX_COSTS[problem.dtype.itemsize]
        spills = lanes * problem.k * problem.dtype.itemsize > _AMX_CACHE_BYTES
        each = _amx_extent(lines) * _amx_extent(lanes) + streaming * lines + 2048
        # Cores seldom keep pace, and the last tile's share is lost in waiting.
        return (count + 0.25) * each * (spilling if spills else 1) + packs * packing * lanes
    vectors = ceil_div(lanes, 16)
    # The register block is 6 lines by 4 vectors, and smaller ones do less for each load.
    sums = (lines + (lines % 6 > 0)) * (16 * vectors + 2 * ceil_div(vectors, 4))
    spills = lanes * problem.k * (4 if is_widened else problem.dtype.itemsize) > _CACHE_BYTES
    streaming = _TRANSPOSE_COST if problem.trans_a and not problem.trans_b else _STREAM_COST
    streaming += _WIDEN_COST if is_widened else 0
    each = sums * (1.04 if spills else 1) + streaming * lines + 512
    return count * each + packs * _PACK_COST * lanes


def _amx_extent(size: int) -> int:
    """AMX takes 32 rows or lanes at a time, and 16 or fewer in three quarters of that time."""
    halves = ceil_div(size, 16)
    return 16 * halves + 8 * (halves % 2)
