"""Plans launches of the kernels built on `kernels/rowwise.py`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from pypto_ops.kernels.rowwise import CELL, MAX_HEIGHT, MAX_INPUTS, WIDTHS, RowTiling
from pypto_ops.ops import strides
from pypto_ops.ops.elementwise_plan import vector_cores


@dataclass(frozen=True)
class RowLaunch:
    block_dim: int
    key: dict[str, int]  # a ReductionKey
    inputs: list[Tensor]
    outputs: list[Tensor]
    tiling: RowTiling
    bands: int


def plan_rows(
    inputs: Sequence[Tensor], outputs: Sequence[Tensor], span: int | None = None
) -> Iterator[RowLaunch]:
    """The launches that fill contiguous `outputs`, a whole row at a time. Inputs broadcast.

    `span` is the number of columns that a chunk should hold, if not all.
    """
    shape = outputs[0].shape
    if outputs[0].numel() == 0:
        return iter(())
    dense = [strides.with_dense_rows(x.expand(shape)) for x in inputs]
    return _launches(dense, list(outputs), span or shape[-1])


def _launches(inputs: list[Tensor], outputs: list[Tensor], span: int) -> Iterator[RowLaunch]:
    out = outputs[0]
    axes = strides.collapse(strides.axes_of(inputs, out.dim() - 1))
    if len(axes) > 3:
        for i in range(out.size(0)):
            yield from _launches([x[i] for x in inputs], [x[i] for x in outputs], span)
        return
    outer, inner, rows = axes = strides.pad(axes, 3, len(inputs))
    steps = [axis.strides[i] for i in range(len(inputs)) for axis in axes]
    steps += [0] * (3 * MAX_INPUTS - len(steps))
    tiling = RowTiling(outer.size, inner.size, rows.size, out.size(-1), steps)
    width = next((width for width in WIDTHS if width >= span), CELL)
    bands = outer.size * inner.size * -(-rows.size // min(MAX_HEIGHT, CELL // width))
    key = {"Width": width, "Streamed": int(span > width)}
    yield RowLaunch(min(bands, vector_cores(out)), key, inputs, outputs, tiling, bands)
