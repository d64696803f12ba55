"""`torch.ops.pypto.layer_norm` and `rms_norm`, and the private op for their gradients."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from pypto_ops.errors import LaunchError
from pypto_ops.kernels.rows import norm, norm_backward
from pypto_ops.kernels.tiling import rowwise
from pypto_ops.ops.sum_rows import sum_rows_into
from pypto_ops.planning.rows import plan_rows
from pypto_ops.registry import autocast, batching, library
from pypto_ops.registry.gradients import as_matrix, needed, sum_to_shape
from pypto_ops.runtime.replay import fp32_scratch


def check_norm(op: str, x: Tensor, **vectors: Tensor | None) -> None:
    library.require_floats(op, x=x, **vectors)
    if x.dim() == 0:
        raise LaunchError(f"pypto.{op} needs an axis to normalize, but x has none")
    for name, vector in vectors.items():
        if vector is not None and not library.same_shape(vector.shape, x.shape[-1:]):
            raise LaunchError(
                f"pypto.{op} needs {name} as [{x.size(-1)}], the last axis of x, "
                f"got {list(vector.shape)}"
            )


def _normalize(
    out: Tensor, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, centered: bool
) -> Tensor:
    key = {"Centered": centered, "HasWeight": weight is not None, "HasBias": bias is not None}
    weight, bias = library.dense_or(weight, out), library.dense_or(bias, out)
    dtypes = library.kernel_dtypes(x=x, weight=weight, bias=bias)
    for launch in plan_rows([x], [out], norm.CELLS, norm.LINES):
        norm.norm[None, launch.block_dim, launch.key | key, dtypes](
            *launch.inputs, weight, bias, *launch.outputs, eps, launch.tiling
        )
    return out


def _allocate_layer(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    check_norm("layer_norm", x, weight=weight, bias=bias)
    return x.new_empty(x.shape)


def _run_layer(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    return _normalize(_allocate_layer(x, weight, bias), x, weight, bias, eps, centered=True)


def _allocate_rms(x: Tensor, weight: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    check_norm("rms_norm", x, weight=weight)
    return x.new_empty(x.shape)


def _run_rms(x: Tensor, weight: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    return _normalize(_allocate_rms(x, weight), x, weight, None, eps, centered=False)


def _allocate_backward(
    grad: Tensor,
    x: Tensor,
    extra: Tensor | None,
    weight: Tensor | None,
    eps: float,
    centered: bool,
    for_weight: bool,
) -> tuple[Tensor, Tensor]:
    """The gradient of x, plus `extra`, and that of the weight, which is empty unless asked for."""
    library.require_one_float_dtype("_norm_backward", grad=grad, x=x, extra=extra)
    check_norm("_norm_backward", x, weight=weight)
    like = x if weight is None else weight
    return x.new_empty(x.shape), like.new_empty(x.size(-1) if for_weight else 0)


def _run_backward(
    grad: Tensor,
    x: Tensor,
    extra: Tensor | None,
    weight: Tensor | None,
    eps: float,
    centered: bool,
    for_weight: bool,
) -> tuple[Tensor, Tensor]:
    out, grad_weight = _allocate_backward(grad, x, extra, weight, eps, centered, for_weight)
    if out.numel() == 0:
        return out, grad_weight.zero_()
    key = {"Centered": centered, "HasWeight": weight is not None}
    key |= {"HasExtra": extra is not None, "HasParts": for_weight}
    weight = library.dense_or(weight, out)
    inputs = [as_matrix(t.expand(x.shape)) for t in (grad, x, out if extra is None else extra)]
    # A band's rows are added up in turn, which is accurate only if they are few.
    (launch,) = plan_rows(
        inputs, [as_matrix(out)], norm_backward.CELLS, norm_backward.LINES, max_height=16
    )
    bands = rowwise.count_bands(launch.tiling) if for_weight else 0
    parts = fp32_scratch(x, bands, x.size(-1))
    dtypes = library.kernel_dtypes(x=x, weight=weight)
    norm_backward.norm_backward[None, launch.block_dim, launch.key | key, dtypes](
        *launch.inputs, weight, out, parts, eps, launch.tiling
    )
    if for_weight:
        sum_rows_into(grad_weight, parts)
    return out, grad_weight


def _save_layer(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, bias, ctx.eps = inputs
    ctx.bias_dtype = None if bias is None else bias.dtype
    ctx.save_for_backward(x, weight)


def _backward_layer(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight = ctx.saved_tensors
    _, needs_weight, needs_bias = needed(ctx, 3)
    grad_x, grad_weight = torch.ops.pypto._norm_backward(
        grad, x, None, weight, ctx.eps, True, needs_weight
    )
    grad_bias = sum_to_shape(grad, x.shape[-1:], ctx.bias_dtype) if needs_bias else None
    return grad_x, grad_weight if needs_weight else None, grad_bias, None


def _save_rms(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, ctx.eps = inputs
    ctx.save_for_backward(x, weight)


def _backward_rms(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight = ctx.saved_tensors
    _, needs_weight = needed(ctx, 2)
    grad_x, grad_weight = torch.ops.pypto._norm_backward(
        grad, x, None, weight, ctx.eps, False, needs_weight
    )
    return grad_x, grad_weight if needs_weight else None, None


library.define(
    "layer_norm(Tensor x, Tensor? weight=None, Tensor? bias=None, float eps=1e-5) -> Tensor",
    _run_layer,
    _allocate_layer,
    _save_layer,
    _backward_layer,
    autocast=autocast.widen("x"),
    vmap=batching.broadcasting("x"),
)
library.define(
    "rms_norm(Tensor x, Tensor? weight=None, float eps=1e-6) -> Tensor",
    _run_rms,
    _allocate_rms,
    _save_rms,
    _backward_rms,
    autocast=autocast.widen("x"),
    vmap=batching.broadcasting("x"),
)
library.define(
    "_norm_backward(Tensor grad, Tensor x, Tensor? extra, Tensor? weight, float eps, "
    "bool centered, bool for_weight) -> (Tensor, Tensor)",
    _run_backward,
    _allocate_backward,
)
