"""The private ops of attention's backward pass."""

from __future__ import annotations

from typing import Any

import torch
from torch import Size, Tensor

from pypto_ops.errors import LaunchError, LaunchTypeError
from pypto_ops.ops.attention import (
    SCORING,
    check,
    check_scoring,
    empty_heads,
    forward_sharding,
    general_sharding,
)
from pypto_ops.planning import strides
from pypto_ops.planning.attention import Scoring, attention_part
from pypto_ops.planning.attention_backward import plan_backward
from pypto_ops.registry import checks
from pypto_ops.registry.define import define
from pypto_ops.registry.op import Op
from pypto_ops.registry.sharding import Sharding
from pypto_ops.runtime.plan import Plan


def _outputs(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
    needs_mask_grad: bool,
) -> tuple[Tensor, ...]:
    check(q, k, v, mask)
    checks.require_one_float_dtype("_attention_backward", grad=grad, q=q, out=out)
    shape = (*q.shape[:3], v.size(3))
    if not (
        checks.same_shape(grad.shape, shape)
        and checks.same_shape(out.shape, shape)
        and checks.same_shape(logsumexp.shape, shape[:3])
        and logsumexp.dtype is torch.float32
    ):
        raise LaunchError(
            f"pypto._attention_backward needs grad and out as {list(shape)}, and logsumexp as "
            f"fp32 {list(shape[:3])}; got {list(grad.shape)}, {list(out.shape)} and "
            f"{logsumexp.dtype} {list(logsumexp.shape)}"
        )
    if not needs_mask_grad:
        return *_empty_grads(q, k, v), q.new_empty(0)
    if mask is None or mask.dtype is torch.bool:
        raise LaunchTypeError("pypto._attention_backward: only an additive mask has a gradient")
    return *_empty_grads(q, k, v), mask.new_empty(mask.shape)


def _empty_grads(*inputs: Tensor) -> list[Tensor]:
    return [empty_heads(x, x.size(3)) for x in inputs]


def _general_outputs(*args: Any) -> tuple[Tensor, ...]:
    """The last output has each query's term in the gradient of its head's sink."""
    grad, q, k, v, out, logsumexp, mask, *options, needs_mask_grad = args
    grads = _outputs(grad, q, k, v, out, logsumexp, mask, False, None, needs_mask_grad)
    check_scoring("attention", scoring := Scoring(*options), q.size(1))
    return *grads, logsumexp.new_empty(0 if scoring.sinks is None else logsumexp.shape)


def _plan(plan: Plan, grads: tuple[Tensor, ...], *args: Any) -> None:
    grad, q, k, v, out, logsumexp, mask, *options, needs_mask_grad = args
    if out.numel() == 0 or k.size(2) == 0:
        for x in grads:
            plan.fill(x, 0)
        return
    scoring = Scoring(*options).simplified(q.size(2), k.size(2))
    grad, out = (strides.for_l1(plan, x) for x in (grad, out))
    part = attention_part(plan, q, k, v, mask, out, grad, scoring)
    dmask = grads[3] if needs_mask_grad else None
    sink_grads = None if scoring.sinks is None else grads[4]
    plan_backward(plan, part, (*grads[:3], dmask, sink_grads), grad, out, logsumexp)


def _sharding(grad: Size, q: Size, k: Size, v: Size, *args: Any) -> Sharding:
    _, _, mask, _, _, needs_mask_grad = args
    forward = forward_sharding(q, k, v, mask)
    *operands, scores = forward.inputs
    inputs = [operands[0], *operands, *forward.outputs, scores]
    return Sharding(inputs, [*operands, scores if needs_mask_grad else None], evenly=forward.evenly)


def _general_sharding(*args: Any) -> Sharding:
    _, q, k, v, _, _, mask, *options, needs_mask_grad = args
    forward = general_sharding(q, k, v, mask, *options, False)
    *operands, scores, sinks, seed = forward.inputs
    inputs = [operands[0], *operands, *forward.outputs, scores, sinks, seed]
    outputs = [*operands, scores if needs_mask_grad else None, sinks and forward.outputs[1]]
    return Sharding(inputs, outputs, evenly=forward.evenly)


define(
    Op(
        "_attention_backward(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor out, "
        "Tensor logsumexp, Tensor? mask, bool is_causal, float? scale, "
        "bool needs_mask_grad=False) -> (Tensor dq, Tensor dk, Tensor dv, Tensor dmask)",
        _outputs,
        _plan,
        sharding=_sharding,
    )
)
define(
    Op(
        "_general_attention_backward(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor out, "
        f"Tensor logsumexp, Tensor? mask, {SCORING}, bool needs_mask_grad) "
        "-> (Tensor dq, Tensor dk, Tensor dv, Tensor dmask, Tensor sink_grads)",
        _general_outputs,
        _plan,
        sharding=_general_sharding,
    )
)
