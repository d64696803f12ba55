"""`torch.ops.pypto.add`."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
from torch import Tensor

from pypto_ops.errors import LaunchTypeError
from pypto_ops.kernels.pointwise.add import add as kernel
from pypto_ops.planning.elementwise import elementwise_parts
from pypto_ops.registry import batching, checks, sharding
from pypto_ops.registry.define import define
from pypto_ops.registry.gradients import scaled, sum_to_shape
from pypto_ops.registry.op import Op
from pypto_ops.registry.samples import FLOATS, WIDTHS, Operand
from pypto_ops.runtime.plan import Plan


def add_outputs(x: Tensor, y: Tensor, alpha: float) -> Tensor:
    dtype = x.dtype if x.dtype is y.dtype else torch.result_type(x, y)
    if dtype not in checks.FLOAT_DTYPES or isinstance(alpha, complex):
        raise LaunchTypeError(
            f"pypto.add gives fp32, bf16 or fp16, but "
            f"x is {x.dtype}, y is {y.dtype} and alpha is {alpha}"
        )
    shape = checks.broadcast_shapes("add", x.shape, y.shape)
    # Like torch.add, keep an input's order of axes in memory, such as channels-last.
    for tensor in (x, y):
        if checks.same_shape(tensor.shape, shape):
            return checks.empty_like(tensor, dtype, _device(x, y))
    return x.new_empty(shape, dtype=dtype)


def _device(x: Tensor, y: Tensor) -> torch.device:
    """A CPU tensor with no axes goes along with a tensor on any device."""
    return y.device if x.dim() == 0 and x.is_cpu else x.device


def plan_add(plan: Plan, out: Tensor, x: Tensor, y: Tensor, alpha: float) -> None:
    terms = [t if t.dtype in checks.FLOAT_DTYPES else plan.contiguous(t, out.dtype) for t in (x, y)]
    for part in elementwise_parts(plan, terms, [out]):
        key = part.key | {"Scaled": alpha != 1}
        plan.launch(kernel, part.block_dim, key, *part.inputs, *part.outputs, alpha, part.tiling)


def _save(ctx: Any, inputs: tuple[Tensor, Tensor, float], output: Tensor) -> None:
    x, y, ctx.alpha = inputs
    ctx.shapes = x.shape, y.shape


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    needs_x, needs_y = ctx.needs_input_grad[:2]
    grad_x = sum_to_shape(grad, ctx.shapes[0]) if needs_x else None
    grad_y = scaled(sum_to_shape(grad, ctx.shapes[1]), ctx.alpha) if needs_y else None
    return grad_x, grad_y, None


def _reference(x: Tensor, y: Tensor, alpha: float) -> Tensor:
    return torch.add(x, y, alpha=alpha)


def _samples() -> Iterator[tuple[Any, ...]]:
    for x, y, width, alpha in product(FLOATS, FLOATS, WIDTHS, (1, 0.5)):
        yield Operand((5, width), x), Operand((width,), y), alpha


define(
    Op(
        "add(Tensor x, Tensor y, Scalar alpha=1) -> Tensor",
        add_outputs,
        plan_add,
        save=_save,
        backward=_backward,
        vmap=batching.broadcasting("x", "y"),
        sharding=sharding.elementwise,
        reference=_reference,
        samples=_samples,
        trained=(2,),
        layer_calls=lambda layer: {"add": (layer.rows, layer.rows)},
        summary="`x + alpha * y`",
        operands="Broadcasts and promotes. One operand may be an integer or bool tensor",
        sharded_along="any axis",
    )
)
