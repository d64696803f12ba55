"""`torch.ops.pypto.add`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from pypto_ops.errors import LaunchTypeError
from pypto_ops.kernels.pointwise.add import add as kernel
from pypto_ops.planning.elementwise import plan_elementwise
from pypto_ops.registry import batching, library
from pypto_ops.registry.gradients import scaled, sum_to_shape


def _allocate(x: Tensor, y: Tensor, alpha: float = 1) -> Tensor:
    dtype = x.dtype if x.dtype is y.dtype else torch.result_type(x, y)
    if dtype not in library.FLOAT_DTYPES or isinstance(alpha, complex):
        raise LaunchTypeError(
            f"pypto.add gives fp32, bf16 or fp16, but "
            f"x is {x.dtype}, y is {y.dtype} and alpha is {alpha}"
        )
    shape = library.broadcast_shapes("add", x.shape, y.shape)
    # Like torch.add, keep an input's order of axes in memory, such as channels-last.
    for tensor in (x, y):
        if library.same_shape(tensor.shape, shape):
            return torch.empty_like(tensor, dtype=dtype, device=_device(x, y))
    return x.new_empty(shape, dtype=dtype)


def _device(x: Tensor, y: Tensor) -> torch.device:
    """A CPU tensor with no axes goes along with a tensor on any device."""
    return y.device if x.dim() == 0 and x.is_cpu else x.device


def _as_operand(tensor: Tensor, out: Tensor) -> Tensor:
    if tensor.dim() == 0 and tensor.is_cpu and not out.is_cpu:
        tensor = tensor.to(out.device)
    return tensor if tensor.dtype in library.FLOAT_DTYPES else tensor.to(out.dtype)


def _run(x: Tensor, y: Tensor, alpha: float = 1) -> Tensor:
    out = _allocate(x, y, alpha)
    x, y = _as_operand(x, out), _as_operand(y, out)
    dtypes = library.kernel_dtypes(x=x, y=y, out=out)
    for launch in plan_elementwise([x, y], [out]):
        kernel[None, launch.block_dim, launch.key | {"Scaled": alpha != 1}, dtypes](
            *launch.inputs, *launch.outputs, alpha, launch.tiling
        )
    return out


def _save(ctx: Any, inputs: tuple[Tensor, Tensor, float], output: Tensor) -> None:
    x, y, ctx.alpha = inputs
    ctx.shapes = x.shape, y.shape


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    needs_x, needs_y = ctx.needs_input_grad[:2]
    grad_x = sum_to_shape(grad, ctx.shapes[0]) if needs_x else None
    grad_y = scaled(sum_to_shape(grad, ctx.shapes[1]), ctx.alpha) if needs_y else None
    return grad_x, grad_y, None


library.define(
    "add(Tensor x, Tensor y, Scalar alpha=1) -> Tensor",
    _run,
    _allocate,
    _save,
    _backward,
    vmap=batching.broadcasting("x", "y"),
)
