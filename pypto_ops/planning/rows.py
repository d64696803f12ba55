"""Plans launches of the kernels built on `kernels/tiling/rowwise.py`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from torch import Tensor

from pypto_ops.kernels.tiling import rowwise
from pypto_ops.planning import strides
from pypto_ops.planning.part import Part
from pypto_ops.planning.policy import policy_for
from pypto_ops.runtime.plan import Plan


def row_parts(
    plan: Plan,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    cells: int,
    lines: int = 0,
    *,
    span: int | None = None,
    max_height: int = rowwise.MAX_HEIGHT,
) -> list[Part]:
    """The launches that fill contiguous `outputs`, a whole row at a time. Inputs broadcast.

    `cells` and `lines` are the kernel's. `span` is the number of columns that a chunk should hold,
    if not all.
    """
    shape = outputs[0].shape
    if outputs[0].numel() == 0:
        return []
    dense = [strides.with_dense_rows(plan, x.expand(shape)) for x in inputs]
    span = span or shape[-1]
    width = next((width for width in rowwise.WIDTHS if width >= span), rowwise.WIDTHS[-1])
    height = min(max_height, rowwise.chunk_shape(width, cells, lines)[0])
    key = {"Width": width, "Streamed": span > width}
    return list(_parts(plan, dense, list(outputs), key, height))


def _parts(
    plan: Plan, inputs: list[Tensor], outputs: list[Tensor], key: dict[str, int], max_height: int
) -> Iterator[Part]:
    out = outputs[0]
    axes = strides.collapse(strides.axes_of(inputs, out.dim() - 1))
    if len(axes) > 3:
        for i in range(out.size(0)):
            yield from _parts(
                plan, [x[i] for x in inputs], [x[i] for x in outputs], key, max_height
            )
        return
    outer, inner, rows = axes = strides.pad(axes, 3, len(inputs))
    sizes = outer.size * inner.size, rows.size, out.size(-1)
    height, cores = policy_for(plan.target).row_bands(*sizes, key["Width"], max_height)
    steps = strides.table(axes, 9)
    tiling = rowwise.RowTiling(outer.size, inner.size, rows.size, out.size(-1), height, steps)
    yield Part(min(cores, rowwise.count_bands(tiling)), key, inputs, outputs, tiling)
