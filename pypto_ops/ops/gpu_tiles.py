"""Tile sizes for the `triton` target, where tiles live in registers and in shared memory."""

from __future__ import annotations

from collections.abc import Iterator

from torch import Tensor
from torch._subclasses import FakeTensor

from pypto_ops.kernels.gemm import L0_SLOT_BYTES
from pypto_ops.ops.gemm_tiles import MAX_TILE, Problem
from pypto_ops.runtime.replay import do_not_replay
from pypto_ops.runtime.selection import target_for

_GEMM_TILES = ((128, 256), (128, 128), (64, 128), (64, 64))
_LEAST_SIDE = 16
_BLOCKS_TO_FILL_A_GPU = 128
_BAND_ELEMENTS = 2048


def is_gpu(tensor: Tensor) -> bool:
    return target_for(tensor.device.type).name == "triton"


def gemm_tiles(problem: Problem, layout: object, out: Tensor) -> Iterator[tuple[int, int, int]]:
    """A tile's rows, columns and depth. At first use each choice comes a few times, for timing."""
    from pypto_ops.targets.triton import tuning

    # An epilogue and fp32 operands need registers of their own.
    largest = 2 if problem.element_bytes == 4 else 1 if problem.vector_ops else 0
    depth = L0_SLOT_BYTES // MAX_TILE // problem.element_bytes
    sizes = [
        (_fitted(m, problem.m), _fitted(n, problem.n), depth) for m, n in _GEMM_TILES[largest:]
    ]
    filling = [size for size in sizes if problem.tiles(*size[:2]) >= _BLOCKS_TO_FILL_A_GPU]
    options = list(dict.fromkeys(filling + sizes[::-1]))[:3]
    if isinstance(out, FakeTensor) or problem.tiles(*sizes[-1][:2]) < tuning.MIN_TUNED_BLOCKS:
        options = options[:1]
    work = ([(size - 1).bit_length() for size in problem], layout)
    for size, is_final in tuning.trials(work, options, out.device):
        if not is_final:
            do_not_replay()
        yield size


def _fitted(side: int, size: int) -> int:
    return min(side, max(_LEAST_SIDE, 1 << (size - 1).bit_length()))


def band_height(width: int, most: int) -> int:
    return 1 << min(most, max(1, _BAND_ELEMENTS // width)).bit_length() - 1


def attention_key(q: Tensor, width: int, has_mask: bool, is_backward: bool) -> dict[str, int]:
    """The largest block that stays in registers."""
    if q.element_size() == 4:
        tile = 32
    elif is_backward:
        tile = 64 if width <= 128 else 32
    else:
        tile = 128 if width <= 128 and not has_mask and q.size(2) > 64 else 64
    return {"Tile": tile, "Split": 0}
