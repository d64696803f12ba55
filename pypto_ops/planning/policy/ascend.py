"""Plans for an Ascend 950, real or simulated, by closed forms of the profiler's cost model."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence

import numpy as np
import torch

from pypto_ops.analysis import caches, costs
from pypto_ops.ir.enums import CoreKind, PipeType
from pypto_ops.kernels.attention import parts
from pypto_ops.kernels.common.share import ceil_div
from pypto_ops.kernels.products import sum_parts
from pypto_ops.kernels.tiling.gemm import HALF_TILE, L0_SLOT_BYTES, L1_SLOT_BYTES
from pypto_ops.planning.policy.base import MAX_GEMM_TILE, AttentionProblem, GemmProblem, Key, Policy
from pypto_ops.runtime.plan import Plan
from pypto_ops.runtime.profiler import profile

_TILE_SIDES = range(MAX_GEMM_TILE, 0, -16)
_HBM_RATE = costs.DEFAULT_CHIP.hbm_bytes_per_cycle
_L2_RATE = costs.L2_BYTES_PER_CYCLE[CoreKind.CUBE]
# A launch that adds up parts, and the trips to memory and back that it cannot hide.
_SECOND_LAUNCH = costs.LAUNCH + 2 * (costs.HBM_LATENCY + costs.L2_LATENCY)
_MERGE_OF_ONE_QUERY, _MERGE_OF_ONE_PART = 600, 30
_HEADS_THAT_FILL_HBM = int(_HBM_RATE / costs.COLD_BYTES_PER_CYCLE)
_SHORTEST_BLOCK = 400  # of attention, which starts two vector functions and waits for two loads
_PARTS_PER_CORE = 32
# In keys. Beside the second, the merge of a part costs next to nothing.
_LEAST_PART, _LARGE_PART = 256, 2048


class AscendPolicy(Policy):
    overlaps_products = True
    prefers_long_transfers = True

    def gemm_tile(self, plan: Plan, problem: GemmProblem) -> tuple[int, int, int]:
        return *_best_tile(problem, self.target.workers(CoreKind.CUBE))[1], problem.k

    def gemm_pieces(self, problem: GemmProblem, rows: int, cols: int) -> tuple[int, int]:
        return _pieces(problem, rows, cols, self.target.workers(CoreKind.CUBE))

    def gains_by_merging(self, merged: GemmProblem, apart: Sequence[GemmProblem]) -> bool:
        cores = self.target.workers(CoreKind.CUBE)
        cycles = sum(costs.LAUNCH + _best_tile(problem, cores)[0] for problem in apart)
        return costs.LAUNCH + _best_tile(merged, cores)[0] <= cycles

    def k_parts(self, problem: GemmProblem) -> int:
        cores = self.target.workers(CoreKind.CUBE)
        most = min(cores // problem.tiles(MAX_GEMM_TILE, MAX_GEMM_TILE), sum_parts.MAX_PARTS)
        count = min(most, problem.k // MAX_GEMM_TILE)
        if count < 2:
            return 1
        split = problem._replace(batch=count, k=ceil_div(problem.k, count), vector_ops=0)
        traffic = 4 * count * problem.m * problem.n * (1 + costs.HBM_WRITE_FACTOR) / _HBM_RATE
        cycles = _best_tile(split, cores)[0] + traffic + _SECOND_LAUNCH
        return count if cycles < _best_tile(problem, cores)[0] else 1

    def cores_per_row(self, rows: int, segments: int) -> int:
        count = min(self.target.workers(CoreKind.VECTOR) // rows, segments // 2)
        return count if count > 1 and segments >= 8 else 1

    def forward_attention_key(self, plan: Plan, problem: AttentionProblem, key: Key) -> Key:
        return {"Lag": 2}

    def attention_waves(self, problem: AttentionProblem, tile: int) -> tuple[int, int]:
        cores = self.target.workers(CoreKind.CUBE)
        if problem.is_causal:
            return _heads_per_wave(problem, tile, cores), 1
        counts = range(1, min(parts.MAX_PARTS, ceil_div(problem.keys, tile)) + 1)
        best = min(counts, key=lambda count: _attention_cycles(problem, tile, count, cores))
        # With heads enough for two waves, the second finds their keys in L2.
        heads = min(ceil_div(2 * cores, ceil_div(problem.queries, tile)), _HEADS_THAT_FILL_HBM)
        return min(heads, _heads_in_l2(problem)) if best == 1 else 1, best

    def paged_parts(self, jobs: int) -> tuple[int, int]:
        """The lengths may be far apart, so long sequences are split even if jobs are plenty."""
        cores = self.target.workers(CoreKind.CUBE)
        most = max(1, min(parts.MAX_PARTS, _PARTS_PER_CORE * cores // jobs))
        return most, min(max(_LEAST_PART * jobs // 2, _LEAST_PART), _LARGE_PART)


class SimPolicy(AscendPolicy):
    """The simulator runs the plans that a 950 would, and tunes by their estimated times."""

    def hardware(self, device: torch.device) -> str:
        return "the cost model"

    def cost(self, run: Callable[[], object], device: torch.device) -> float:
        with profile() as estimates:
            run()
        return estimates.microseconds


def _load_rate(uses: int) -> float:
    """For bytes that are read at `uses` different times. Only the first finds them cold."""
    return uses / (1 / costs.COLD_BYTES_PER_CYCLE + (uses - 1) / _L2_RATE)


# Products


@functools.lru_cache(maxsize=4096)
def _best_tile(problem: GemmProblem, cores: int) -> tuple[float, tuple[int, int]]:
    """Its cycles, and its rows and columns."""
    tallest, widest = map(max, zip(*problem.shapes, strict=True))
    limits = tallest, min(widest, problem.widest_tile)
    sides = (dict.fromkeys(min(x, limit) for x in _TILE_SIDES) for limit in limits)
    times = ((_cycles(problem, m, n, cores), (m, n)) for m, n in itertools.product(*sides))
    return min(times, key=lambda pair: pair[0])


def _pieces(problem: GemmProblem, rows: int, cols: int, cores: int) -> tuple[int, int]:
    """Columns are cut only into halves or quarters, which keeps stores aligned."""
    waves, left = divmod(problem.tiles(rows, cols), cores)
    most = cores // left if waves and left else 1
    across = 4 if most >= 16 else 2 if most >= 4 else 1
    # No piece of the smallest tile may be empty.
    least_rows = min((m - 1) % rows + 1 for m, _ in problem.shapes)
    least_cols = min((n - 1) % cols + 1 for _, n in problem.shapes)
    across = across if across <= least_cols else 1
    return min(most // across, least_rows, ceil_div(rows, 16)), across


def _cycles(problem: GemmProblem, rows: int, cols: int, cores: int) -> float:
    """Of the busiest block."""
    waves, left = divmod(problem.tiles(rows, cols), cores)
    down, across = _pieces(problem, rows, cols, cores)
    last_rows, last_cols = ceil_div(rows, down), ceil_div(cols, across)
    rate = _load_rate(ceil_div(problem.tiles(rows, cols), problem.batch * cores))
    last_loading, last_multiplying, last_draining = _tile_cycles(
        problem, last_rows, last_cols, rate
    )
    line_bytes = problem.k * problem.dtype.itemsize
    first_load = (rows + cols) * min(line_bytes, 512) / _load_rate(1)
    whole = first_load + waves * max(_tile_cycles(problem, rows, cols, rate))
    last = max(last_loading, last_multiplying) if left else 0
    # Each byte of an operand comes from HBM once, and from L2 after that.
    from_hbm = problem.batch * _operand_lines(problem, cols) * line_bytes / _HBM_RATE
    # If HBM holds the whole waves back, the last one still has all its own work to do.
    whole = max(whole, from_hbm * waves * cores / (waves * cores + left))
    return max(whole + last, from_hbm) + last_draining


def _operand_lines(problem: GemmProblem, cols: int) -> float:
    """The rows of A and the columns of B. A follower shares the operand whose size it has."""
    rows = problem.m + sum(m for m, _ in problem.followers if m != problem.m)
    columns = problem.products * sum(n for m, n in problem.shapes if m == problem.m)
    # A narrow tile cuts the rows of B into runs, and a short run costs HBM as much as a longer one.
    is_cut = not problem.trans_b and cols < problem.n
    return rows + columns * max(1, is_cut * costs.SHORTEST_RUN / (cols * problem.dtype.itemsize))


def _tile_cycles(
    problem: GemmProblem, rows: int, cols: int, load_rate: float
) -> tuple[float, float, float]:
    """To load one tile's operands, to multiply them, and to drain and finish the result."""
    size, products = problem.dtype.itemsize, problem.products
    loads = ceil_div(problem.k * size * MAX_GEMM_TILE, L1_SLOT_BYTES)
    steps = ceil_div(problem.k * size * MAX_GEMM_TILE, L0_SLOT_BYTES)
    # An operand whose runs cross K has short ones in a narrow tile.
    shortest = costs.SHORTEST_RUN // size
    lines = max(rows, shortest * problem.trans_a)
    lines += products * max(cols, shortest * (not problem.trans_b))
    loading = lines * problem.k * size / load_rate + (1 + products) * loads * costs.MOVE_START
    fractals = products * 256 * ceil_div(rows, 16) * ceil_div(cols, 16)
    multiplying = fractals * problem.k / costs.CUBE_RATES[size]
    multiplying += max(products, ceil_div(rows, HALF_TILE)) * steps * costs.MATMUL_START
    # L1 has two slots, so each load and the product before it must end before the next can start.
    loading = max(loading, (loading + multiplying + loads * costs.HBM_LATENCY) / 2)
    draining = 4 * products * rows * cols / costs.ON_CHIP_BYTES_PER_CYCLE[PipeType.FIX]
    registers = ceil_div(rows, 2) * ceil_div(4 * cols, costs.REGISTER_BYTES)
    finishing = registers * max(problem.vector_ops * costs.ARITHMETIC, 3 * bool(problem.vector_ops))
    return loading, multiplying, draining + finishing


# Attention


def _attention_cycles(problem: AttentionProblem, tile: int, count: int, cores: int) -> float:
    """Of a forward pass with no causal mask, whose keys are in `count` parts."""
    blocks = ceil_div(ceil_div(problem.keys, tile), count)
    query_tiles = ceil_div(problem.queries, tile)
    waves, left = divmod(problem.heads * query_tiles * count, cores)
    loaded = 2 * tile * problem.width * problem.dtype.itemsize
    rows = 16 * ceil_div(min(problem.queries, tile), 16)
    multiplying = 2 * rows * tile * problem.width / costs.CUBE_RATES[problem.dtype.itemsize]

    def wave(jobs: int) -> float:
        loading = max(loaded / _load_rate(query_tiles), jobs * loaded / query_tiles / _HBM_RATE)
        return blocks * max(multiplying, loading, _SHORTEST_BLOCK)

    merging = _MERGE_OF_ONE_QUERY + count * _MERGE_OF_ONE_PART
    merging *= ceil_div(problem.heads * problem.queries, 2 * cores)
    return waves * wave(cores) + (left and wave(left)) + (count > 1) * (_SECOND_LAUNCH + merging)


def _heads_in_l2(problem: AttentionProblem) -> int:
    head_bytes = 2 * (problem.queries + problem.keys) * problem.width * problem.dtype.itemsize
    return max(1, min(problem.heads, caches.ALWAYS_KEPT // head_bytes))


@functools.lru_cache(maxsize=4096)
def _heads_per_wave(problem: AttentionProblem, tile: int, cores: int) -> int:
    """More heads even out a causal mask's work, and fewer spread the loads from HBM over time."""
    most = min(cores, _heads_in_l2(problem))
    key_bytes = 2 * problem.width * problem.dtype.itemsize  # with its value
    tiles = ceil_div(problem.queries, tile)
    lengths = np.minimum(np.arange(tiles, 0, -1), ceil_div(problem.keys, tile))  # in blocks
    block = 2 * tile * tile * problem.width / costs.CUBE_RATES[problem.dtype.itemsize]

    def cycles(heads: int) -> float:
        whole, left = divmod(problem.heads, heads)
        jobs = np.append(np.tile(lengths.repeat(heads), whole), lengths.repeat(left))
        forward, reverse = np.pad(jobs, (0, -len(jobs) % (2 * cores))).reshape(-1, 2, cores).sum(0)
        # The first wave reads all the keys of its heads.
        waiting = max(0.0, heads * problem.keys * key_bytes / _HBM_RATE - lengths[0] * block)
        return (forward + reverse[::-1]).max() * block + waiting

    return min(range(1, most + 1), key=cycles)
