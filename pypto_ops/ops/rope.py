"""`torch.ops.pypto.rope`."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
from torch import Tensor

from pypto_ops.errors import LaunchError
from pypto_ops.kernels.rows.rope import CELLS, WHOLE_CELLS
from pypto_ops.kernels.rows.rope import rope as kernel
from pypto_ops.planning.policy import policy_for
from pypto_ops.planning.rows import row_parts
from pypto_ops.registry import batching, checks, sharding
from pypto_ops.registry.define import define
from pypto_ops.registry.gradients import sum_to_shape
from pypto_ops.registry.op import Op
from pypto_ops.registry.samples import WIDTHS, WITH_PARAMETERS, Layer, Operand
from pypto_ops.runtime.plan import Plan

_USUAL_HEADS = (64, 128, 256)


def _outputs(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    checks.require_floats("rope", x=x, cos=cos, sin=sin)
    if x.dim() == 0 or x.size(-1) % 2 != 0:
        raise LaunchError(f"pypto.rope needs an even last axis, but x is {list(x.shape)}")
    shape = checks.broadcast_shapes("rope", x.shape, cos.shape, sin.shape)
    dtype = torch.promote_types(torch.result_type(x, cos), torch.result_type(x, sin))
    return x.new_empty(shape, dtype=dtype)


def _plan(
    plan: Plan, out: Tensor, x: Tensor, cos: Tensor, sin: Tensor, transposed: bool = False
) -> None:
    size = x.size(-1)
    is_whole = size in _USUAL_HEADS and policy_for(plan.target).prefers_long_transfers
    cells, span = (WHOLE_CELLS, size) if is_whole else (CELLS, size // 2)
    for part in row_parts(plan, [x, cos, sin], [out], cells, span=span):
        width = size // 2 if is_whole else part.key["Width"]
        key = {"Width": width, "Transposed": transposed, "Whole": is_whole}
        plan.launch(kernel, part.block_dim, key, *part.inputs, *part.outputs, part.tiling)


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


def _reference(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = x.chunk(2, dim=-1)
    return x * cos + torch.cat([-high, low], dim=-1) * sin


def _samples() -> Iterator[tuple[Any, ...]]:
    for (x, tables), width in product(WITH_PARAMETERS, (*WIDTHS[:5], *_USUAL_HEADS)):
        yield Operand((2, 3, 7, width), x), Operand((7, width), tables), Operand((7, width), tables)


def _layer_calls(layer: Layer) -> dict[str, tuple[Any, ...]]:
    table = layer.operand(layer.tokens, layer.head_size)
    return {"rope": (layer.by_head, table, table)}


def _npu_peers(npu: Any, x: Tensor, cos: Tensor, sin: Tensor) -> dict[str, Any]:
    tables = cos[None, None], sin[None, None]
    return {"npu_rotary_mul": lambda: npu.npu_rotary_mul(x, *tables)}


define(
    Op(
        "rope(Tensor x, Tensor cos, Tensor sin) -> Tensor",
        _outputs,
        _plan,
        save=_save,
        backward=_backward,
        vmap=batching.broadcasting("x", "cos", "sin"),
        sharding=sharding.rows,
        reference=_reference,
        samples=_samples,
        trained=(3,),
        layer_calls=_layer_calls,
        npu_peers=_npu_peers,
        summary="`x * cos + cat(-x[..., D/2:], x[..., :D/2]) * sin`",
        operands=(
            "`D`, the last axis, is even. `cos` and `sin` cover all of it, and broadcast and "
            "promote against `x`. For `x` as `[B, H, S, D]` they are `[S, D]` or `[B, 1, S, D]`"
        ),
        sharded_along="any axis but the last",
    )
)
define(
    Op(
        "_rope_backward(Tensor grad, Tensor cos, Tensor sin) -> Tensor",
        _outputs,
        functools.partial(_plan, transposed=True),
        sharding=sharding.rows,
    )
)
