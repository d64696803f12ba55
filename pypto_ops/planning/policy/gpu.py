"""Plans for the `triton` target, where tiles live in registers and in shared memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from pypto_ops.kernels.tiling.gemm import L0_SLOT_BYTES, ceil_div
from pypto_ops.planning.policy.base import MAX_GEMM_TILE, AttentionProblem, GemmProblem, Key, Policy
from pypto_ops.runtime.plan import Plan
from pypto_ops.targets.base import MAX_BLOCK_DIM
from pypto_ops.targets.triton import timing

_Tile = TypeVar("_Tile")
_GEMM_TILES = ((128, 256), (128, 128), (64, 128), (64, 64))
_MIN_SIDE = 16
_BLOCKS_TO_FILL_A_GPU = 128
_BAND_ELEMENTS = 2048


class GpuPolicy(Policy):
    splits_products = False  # Triton cannot slice an accumulator
    can_trap = False
    reads_lengths = False
    has_vector_functions = False

    def row_bands(
        self, matrices: int, rows: int, cols: int, width: int, max_height: int
    ) -> tuple[int, int]:
        height = min(max_height, max(1, _BAND_ELEMENTS // width))
        return 1 << height.bit_length() - 1, MAX_BLOCK_DIM

    def gemm_tile(self, plan: Plan, problem: GemmProblem) -> tuple[int, int, int]:
        # An epilogue and fp32 operands need registers of their own.
        largest = 2 if problem.dtype.itemsize == 4 else 1 if problem.vector_ops else 0
        depth = L0_SLOT_BYTES // MAX_GEMM_TILE // problem.dtype.itemsize
        sizes = [
            (_fitted(m, problem.m), _fitted(n, problem.n), depth) for m, n in _GEMM_TILES[largest:]
        ]
        filling = [size for size in sizes if problem.tiles(*size[:2]) >= _BLOCKS_TO_FILL_A_GPU]
        options = list(dict.fromkeys(filling + sizes[::-1]))[:3]
        if largest == 1 and problem.tiles(*_GEMM_TILES[0]) >= _BLOCKS_TO_FILL_A_GPU:
            # It may spill a few registers in the epilogue, and still be the fastest.
            options[2:] = [(_fitted(128, problem.m), _fitted(256, problem.n), depth)]
        return _tuned(plan, problem, options, problem.tiles(*sizes[-1][:2]))

    def gains_by_merging(self, merged: GemmProblem, apart: Sequence[GemmProblem]) -> bool:
        """Tiles are tuned for one product at a time."""
        return False

    def attention_key(self, problem: AttentionProblem) -> Key:
        """The largest block that stays in registers in the backward pass."""
        return {
            "Tile": 32 if problem.dtype.itemsize == 4 or problem.width > 128 else 64,
            "Split": 0,
            "Lag": 0,
        }

    def forward_attention_key(self, plan: Plan, problem: AttentionProblem, key: Key) -> Key:
        if problem.dtype.itemsize == 4:
            options = [32]
        elif problem.width > 128 or problem.queries <= 64:
            options = [64]
        else:
            # Masks, those of a tail included, take registers that the larger tile does not leave.
            is_roomy = not problem.mask_kind and problem.keys % 128 == 0
            options = [128, 64] if is_roomy else [64, 128]
        return {
            "Tile": _tuned(plan, problem, options, problem.heads * ceil_div(problem.queries, 64))
        }

    def fastest_plan(
        self, plan: Plan, prepare: Callable[[int], Callable[[], object]], device: torch.device
    ) -> int | None:
        count = max(len(options) for _, options in plan.choices)
        return timing.fastest(plan.choices, count, prepare, device)

    def hardware(self, device: torch.device) -> str:
        return super().hardware(device) if device.type == "cuda" else "Triton's interpreter"


def _fitted(side: int, size: int) -> int:
    return min(side, max(_MIN_SIDE, 1 << (size - 1).bit_length()))


def _tuned(plan: Plan, problem: Sequence[object], options: list[_Tile], blocks: int) -> _Tile:
    """Problems whose sizes round up to the same powers of two share one choice."""
    work = [1 << (x - 1).bit_length() if type(x) is int and x else x for x in problem]
    return plan.choose(work, options if blocks >= timing.MIN_TUNED_BLOCKS else options[:1])
