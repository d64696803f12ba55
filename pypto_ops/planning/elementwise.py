"""Plans launches of the kernels built on `kernels/elementwise.py`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from pypto_ops.ir.enums import CoreKind
from pypto_ops.kernels.tiling.elementwise import CHUNK, WIDTHS, ElementwiseTiling
from pypto_ops.planning import strides
from pypto_ops.runtime.selection import target_for

# With less than this to do, another CPU thread costs more to start than it saves.
_MIN_ELEMENTS_PER_THREAD = 8 * CHUNK


@dataclass(frozen=True)
class ElementwiseLaunch:
    block_dim: int
    key: dict[str, int]  # an ElementwiseKey
    inputs: list[torch.Tensor]
    outputs: list[torch.Tensor]
    tiling: ElementwiseTiling


def vector_cores(out: torch.Tensor) -> int:
    """How many are worth starting to fill `out`."""
    target = target_for(out.device.type)
    least = _MIN_ELEMENTS_PER_THREAD if target.name == "cpu" else CHUNK
    return max(1, min(target.workers(CoreKind.VECTOR), out.numel() // least))


def plan_elementwise(
    inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]
) -> Iterator[ElementwiseLaunch]:
    """The launches that fill `outputs`, which are dense and laid out alike. Inputs broadcast."""
    out = outputs[0]
    if out.numel() == 0:
        return iter(())
    tensors = [*(x if x.shape == out.shape else x.expand(out.shape) for x in inputs), *outputs]
    if not out.is_contiguous():
        order = sorted(range(out.dim()), key=out.stride, reverse=True)
        tensors = [tensor.permute(order) for tensor in tensors]
    if out.dim() == 0 or tensors[-1].size(-1) == 1:
        tensors = [torch.atleast_1d(tensor.squeeze()) for tensor in tensors]
    return _launches(
        [strides.with_dense_rows(x) for x in tensors[: len(inputs)]], tensors[len(inputs) :]
    )


def _launches(
    inputs: list[torch.Tensor], outputs: list[torch.Tensor]
) -> Iterator[ElementwiseLaunch]:
    out = outputs[0]
    axes = strides.collapse(strides.axes_of(inputs, out.dim()))
    if len(axes) > 3:
        for i in range(out.size(0)):
            yield from _launches([x[i] for x in inputs], [x[i] for x in outputs])
        return
    batch, rows, cols = strides.pad(axes, 3, len(inputs))
    tiling = ElementwiseTiling(batch.size, rows.size, cols.size, strides.table([batch, rows], 6))
    width = next((w for w in WIDTHS if w >= cols.size and rows.size > 1), CHUNK)
    yield ElementwiseLaunch(vector_cores(out), {"Width": width}, inputs, outputs, tiling)
