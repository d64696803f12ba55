"""`torch.ops.pypto.swiglu`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from pypto_ops.kernels.pointwise import swiglu as kernels
from pypto_ops.planning.elementwise import plan_elementwise
from pypto_ops.registry import batching, library
from pypto_ops.registry.gradients import sum_to_shape


def _allocate(gate: Tensor, up: Tensor) -> Tensor:
    library.require_floats("swiglu", gate=gate, up=up)
    shape = library.broadcast_shapes("swiglu", gate.shape, up.shape)
    return gate.new_empty(shape, dtype=torch.result_type(gate, up))


def _run(gate: Tensor, up: Tensor) -> Tensor:
    out = _allocate(gate, up)
    dtypes = library.kernel_dtypes(gate=gate, up=up, out=out)
    for launch in plan_elementwise([gate, up], [out]):
        kernels.swiglu[None, launch.block_dim, launch.key, dtypes](
            *launch.inputs, *launch.outputs, launch.tiling
        )
    return out


def _allocate_backward(grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    library.require_floats("_swiglu_backward", grad=grad, gate=gate, up=up)
    return grad.new_empty(grad.shape), grad.new_empty(grad.shape)


def _run_backward(grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    outputs = _allocate_backward(grad, gate, up)
    dtypes = library.kernel_dtypes(gate=gate, up=up, grad=grad)
    for launch in plan_elementwise([gate, up, grad], outputs):
        kernels.swiglu_backward[None, launch.block_dim, launch.key, dtypes](
            *launch.inputs, *launch.outputs, launch.tiling
        )
    return outputs


def _save(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    inputs = ctx.saved_tensors
    grads = torch.ops.pypto._swiglu_backward(grad, *inputs)
    return tuple(
        sum_to_shape(full, x.shape, x.dtype) if needs else None
        for full, x, needs in zip(grads, inputs, ctx.needs_input_grad, strict=True)
    )


library.define(
    "swiglu(Tensor gate, Tensor up) -> Tensor",
    _run,
    _allocate,
    _save,
    _backward,
    vmap=batching.broadcasting("gate", "up"),
)
library.define(
    "_swiglu_backward(Tensor grad, Tensor gate, Tensor up) -> (Tensor, Tensor)",
    _run_backward,
    _allocate_backward,
)
