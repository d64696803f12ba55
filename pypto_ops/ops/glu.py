"""`torch.ops.pypto.swiglu` and `geglu`. Only the second has an `approximate`."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pypto_ops.errors import LaunchError
from pypto_ops.kernels.common import activations
from pypto_ops.kernels.pointwise import glu as kernels
from pypto_ops.planning.elementwise import elementwise_parts
from pypto_ops.registry import batching, checks, sharding
from pypto_ops.registry.define import define
from pypto_ops.registry.gradients import sum_to_shape
from pypto_ops.registry.op import Op
from pypto_ops.registry.samples import FLOATS, WIDTHS, Layer, Operand
from pypto_ops.runtime.plan import Plan

_ACTIVATIONS = {None: activations.SILU, "none": activations.GELU, "tanh": activations.GELU_TANH}


def _name(approximate: str | None) -> str:
    if approximate not in _ACTIVATIONS:
        raise LaunchError(f"pypto.geglu needs approximate='none' or 'tanh', got {approximate!r}")
    return "swiglu" if approximate is None else "geglu"


def _outputs(gate: Tensor, up: Tensor, approximate: str | None = None) -> Tensor:
    checks.require_floats(name := _name(approximate), gate=gate, up=up)
    shape = checks.broadcast_shapes(name, gate.shape, up.shape)
    return gate.new_empty(shape, dtype=torch.result_type(gate, up))


def _plan(
    plan: Plan, out: Tensor, gate: Tensor, up: Tensor, approximate: str | None = None
) -> None:
    key = {"Activation": _ACTIVATIONS[approximate]}
    for part in elementwise_parts(plan, [gate, up], [out]):
        args = *part.inputs, *part.outputs, part.tiling
        plan.launch(kernels.glu, part.block_dim, part.key | key, *args)


def _backward_outputs(
    grad: Tensor, gate: Tensor, up: Tensor, approximate: str | None = None
) -> tuple[Tensor, Tensor]:
    checks.require_floats(f"_{_name(approximate)}_backward", grad=grad, gate=gate, up=up)
    return grad.new_empty(grad.shape), grad.new_empty(grad.shape)


def _plan_backward(
    plan: Plan,
    outputs: tuple[Tensor, Tensor],
    grad: Tensor,
    gate: Tensor,
    up: Tensor,
    approximate: str | None = None,
) -> None:
    key = {"Activation": _ACTIVATIONS[approximate]}
    for part in elementwise_parts(plan, [gate, up, grad], outputs):
        args = *part.inputs, *part.outputs, part.tiling
        plan.launch(kernels.glu_backward, part.block_dim, part.key | key, *args)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.options = inputs[2:]
    ctx.save_for_backward(*inputs[:2])


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    inputs, ops = ctx.saved_tensors, torch.ops.pypto
    backward = ops._geglu_backward if ctx.options else ops._swiglu_backward
    grads = zip(backward(grad, *inputs, *ctx.options), inputs, ctx.needs_input_grad, strict=False)
    summed = [sum_to_shape(full, x.shape, x.dtype) if needs else None for full, x, needs in grads]
    return *summed, *[None] * len(ctx.options)


def _reference(gate: Tensor, up: Tensor, approximate: str | None = None) -> Tensor:
    return (F.silu(gate) if approximate is None else F.gelu(gate, approximate=approximate)) * up


def _samples() -> Iterator[tuple[Any, ...]]:
    for dtype, width, rows in product(FLOATS, WIDTHS, (5, 1)):
        yield Operand((5, width), dtype), Operand((rows, width), dtype)


def _hidden(layer: Layer) -> tuple[Operand, Operand]:
    hidden = layer.operand(*layer.batch, layer.tokens, layer.expansion * layer.width)
    return hidden, hidden


def _npu_peers(npu: Any, gate: Tensor, up: Tensor) -> dict[str, Any]:
    both = torch.cat([gate, up], -1)  # joined outside the timing
    return {"npu_swiglu": lambda: npu.npu_swiglu(both, -1)}


_record = functools.partial(
    Op,
    outputs=_outputs,
    plan=_plan,
    save=_save,
    backward=_backward,
    vmap=batching.broadcasting("gate", "up"),
    sharding=sharding.elementwise,
    reference=_reference,
    trained=(2,),
    operands="Broadcasts and promotes",
    sharded_along="any axis",
)
define(
    _record(
        "swiglu(Tensor gate, Tensor up) -> Tensor",
        samples=_samples,
        layer_calls=lambda layer: {"swiglu": _hidden(layer)},
        npu_peers=_npu_peers,
        summary="`silu(gate) * up`",
    )
)
define(
    _record(
        'geglu(Tensor gate, Tensor up, str approximate="none") -> Tensor',
        samples=lambda: ((*args, form) for args in _samples() for form in ("none", "tanh")),
        layer_calls=lambda layer: {"geglu": (*_hidden(layer), "tanh")},
        summary="`F.gelu(gate, approximate=approximate) * up`",
    )
)
for _schema in (
    "_swiglu_backward(Tensor grad, Tensor gate, Tensor up) -> (Tensor, Tensor)",
    "_geglu_backward(Tensor grad, Tensor gate, Tensor up, str approximate) -> (Tensor, Tensor)",
):
    _sharding = functools.partial(sharding.elementwise, outputs=2)
    define(Op(_schema, _backward_outputs, _plan_backward, sharding=_sharding))
