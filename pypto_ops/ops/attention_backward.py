"""`torch.ops.pypto._attention_backward`."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Size, Tensor

from pypto_ops.errors import LaunchError, LaunchTypeError
from pypto_ops.ir.enums import CoreKind
from pypto_ops.kernels.attention.backward import attention_dk_dv, attention_dq
from pypto_ops.kernels.attention.mask_grad import attention_dmask
from pypto_ops.kernels.attention.score_grads import DELTA_ROWS, attention_deltas
from pypto_ops.ops.attention import check, empty_heads, forward_sharding
from pypto_ops.planning import strides
from pypto_ops.planning.attention import AttentionPart, attention_part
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


def _plan(
    plan: Plan,
    grads: tuple[Tensor, ...],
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
) -> None:
    if out.numel() == 0 or k.size(2) == 0:
        for x in grads:
            plan.fill(x, 0)
        return
    dq, dk, dv, dmask = grads
    grad, out = (strides.with_dense_rows(plan, x) for x in (grad, out))
    part = attention_part(plan, q, k, v, mask, out, grad, is_causal, scale)
    if q.dtype is torch.float32 and part.key["Width"] == 128 and part.key["Split"]:
        part = part.with_key(Tile=96)  # the backward kernels keep more operands in L1
    if q.size(3) == 0:  # q and k have been widened, and the kernels must write somewhere
        dq, dk = (plan.empty(x.shape, x.dtype) for x in part.inputs[:2])

    t = part.tiling
    deltas, row_sums = (plan.empty(logsumexp.shape, torch.float32) for _ in range(2))
    shared = (grad, plan.contiguous(logsumexp), deltas, row_sums)
    estimates = _estimate_deltas(plan, part, out, grad)
    query_tiles = t.batches * t.heads * part.tiles(t.queries)
    part.launch(plan, attention_dq, query_tiles, *shared, estimates, dq)
    key_tiles = t.batches * k.size(1) * part.tiles(t.keys)
    part.launch(plan, attention_dk_dv, key_tiles, *shared, dk, dv)
    if needs_mask_grad:
        _plan_mask_grad(plan, part, shared, dmask)


def _estimate_deltas(plan: Plan, part: AttentionPart, out: Tensor, grad: Tensor) -> Tensor:
    t = part.tiling
    deltas = plan.empty(out.shape[:3], torch.float32)
    jobs = t.batches * t.heads * math.ceil(t.queries / DELTA_ROWS)
    block_dim = min(jobs, plan.target.workers(CoreKind.VECTOR))
    plan.launch(attention_deltas, block_dim, {"Width": part.key["Width"]}, out, grad, deltas, t)
    return deltas


def _plan_mask_grad(
    plan: Plan, part: AttentionPart, shared: tuple[Tensor, ...], dmask: Tensor
) -> None:
    batches, heads, rows, keys = (1, 1, 1, 1, *dmask.shape)[-4:]
    if keys == 1:
        plan.fill(dmask, 0)  # a softmax ignores whatever is added to a whole row
        return
    part = part.with_tiling(mask_batches=batches, mask_heads=heads, mask_rows=rows)
    if rows < part.tiling.queries and part.key["Split"]:
        # To be summed over its queries, a block must lie in one vector core.
        part = part.with_key(Split=0, Tile=64, Lag=0)
    jobs = batches * heads * part.tiles(rows) * part.tiles(keys)
    part.launch(plan, attention_dmask, jobs, *shared, dmask)


def _sharding(grad: Size, q: Size, k: Size, v: Size, *args: Any) -> Sharding:
    _, _, mask, _, _, needs_mask_grad = args
    forward = forward_sharding(q, k, v, mask)
    *operands, scores = forward.inputs
    inputs = [operands[0], *operands, *forward.outputs, scores]
    return Sharding(inputs, [*operands, scores if needs_mask_grad else None], evenly=forward.evenly)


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
