"""`torch.ops.pypto.add_rms_norm`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from pypto_ops.kernels.rows.add_rms_norm import CELLS, LINES
from pypto_ops.kernels.rows.add_rms_norm import add_rms_norm as kernel
from pypto_ops.ops.norm import check_norm
from pypto_ops.planning.rows import plan_rows
from pypto_ops.registry import autocast, batching, library
from pypto_ops.registry.gradients import needed, sum_to_shape


def _allocate(
    x: Tensor, residual: Tensor, weight: Tensor | None = None, eps: float = 1e-6
) -> tuple[Tensor, Tensor]:
    library.require_floats("add_rms_norm", x=x, residual=residual)
    shape = library.broadcast_shapes("add_rms_norm", x.shape, residual.shape)
    total = x.new_empty(shape, dtype=torch.result_type(x, residual))
    check_norm("add_rms_norm", total, weight=weight)
    return torch.empty_like(total), total


def _run(
    x: Tensor, residual: Tensor, weight: Tensor | None = None, eps: float = 1e-6
) -> tuple[Tensor, Tensor]:
    out, total = _allocate(x, residual, weight)
    key = {"HasWeight": weight is not None}
    weight = library.dense_or(weight, out)
    dtypes = library.kernel_dtypes(x=x, residual=residual, weight=weight, out=out)
    for launch in plan_rows([x, residual], [out, total], CELLS, LINES):
        kernel[None, launch.block_dim, launch.key | key, dtypes](
            *launch.inputs, weight, *launch.outputs, eps, launch.tiling
        )
    return out, total


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, residual, weight, ctx.eps = inputs
    ctx.terms = [(term.shape, term.dtype) for term in (x, residual)]
    ctx.save_for_backward(output[1], weight)


def _backward(ctx: Any, grad: Tensor, grad_total: Tensor) -> tuple[Tensor | None, ...]:
    total, weight = ctx.saved_tensors
    *needs_terms, needs_weight = needed(ctx, 3)
    grad_total, grad_weight = torch.ops.pypto._norm_backward(
        grad, total, grad_total, weight, ctx.eps, False, needs_weight
    )
    grad_terms = [
        sum_to_shape(grad_total, *term) if needs else None
        for term, needs in zip(ctx.terms, needs_terms, strict=True)
    ]
    return *grad_terms, grad_weight if needs_weight else None, None


library.define(
    "add_rms_norm(Tensor x, Tensor residual, Tensor? weight=None, float eps=1e-6) "
    "-> (Tensor, Tensor)",
    _run,
    _allocate,
    _save,
    _backward,
    autocast=autocast.widen("residual"),
    vmap=batching.broadcasting("x", "residual"),
)
