"""`torch.ops.pypto._attention_backward`."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from pypto_ops.errors import LaunchError, LaunchTypeError
from pypto_ops.ir.enums import CoreKind
from pypto_ops.kernels.attention.attention_backward import attention_dk_dv, attention_dq
from pypto_ops.kernels.attention.attention_dmask import attention_dmask
from pypto_ops.kernels.attention.score_grads import DELTA_ROWS, attention_deltas
from pypto_ops.ops.attention import check, empty_heads
from pypto_ops.planning import attention as attention_plan
from pypto_ops.planning import strides
from pypto_ops.planning.attention import Plan
from pypto_ops.registry import library
from pypto_ops.runtime.replay import fp32_scratch
from pypto_ops.runtime.selection import target_for
from pypto_ops.runtime.torch_dtypes import FROM_TORCH


def _allocate(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
    needs_mask_grad: bool = False,
) -> tuple[Tensor, ...]:
    check(q, k, v, mask)
    library.require_one_float_dtype("_attention_backward", grad=grad, q=q, out=out)
    shape = (*q.shape[:3], v.size(3))
    if not (
        library.same_shape(grad.shape, shape)
        and library.same_shape(out.shape, shape)
        and library.same_shape(logsumexp.shape, shape[:3])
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


def _run(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
    needs_mask_grad: bool = False,
) -> tuple[Tensor, ...]:
    grads = _allocate(grad, q, k, v, out, logsumexp, mask, is_causal, scale, needs_mask_grad)
    if out.numel() == 0 or k.size(2) == 0:
        return tuple(x.zero_() for x in grads)
    dq, dk, dv, dmask = grads
    grad, out = map(strides.with_dense_rows, (grad, out))
    plan = attention_plan.plan_attention(q, k, v, mask, out, grad, is_causal, scale)
    if q.dtype is torch.float32 and plan.key["Width"] == 128 and plan.key["Split"]:
        plan = plan.with_key(Tile=96)  # the backward kernels keep more operands in L1
    if q.size(3) == 0:
        dq, dk = _empty_grads(*plan.inputs[:2])  # the plan has widened q and k

    t = plan.tiling
    deltas, totals = (fp32_scratch(q, *logsumexp.shape) for _ in range(2))
    shared = (grad, logsumexp.contiguous(), deltas, totals)
    query_tiles = t.batches * t.heads * plan.tiles(t.queries)
    plan.launch(attention_dq, query_tiles, *shared, _estimate_deltas(plan, out, grad), dq)
    key_tiles = t.batches * k.size(1) * plan.tiles(t.keys)
    plan.launch(attention_dk_dv, key_tiles, *shared, dk, dv)
    if needs_mask_grad:
        _fill_mask_grad(plan, shared, dmask)
    return grads


def _estimate_deltas(plan: Plan, out: Tensor, grad: Tensor) -> Tensor:
    t = plan.tiling
    deltas = fp32_scratch(out, *out.shape[:3])
    jobs = t.batches * t.heads * math.ceil(t.queries / DELTA_ROWS)
    block_dim = min(jobs, target_for(out.device.type).workers(CoreKind.VECTOR))
    key, dtypes = {"Width": plan.key["Width"]}, {"out": FROM_TORCH[out.dtype]}
    attention_deltas[None, block_dim, key, dtypes](out, grad, deltas, t)
    return deltas


def _fill_mask_grad(plan: Plan, shared: tuple[Tensor, ...], dmask: Tensor) -> None:
    batches, heads, rows, keys = (1, 1, 1, 1, *dmask.shape)[-4:]
    if keys == 1:
        dmask.zero_()  # a softmax ignores whatever is added to a whole row
        return
    plan = plan.with_tiling(mask_batches=batches, mask_heads=heads, mask_rows=rows)
    if rows < plan.tiling.queries and plan.key["Split"]:
        # To be summed over its queries, a block must lie in one vector core.
        plan = plan.with_key(Split=0, Tile=64)
    jobs = batches * heads * plan.tiles(rows) * plan.tiles(keys)
    plan.launch(attention_dmask, jobs, *shared, dmask)


library.define(
    "_attention_backward(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor out, Tensor logsumexp, "
    "Tensor? mask, bool is_causal, float? scale, bool needs_mask_grad=False) "
    "-> (Tensor dq, Tensor dk, Tensor dv, Tensor dmask)",
    _run,
    _allocate,
)
