"""`torch.ops.pypto.layer_norm` and `rms_norm`, and the private ops for their gradients.

The private `_rms_norm_plus_one` scales by `1 + weight`, as Gemma does. The backend puts it in.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pypto_ops.errors import LaunchError
from pypto_ops.kernels.rows import norm, norm_backward
from pypto_ops.kernels.tiling import rowwise
from pypto_ops.ops.sum_rows import plan_sum_rows
from pypto_ops.planning import strides
from pypto_ops.planning.rows import row_parts
from pypto_ops.registry import autocast, batching, checks, sharding
from pypto_ops.registry.define import define
from pypto_ops.registry.gradients import needed, sum_to_shape
from pypto_ops.registry.op import Op
from pypto_ops.registry.samples import WIDE_ROW, WIDTHS, WITH_PARAMETERS, Operand
from pypto_ops.registry.sharding import Sharding
from pypto_ops.runtime.plan import Plan


def check_norm(op: str, x: Tensor, **vectors: Tensor | None) -> None:
    checks.require_floats(op, x=x, **vectors)
    if x.dim() == 0:
        raise LaunchError(f"pypto.{op} needs an axis to normalize, but x has none")
    for name, vector in vectors.items():
        if vector is not None and not checks.same_shape(vector.shape, x.shape[-1:]):
            raise LaunchError(
                f"pypto.{op} needs {name} as [{x.size(-1)}], the last axis of x, "
                f"got {list(vector.shape)}"
            )


def _layer_outputs(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    check_norm("layer_norm", x, weight=weight, bias=bias)
    return x.new_empty(x.shape)


def _rms_outputs(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    check_norm("rms_norm", x, weight=weight)
    return x.new_empty(x.shape)


def _plan_layer(
    plan: Plan,
    out: Tensor,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    centered: bool = True,
    adds_one: bool = False,
) -> None:
    key = {"Centered": centered, "HasWeight": weight is not None, "HasBias": bias is not None}
    weight, bias = (strides.dense_or(plan, vector, out) for vector in (weight, bias))
    is_narrow = all(tensor.itemsize == 2 for tensor in (x, weight, bias))
    for part in row_parts(plan, [x], [out], norm.CELLS, norm.LINES, fits_wide_rows=is_narrow):
        args = *part.inputs, weight, bias, *part.outputs, eps, int(adds_one), part.tiling
        plan.launch(norm.norm, part.block_dim, part.key | key, *args)


def _plan_rms(
    plan: Plan, out: Tensor, x: Tensor, weight: Tensor | None, eps: float, adds_one: bool = False
) -> None:
    _plan_layer(plan, out, x, weight, None, eps, centered=False, adds_one=adds_one)


def _backward_outputs(
    grad: Tensor,
    x: Tensor,
    extra: Tensor | None,
    weight: Tensor | None,
    eps: float,
    centered: bool,
    for_weight: bool,
) -> tuple[Tensor, Tensor]:
    """The gradient of x, plus `extra`, and that of the weight, which is empty unless asked for."""
    checks.require_one_float_dtype("_norm_backward", grad=grad, x=x, extra=extra)
    check_norm("_norm_backward", x, weight=weight)
    like = x if weight is None else weight
    return x.new_empty(x.shape), like.new_empty(x.size(-1) if for_weight else 0)


def _plan_backward(
    plan: Plan,
    outputs: tuple[Tensor, Tensor],
    grad: Tensor,
    x: Tensor,
    extra: Tensor | None,
    weight: Tensor | None,
    eps: float,
    centered: bool,
    for_weight: bool,
    adds_one: bool = False,
) -> None:
    out, grad_weight = outputs
    if out.numel() == 0:
        plan.fill(grad_weight, 0)
        return
    key = {"Centered": centered, "HasWeight": weight is not None}
    key |= {"HasExtra": extra is not None, "HasParts": for_weight}
    weight, matrix = strides.dense_or(plan, weight, out), (-1, x.size(-1))
    inputs = [
        plan.reshape(t.expand(x.shape), matrix) for t in (grad, x, out if extra is None else extra)
    ]
    # A band's rows are added up in turn, which is accurate only if they are few.
    (part,) = row_parts(
        plan, inputs, [out.view(matrix)], norm_backward.CELLS, norm_backward.LINES, max_height=16
    )
    bands = rowwise.count_bands(part.tiling) if for_weight else 0
    sums = plan.empty((bands, x.size(-1)), torch.float32)
    args = *part.inputs, weight, out, sums, eps, int(adds_one), part.tiling
    plan.launch(norm_backward.norm_backward, part.block_dim, part.key | key, *args)
    if for_weight:
        plan_sum_rows(plan, grad_weight, sums)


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


def _backward_rms(ctx: Any, grad: Tensor, op: str = "_norm_backward") -> tuple[Tensor | None, ...]:
    x, weight = ctx.saved_tensors
    _, needs_weight = needed(ctx, 2)
    grad_x, grad_weight = getattr(torch.ops.pypto, op)(
        grad, x, None, weight, ctx.eps, False, needs_weight
    )
    return grad_x, grad_weight if needs_weight else None, None


def _backward_sharding(*args: Any) -> Sharding:
    rows, for_weight = sharding.rows(*args), args[-1]
    return Sharding(rows.inputs, [*rows.outputs, [None] if for_weight else None])


def _widened(x: Tensor, *vectors: Tensor | None) -> list[Any]:
    """PyTorch's norms do not take every mixture of dtypes."""
    if all(vector is None or vector.dtype is x.dtype for vector in vectors):
        return [x, *vectors]
    return [None if t is None else t.float() for t in (x, *vectors)]


def _layer_reference(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    wide, weight, bias = _widened(x, weight, bias)
    return F.layer_norm(wide, x.shape[-1:], weight, bias, eps).to(x.dtype)


def rms_reference(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    wide, weight = _widened(x, weight)
    return F.rms_norm(wide, x.shape[-1:], weight, eps).to(x.dtype)


def norm_samples(inputs: int, parameters: int) -> Iterator[tuple[Any, ...]]:
    for (x, p), width in product(WITH_PARAMETERS, (*WIDTHS, WIDE_ROW)):
        for chosen in product((Operand((width,), p), None), repeat=parameters):
            yield *[Operand((5, width), x)] * inputs, *chosen


define(
    Op(
        "layer_norm(Tensor x, Tensor? weight=None, Tensor? bias=None, float eps=1e-5) -> Tensor",
        _layer_outputs,
        _plan_layer,
        save=_save_layer,
        backward=_backward_layer,
        autocast=autocast.widen("x"),
        vmap=batching.broadcasting("x"),
        sharding=sharding.rows,
        reference=_layer_reference,
        samples=functools.partial(norm_samples, inputs=1, parameters=2),
        trained=(3, 1),
        layer_calls=lambda layer: {"layer_norm": (layer.rows, layer.vector, layer.vector)},
        summary="`F.layer_norm` over the last axis",
        operands=(
            "`weight` and `bias` are `[x.size(-1)]`, in any of the three dtypes. The result has "
            "the dtype of `x`. A mean far from zero costs no accuracy, as long as a row's sum "
            "fits in fp32"
        ),
        sharded_along="any axis but the last",
    )
)
define(
    Op(
        "rms_norm(Tensor x, Tensor? weight=None, float eps=1e-6) -> Tensor",
        _rms_outputs,
        _plan_rms,
        save=_save_rms,
        backward=_backward_rms,
        autocast=autocast.widen("x"),
        vmap=batching.broadcasting("x"),
        sharding=sharding.rows,
        reference=rms_reference,
        samples=functools.partial(norm_samples, inputs=1, parameters=1),
        trained=(2, 1),
        layer_calls=lambda layer: {"rms_norm": (layer.rows, layer.vector)},
        npu_peers=lambda npu, *args: {"npu_rms_norm": lambda: npu.npu_rms_norm(*args)[0]},
        summary="`F.rms_norm` over the last axis",
        operands=(
            "`weight` is `[x.size(-1)]`, in any of the three dtypes. The result has the dtype of "
            "`x`"
        ),
        sharded_along="any axis but the last",
    )
)
define(
    Op(
        "_rms_norm_plus_one(Tensor x, Tensor weight, float eps) -> Tensor",
        _rms_outputs,
        functools.partial(_plan_rms, adds_one=True),
        save=_save_rms,
        backward=functools.partial(_backward_rms, op="_norm_plus_one_backward"),
        sharding=sharding.rows,
    )
)
for _name, _adds_one in (("_norm_backward", False), ("_norm_plus_one_backward", True)):
    define(
        Op(
            f"{_name}(Tensor grad, Tensor x, Tensor? extra, Tensor? weight, float eps, "
            "bool centered, bool for_weight) -> (Tensor, Tensor)",
            _backward_outputs,
            functools.partial(_plan_backward, adds_one=_adds_one),
            sharding=_backward_sharding,
        )
    )
