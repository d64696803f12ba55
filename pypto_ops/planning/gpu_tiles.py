"""Tile sizes for the `triton` target, where tiles live in registers and in shared memory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TypeVar

from torch import Tensor
from torch._subclasses import FakeTensor

from pypto_ops.kernels.tiling.gemm import L0_SLOT_BYTES
from pypto_ops.planning.gemm_tiles import MAX_TILE, Problem
from pypto_ops.runtime.replay import do_not_replay
from pypto_ops.runtime.selection import target_for

_Tile = TypeVar("_Tile")
_GEMM_TILES = ((128, 256), (128, 128), (64, 128), (64, 64))
_LEAST_SIDE = 16
_BLOCKS_TO_FILL_A_GPU = 128
_BAND_ELEMENTS = 2048


def is_gpu(tensor: Tensor) -> bool:
    return target_for(tensor.device.type).name == "triton"


def gemm_tiles(problem: Problem, layout: object, out: Tensor) -> Iterator[tuple[int, int, int]]:
    """A tile's rows, columns and depth, as `_tuned` gives them."""
    # An epilogue and fp32 operands need registers of their own.
    largest = 2 if problem.element_bytes == 4 else 1 if problem.vector_ops else 0
    depth = L0_SLOT_BYTES // MAX_TILE // problem.element_bytes
    sizes = [
        (_fitted(m, problem.m), _fitted(n, problem.n), depth) for m, n in _GEMM_TILES[largest:]
    ]
    filling = [size for size in sizes if problem.tiles(*size[:2]) >= _BLOCKS_TO_FILL_A_GPU]
    options = list(dict.fromkeys(filling + sizes[::-1]))[:3]
    if largest == 1 and problem.tiles(*_GEMM_TILES[0]) >= _BLOCKS_TO_FILL_A_GPU:
        # It may spill a few registers in the epilogue, and still be the fastest.
        options[2:] = [(_fitted(128, problem.m), _fitted(256, problem.n), depth)]
    return _tuned(options, problem.tiles(*sizes[-1][:2]), problem, layout, out)


def _fitted(side: int, size: int) -> int:
    return min(side, max(_LEAST_SIDE, 1 << (size - 1).bit_length()))


def band_height(width: int, most: int) -> int:
    return 1 << min(most, max(1, _BAND_ELEMENTS // width)).bit_length() - 1


def attention_tile(q: Tensor, width: int) -> int:
    """The largest block that stays in registers, in the backward pass too."""
    return 32 if q.element_size() == 4 or width > 128 else 64


def forward_attention_tiles(
    q: Tensor, keys: int, width: int, mask_kind: int, is_causal: bool
) -> Iterator[int]:
    """As `_tuned` gives them."""
    batches, heads, queries, _ = q.shape
    if q.element_size() == 4:
        options = [32]
    elif width > 128 or queries <= 64:
        options = [64]
    else:
        # Masks, those of a tail included, take registers that the larger tile does not leave.
        is_roomy = not mask_kind and keys % 128 == 0
        options = [128, 64] if is_roomy else [64, 128]
    blocks = batches * heads * -(-queries // 64)
    return _tuned(
        options, blocks, (batches * heads, queries, keys, width), (mask_kind, is_causal), q
    )


def _tuned(
    options: list[_Tile], blocks: int, sizes: Sequence[int], kind: object, operand: Tensor
) -> Iterator[_Tile]:
    """The best option. At first use each comes a few times before it, and is timed as it is run."""
    from pypto_ops.targets.triton import tuning

    if isinstance(operand, FakeTensor) or blocks < tuning.MIN_TUNED_BLOCKS:
        options = options[:1]
    work = ([(size - 1).bit_length() for size in sizes], kind)
    for option, is_final in tuning.trials(work, options, operand.device):
        if not is_final:
            do_not_replay()
        yield option
