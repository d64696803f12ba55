"""Plans launches of the kernels built on `kernels/rowwise.py`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from pypto_ops.kernels.tiling import rowwise
from pypto_ops.kernels.tiling.gemm import ceil_div
from pypto_ops.planning import gpu_tiles, strides
from pypto_ops.planning.elementwise import vector_cores
from pypto_ops.targets.base import MAX_BLOCK_DIM


@dataclass(frozen=True)
class RowLaunch:
    block_dim: int
    key: dict[str, int]  # a RowKey
    inputs: list[Tensor]
    outputs: list[Tensor]
    tiling: rowwise.RowTiling


def plan_rows(
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    cells: int,
    lines: int = 0,
    *,
    span: int | None = None,
    max_height: int = rowwise.MAX_HEIGHT,
) -> Iterator[RowLaunch]:
    """The launches that fill contiguous `outputs`, a whole row at a time. Inputs broadcast.

    `cells` and `lines` are the kernel's. `span` is the number of columns that a chunk should hold,
    if not all.
    """
    shape = outputs[0].shape
    if outputs[0].numel() == 0:
        return iter(())
    dense = [strides.with_dense_rows(x.expand(shape)) for x in inputs]
    span = span or shape[-1]
    width = next((width for width in rowwise.WIDTHS if width >= span), rowwise.WIDTHS[-1])
    height = min(max_height, rowwise.chunk_shape(width, cells, lines)[0])
    if gpu_tiles.is_gpu(outputs[0]):
        height = gpu_tiles.band_height(width, height)
    return _launches(dense, list(outputs), {"Width": width, "Streamed": span > width}, height)


def _launches(
    inputs: list[Tensor], outputs: list[Tensor], key: dict[str, int], max_height: int
) -> Iterator[RowLaunch]:
    out = outputs[0]
    axes = strides.collapse(strides.axes_of(inputs, out.dim() - 1))
    if len(axes) > 3:
        for i in range(out.size(0)):
            yield from _launches([x[i] for x in inputs], [x[i] for x in outputs], key, max_height)
        return
    outer, inner, rows = axes = strides.pad(axes, 3, len(inputs))
    steps = strides.table(axes, 9)
    cores, matrices = vector_cores(out), outer.size * inner.size
    if gpu_tiles.is_gpu(out):
        cores, height = MAX_BLOCK_DIM, max_height
    else:
        # The shortest bands that still give each core as few of them as can be.
        per_core = ceil_div(matrices * ceil_div(rows.size, max_height), cores)
        height = min(max_height, ceil_div(rows.size, per_core * cores // matrices))
    tiling = rowwise.RowTiling(outer.size, inner.size, rows.size, out.size(-1), height, steps)
    yield RowLaunch(min(cores, rowwise.count_bands(tiling)), key, inputs, outputs, tiling)
