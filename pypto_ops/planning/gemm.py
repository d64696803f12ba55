"""Plans launches of the kernels built on `kernels/gemm.py`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch

from pypto_ops.ir.enums import CoreKind
from pypto_ops.kernels.tiling.gemm import GemmTiling
from pypto_ops.planning import gpu_tiles, strides
from pypto_ops.planning.blocks import cube_blocks
from pypto_ops.planning.gemm_tiles import MAX_TILE, Problem, choose_tiles
from pypto_ops.runtime.selection import target_for
from pypto_ops.runtime.torch_dtypes import FROM_TORCH
from pypto_ops.targets.host.toolchain import uses_amx, widens


@dataclass(frozen=True)
class GemmLaunch:
    block_dim: int
    key: dict[str, int]  # a GemmKey
    inputs: list[torch.Tensor]  # a, b and the extras
    outputs: list[torch.Tensor]
    tiling: GemmTiling
    split: int

    @property
    def epilogue_key(self) -> dict[str, int]:
        return self.key | {"Split": self.split}


def plan_gemm(
    a: torch.Tensor,
    b: torch.Tensor,
    extras: Sequence[torch.Tensor],
    outputs: Sequence[torch.Tensor],
    columns: Sequence[torch.Tensor] = (),
    vector_ops: int = 0,
) -> Iterator[GemmLaunch]:
    """The launches that fill contiguous `outputs`, of shape [..., M, N], from `a @ b`.

    Batch axes broadcast, and so do `extras`, the other inputs of an epilogue. `columns` are further
    extras that have one value per row. `vector_ops`, the epilogue's rough length, guides tiling.
    While a GPU is being tuned, launches repeat: the caller must run each before taking the next.
    """
    *batch, m, n = shape = outputs[0].shape
    if outputs[0].numel() == 0:
        return iter(())
    if a.size(-1) == 0:
        a, b = a.new_zeros(m, 1), b.new_zeros(1, n)
    a, b = (_as_operand(x.expand(*batch, *x.shape[-2:])) for x in (a, b))
    extras = [strides.with_dense_rows(extra.expand(shape)) for extra in extras]
    extras += [column.expand(*batch, m, 1) for column in columns]
    return _launches([a, b, *extras], list(outputs), vector_ops)


def _as_operand(matrix: torch.Tensor) -> torch.Tensor:
    return matrix if matrix.stride(-2) == 1 else strides.with_dense_rows(matrix)


def _launches(
    inputs: list[torch.Tensor], outputs: list[torch.Tensor], vector_ops: int
) -> Iterator[GemmLaunch]:
    a, b, *extras = inputs
    trans_a = not strides.is_dense_along(a, -1)
    trans_b = not strides.is_dense_along(b, -1) or (b.size(-1) == 1 and b.stride(-2) == 1)
    batch = strides.collapse(strides.axes_of(inputs, a.dim() - 2))
    rows = strides.Axis(a.size(-2), (a.stride(-2), 0, *(extra.stride(-2) for extra in extras)))
    # A batch that shares one B is one taller product.
    if batch and not trans_a and batch[-1].strides[1] == 0:
        if taller := strides.merge(batch[-1], rows):
            batch, rows = batch[:-1], taller
    if len(batch) > 2:
        for i in range(a.size(0)):
            yield from _launches([x[i] for x in inputs], [x[i] for x in outputs], vector_ops)
        return

    outer, inner = strides.pad(batch, 2, len(inputs))
    m, (k, n) = rows.size, b.shape[-2:]
    target = target_for(a.device.type)
    matrices = outer.size * inner.size
    problem = Problem(matrices, m, n, k, a.element_size(), vector_ops, trans_b, trans_a)
    if target.name == "cpu":
        dtype = FROM_TORCH[a.dtype]
        problem = problem._replace(is_widened=widens(dtype), has_amx=uses_amx(dtype))
    pitches = (
        a.stride(-1) if trans_a else rows.strides[0],
        b.stride(-1 if trans_b else -2),
        *rows.strides[2:],
    )
    steps = strides.table([outer, inner, strides.Axis(m, pitches)], 12)
    key = {"TransA": int(trans_a), "TransB": int(trans_b), "TileM": MAX_TILE, "TileN": MAX_TILE}
    workers, is_gpu = target.workers(CoreKind.CUBE), target.name == "triton"
    choices: Iterable[tuple[int, int, int]]
    if is_gpu:
        choices = gpu_tiles.gemm_tiles(problem, (trans_a, trans_b), outputs[0])
    else:
        choices = [(*choose_tiles(problem, workers, target.name == "cpu")[:2], k)]
    for tiles in choices:
        tiling = GemmTiling(outer.size, inner.size, m, n, k, *tiles, steps)
        block_dim = cube_blocks(target, problem.tiles(*tiles[:2]))
        yield GemmLaunch(block_dim, key, inputs, outputs, tiling, split=int(not is_gpu))
