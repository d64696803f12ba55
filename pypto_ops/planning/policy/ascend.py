"""Plans for an Ascend 950, real or simulated."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable

import torch

from pypto_ops.analysis import costs
from pypto_ops.ir.enums import CoreKind, PipeType
from pypto_ops.kernels.products.linear import CHUNK_ROWS
from pypto_ops.kernels.tiling.gemm import L0_SLOT_BYTES, L1_SLOT_BYTES, ceil_div
from pypto_ops.planning.policy.base import MAX_GEMM_TILE, GemmProblem, Policy
from pypto_ops.runtime.plan import Plan
from pypto_ops.runtime.profiler import profile

_TILE_SIDES = range(MAX_GEMM_TILE, 0, -16)


class AscendPolicy(Policy):
    def gemm_tile(self, plan: Plan, problem: GemmProblem) -> tuple[int, int, int]:
        return *_best_tile(problem, self.target.workers(CoreKind.CUBE)), problem.k


class SimPolicy(AscendPolicy):
    """The simulator runs the plans that a 950 would, and tunes by their estimated times."""

    def hardware(self, device: torch.device) -> str:
        return "the cost model"

    def cost(self, run: Callable[[], object], device: torch.device) -> float:
        with profile() as estimates:
            run()
        return estimates.microseconds


@functools.lru_cache(maxsize=4096)
def _best_tile(problem: GemmProblem, cores: int) -> tuple[int, int]:
    return min(
        itertools.product(_TILE_SIDES, _TILE_SIDES),
        key=lambda tile: _cycles(problem, min(tile[0], problem.m), min(tile[1], problem.n), cores),
    )


def _cycles(problem: GemmProblem, rows: int, cols: int, workers: int) -> float:
    """What `pypto_ops.profile` would estimate for the busiest block, in closed form."""
    count, depth = problem.tiles(rows, cols), problem.k * problem.dtype.itemsize
    blocks = min(count, workers)
    loads = ceil_div(depth * MAX_GEMM_TILE, L1_SLOT_BYTES)
    steps = ceil_div(depth * MAX_GEMM_TILE, L0_SLOT_BYTES)

    # Each byte of an operand comes from HBM once, and from L2 after that.
    missed = problem.batch * (problem.m + problem.n) * depth / count
    loading = (rows + cols) * depth / costs.L2_BYTES_PER_CYCLE[CoreKind.CUBE]
    loading += 2 * loads * costs.MOVE_START
    loading = max(loading, missed * blocks / costs.DEFAULT_CHIP.hbm_bytes_per_cycle)
    fractals = 256 * ceil_div(rows, 16) * ceil_div(cols, 16)
    multiplying = fractals * problem.k / costs.CUBE_RATES[problem.dtype.itemsize]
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
