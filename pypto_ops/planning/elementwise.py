"""Plans launches of the kernels built on `kernels/tiling/elementwise.py`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from pypto_ops.kernels.tiling.elementwise import CHUNK, WIDTHS, ElementwiseTiling
from pypto_ops.planning import strides
from pypto_ops.planning.part import Part
from pypto_ops.planning.policy import policy_for
from pypto_ops.runtime.plan import Plan


def elementwise_parts(
    plan: Plan, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
) -> list[Part]:
    """The launches that fill `outputs`, which are dense and laid out alike. Inputs broadcast."""
    out = outputs[0]
    if out.numel() == 0:
        return []
    tensors = [*(x if x.shape == out.shape else x.expand(out.shape) for x in inputs), *outputs]
    if not out.is_contiguous():
        order = sorted(range(out.dim()), key=out.stride, reverse=True)
        tensors = [tensor.permute(order) for tensor in tensors]
    if out.dim() == 0 or tensors[-1].size(-1) == 1:
        tensors = [torch.atleast_1d(tensor.squeeze()) for tensor in tensors]
    strides.require_contiguous(tensors[len(inputs) :])
    dense = [strides.with_dense_rows(plan, x) for x in tensors[: len(inputs)]]
    return list(_parts(plan, dense, tensors[len(inputs) :]))


def _parts(plan: Plan, inputs: list[Tensor], outputs: list[Tensor]) -> Iterator[Part]:
    out = outputs[0]
    axes = strides.collapse(strides.axes_of(inputs, out.dim()))
    if len(axes) > 3:
        for i in range(out.size(0)):
            yield from _parts(plan, [x[i] for x in inputs], [x[i] for x in outputs])
        return
    batch, rows, cols = strides.pad(axes, 3, len(inputs))
    tiling = ElementwiseTiling(batch.size, rows.size, cols.size, strides.table([batch, rows], 6))
    width = next((w for w in WIDTHS if w >= cols.size and rows.size > 1), CHUNK)
    block_dim = policy_for(plan.target).vector_blocks(out.numel())
    yield Part(block_dim, {"Width": width}, inputs, outputs, tiling)
