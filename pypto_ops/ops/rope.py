"""`torch.ops.pypto.rope`."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from pypto_ops.errors import LaunchError
from pypto_ops.kernels.rows.rope import CELLS
from pypto_ops.kernels.rows.rope import rope as kernel
from pypto_ops.planning.rows import plan_rows
from pypto_ops.registry import batching, library
from pypto_ops.registry.gradients import sum_to_shape


def _allocate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    library.require_floats("rope", x=x, cos=cos, sin=sin)
    if x.dim() == 0 or x.size(-1) % 2 != 0:
        raise LaunchError(f"pypto.rope needs an even last axis, but x is {list(x.shape)}")
    shape = library.broadcast_shapes("rope", x.shape, cos.shape, sin.shape)
    dtype = torch.promote_types(torch.result_type(x, cos), torch.result_type(x, sin))
    return x.new_empty(shape, dtype=dtype)


def _run(x: Tensor, cos: Tensor, sin: Tensor, transposed: bool = False) -> Tensor:
    out = _allocate(x, cos, sin)
    dtypes = library.kernel_dtypes(x=x, cos=cos, sin=sin, out=out)
    for launch in plan_rows([x, cos, sin], [out], CELLS, span=x.size(-1) // 2):
        key = {"Width": launch.key["Width"], "Transposed": transposed}
        kernel[None, launch.block_dim, key, dtypes](*launch.inputs, *launch.outputs, launch.tiling)
    return out


def _save(ctx: Any, inputs: tuple[Tensor, Tensor, Tensor], output: Tensor) -> None:
    x, cos, sin = inputs
    ctx.x = x.shape, x.dtype
    ctx.save_for_backward(x if cos.requires_grad or sin.requires_grad else None, cos, sin)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    ops = torch.ops.pypto
    x, cos, sin = ctx.saved_tensors
    needs_x, needs_cos, needs_sin = ctx.needs_input_grad
    grad_x = grad_cos = grad_sin = None
    if needs_x:
        grad_x = sum_to_shape(ops._rope_backward(grad, cos, sin), *ctx.x)
    # The op is linear in its two tables, so their gradients are the op with `grad` as one of them.
    if needs_cos:
        grad_cos = sum_to_shape(ops.rope(x, grad, x.new_zeros(())), cos.shape, cos.dtype)
    if needs_sin:
        grad_sin = sum_to_shape(ops.rope(x, x.new_zeros(()), grad), sin.shape, sin.dtype)
    return grad_x, grad_cos, grad_sin


library.define(
    "rope(Tensor x, Tensor cos, Tensor sin) -> Tensor",
    _run,
    _allocate,
    _save,
    _backward,
    vmap=batching.broadcasting("x", "cos", "sin"),
)
library.define(
    "_rope_backward(Tensor grad, Tensor cos, Tensor sin) -> Tensor",
    functools.partial(_run, transposed=True),
    _allocate,
)
