"""`torch.ops.pypto.add_rms_norm`."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from pypto_ops.kernels.rows.add_rms_norm import CELLS, LINES
from pypto_ops.kernels.rows.add_rms_norm import add_rms_norm as kernel
from pypto_ops.ops.norm import check_norm, norm_samples, rms_reference
from pypto_ops.planning import strides
from pypto_ops.planning.rows import row_parts
from pypto_ops.registry import autocast, batching, checks, sharding
from pypto_ops.registry.define import define
from pypto_ops.registry.gradients import needed, sum_to_shape
from pypto_ops.registry.op import Op
from pypto_ops.runtime.plan import Plan


def _outputs(
    x: Tensor, residual: Tensor, weight: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    checks.require_floats("add_rms_norm", x=x, residual=residual)
    shape = checks.broadcast_shapes("add_rms_norm", x.shape, residual.shape)
    total = x.new_empty(shape, dtype=torch.result_type(x, residual))
    check_norm("add_rms_norm", total, weight=weight)
    return total.new_empty(shape), total


def _plan(
    plan: Plan,
    outputs: tuple[Tensor, Tensor],
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    eps: float,
) -> None:
    key = {"HasWeight": weight is not None}
    weight = strides.dense_or(plan, weight, outputs[0])
    is_narrow = all(tensor.itemsize == 2 for tensor in (x, residual, weight, *outputs))
    for part in row_parts(plan, [x, residual], outputs, CELLS, LINES, fits_wide_rows=is_narrow):
        args = *part.inputs, weight, *part.outputs, eps, part.tiling
        plan.launch(kernel, part.block_dim, part.key | key, *args)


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


def _reference(
    x: Tensor, residual: Tensor, weight: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    total = x + residual
    return rms_reference(total, weight, eps), total


def _npu_peers(npu: Any, *args: Any) -> dict[str, Any]:
    # Its second result is each row's reciprocal RMS.
    return {"npu_add_rms_norm": lambda: npu.npu_add_rms_norm(*args)[::2]}


define(
    Op(
        "add_rms_norm(Tensor x, Tensor residual, Tensor? weight=None, float eps=1e-6) "
        "-> (Tensor, Tensor)",
        _outputs,
        _plan,
        save=_save,
        backward=_backward,
        autocast=autocast.widen("residual"),
        vmap=batching.broadcasting("x", "residual"),
        sharding=functools.partial(sharding.along, -1, outputs=2),
        reference=_reference,
        samples=functools.partial(norm_samples, inputs=2, parameters=1),
        trained=(3, 2),
        layer_calls=lambda layer: {"add_rms_norm": (layer.rows, layer.rows, layer.vector)},
        npu_peers=_npu_peers,
        summary="`(rms_norm(x + residual), x + residual)`",
        operands=(
            "`x` and `residual` broadcast and promote, and `weight` is as for `rms_norm`. The sum "
            "is rounded before it is normalized, so the results equal those of the two steps"
        ),
        sharded_along="any axis but the last",
    )
)
