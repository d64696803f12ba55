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
    fits_wide_rows: bool = False,
) -> list[Part]:
    """The launches that fill contiguous `outputs`, a whole row at a time. Inputs broadcast.

    `cells` and `lines` are the kernel's. `span` is the number of columns that a chunk should hold,
    if not all. `fits_wide_rows` says that the kernel has room for a chunk that is `WIDE`.
    """
    shape = outputs[0].shape
    if outputs[0].numel() == 0:
        return []
    strides.require_contiguous(outputs)
    dense = [strides.with_dense_rows(plan, x.expand(shape)) for x in inputs]
    key = row_key(span or shape[-1])
    if key["Streamed"] and shape[-1] <= rowwise.WIDE and fits_wide_rows:
        if policy_for(plan.target).prefers_long_transfers:
            key = {"Width": rowwise.WIDE, "Streamed": False}
    height = min(max_height, rowwise.chunk_shape(key["Width"], cells, lines)[0])
    return list(band_parts(plan, dense, list(outputs), shape[-1], key, height))


def row_key(cols: int, max_width: int = rowwise.WIDTHS[-1]) -> dict[str, int]:
    """An empty row counts as streamed, since it has no chunk."""
    widths = [width for width in rowwise.WIDTHS if width <= max_width]
    width = next((width for width in widths if width >= cols), widths[-1])
    return {"Width": width, "Streamed": not 0 < cols <= width}


def band_parts(
    plan: Plan,
    inputs: list[Tensor],
    outputs: list[Tensor],
    cols: int,
    key: dict[str, int],
    max_height: int,
) -> Iterator[Part]:
    """The tensors agree in all axes but the last, along which they are dense."""
    out = outputs[0]
    axes = strides.collapse(strides.axes_of(inputs, out.dim() - 1))
    if len(axes) > 3:
        for i in range(out.size(0)):
            slices = [x[i] for x in inputs], [x[i] for x in outputs]
            yield from band_parts(plan, *slices, cols, key, max_height)
        return
    outer, inner, rows = axes = strides.pad(axes, 3, len(inputs))
    sizes = outer.size * inner.size, rows.size, cols
    height, cores = policy_for(plan.target).row_bands(*sizes, key["Width"], max_height)
    steps = strides.table(axes, 9)
    tiling = rowwise.RowTiling(outer.size, inner.size, rows.size, cols, height, steps)
    yield Part(min(cores, rowwise.count_bands(tiling)), key, inputs, outputs, tiling)
