"""`torch.ops.pypto.swiglu`."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pypto_ops.kernels.pointwise import swiglu as kernels
from pypto_ops.planning.elementwise import elementwise_parts
from pypto_ops.registry import batching, checks, sharding
from pypto_ops.registry.define import define
from pypto_ops.registry.gradients import sum_to_shape
from pypto_ops.registry.op import Op
from pypto_ops.registry.samples import FLOATS, WIDTHS, Layer, Operand
from pypto_ops.runtime.plan import Plan


def _outputs(gate: Tensor, up: Tensor) -> Tensor:
    checks.require_floats("swiglu", gate=gate, up=up)
    shape = checks.broadcast_shapes("swiglu", gate.shape, up.shape)
    return gate.new_empty(shape, dtype=torch.result_type(gate, up))


def _plan(plan: Plan, out: Tensor, gate: Tensor, up: Tensor) -> None:
    for part in elementwise_parts(plan, [gate, up], [out]):
        args = *part.inputs, *part.outputs, part.tiling
        plan.launch(kernels.swiglu, part.block_dim, part.key, *args)


def _backward_outputs(grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    checks.require_floats("_swiglu_backward", grad=grad, gate=gate, up=up)
    return grad.new_empty(grad.shape), grad.new_empty(grad.shape)


def _plan_backward(
    plan: Plan, outputs: tuple[Tensor, Tensor], grad: Tensor, gate: Tensor, up: Tensor
) -> None:
    for part in elementwise_parts(plan, [gate, up, grad], outputs):
        args = *part.inputs, *part.outputs, part.tiling
        plan.launch(kernels.swiglu_backward, part.block_dim, part.key, *args)


def _save(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    inputs = ctx.saved_tensors
    grads = torch.ops.pypto._swiglu_backward(grad, *inputs)
    return tuple(
        sum_to_shape(full, x.shape, x.dtype) if needs else None
        for full, x, needs in zip(grads, inputs, ctx.needs_input_grad, strict=True)
    )


def _reference(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def _samples() -> Iterator[tuple[Any, ...]]:
    for dtype, width, rows in product(FLOATS, WIDTHS, (5, 1)):
        yield Operand((5, width), dtype), Operand((rows, width), dtype)


def _layer_calls(layer: Layer) -> dict[str, tuple[Any, ...]]:
    hidden = layer.operand(*layer.batch, layer.tokens, layer.expansion * layer.width)
    return {"swiglu": (hidden, hidden)}


def _npu_peers(npu: Any, gate: Tensor, up: Tensor) -> dict[str, Any]:
    both = torch.cat([gate, up], -1)  # joined outside the timing
    return {"npu_swiglu": lambda: npu.npu_swiglu(both, -1)}


define(
    Op(
        "swiglu(Tensor gate, Tensor up) -> Tensor",
        _outputs,
        _plan,
        save=_save,
        backward=_backward,
        vmap=batching.broadcasting("gate", "up"),
        sharding=sharding.elementwise,
        reference=_reference,
        samples=_samples,
        trained=(2,),
        layer_calls=_layer_calls,
        npu_peers=_npu_peers,
        summary="`silu(gate) * up`",
        operands="Broadcasts and promotes",
        sharded_along="any axis",
    )
)
define(
    Op(
        "_swiglu_backward(Tensor grad, Tensor gate, Tensor up) -> (Tensor, Tensor)",
        _backward_outputs,
        _plan_backward,
        sharding=functools.partial(sharding.elementwise, outputs=2),
    )
)
