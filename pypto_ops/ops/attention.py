"""`torch.ops.pypto.attention`, and the private pair of ops under it that mirrors ATen's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils import _pytree as pytree

from pypto_ops.errors import LaunchError, LaunchTypeError
from pypto_ops.kernels.attention.attention import attention as kernel
from pypto_ops.planning import attention as attention_plan
from pypto_ops.planning.attention import MAX_HEAD_SIZE
from pypto_ops.registry import autocast, batching, library

__all__ = ["MAX_HEAD_SIZE"]


def check(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> None:
    library.require_one_float_dtype("attention", q=q, k=k, v=v)
    if not (
        q.dim() == k.dim() == v.dim() == 4
        and library.same_shape(k.shape[:3], v.shape[:3])
        and q.size(0) == k.size(0)
        and q.size(3) == k.size(3)
    ):
        raise LaunchError(
            "pypto.attention needs q as [B, H, S, D], k as [B, Hkv, L, D] and v as "
            f"[B, Hkv, L, Dv], got {list(q.shape)}, {list(k.shape)} and {list(v.shape)}"
        )
    heads, kv_heads = q.size(1), k.size(1)
    if heads != kv_heads and (kv_heads == 0 or heads % kv_heads != 0):
        raise LaunchError(
            f"pypto.attention cannot share {kv_heads} heads of k and v among {heads} heads of q"
        )
    if q.size(3) > MAX_HEAD_SIZE or v.size(3) > MAX_HEAD_SIZE:
        raise LaunchError(
            f"pypto.attention takes heads of at most {MAX_HEAD_SIZE} elements, "
            f"but q has {q.size(3)} and v has {v.size(3)}"
        )
    if mask is None:
        return
    if mask.dtype not in (torch.bool, torch.float32, q.dtype):
        raise LaunchTypeError(
            f"pypto.attention needs a mask that is bool, fp32 or {q.dtype} like q, got {mask.dtype}"
        )
    scores = (*q.shape[:3], k.size(2))
    pairs = zip(reversed(mask.shape), reversed(scores), strict=False)
    if mask.dim() > 4 or not all(size == 1 or size == full for size, full in pairs):
        raise LaunchError(
            f"pypto.attention cannot broadcast the mask {list(mask.shape)} to {list(scores)}"
        )


def empty_heads(like: Tensor, width: int) -> Tensor:
    """A [B, H, S, width] tensor that lies in memory as [B, S, H, width]."""
    shape = (*like.shape[:3], width)
    return torch.empty_permuted(shape, (0, 2, 1, 3), dtype=like.dtype, device=like.device)


def _allocate(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
    nan_if_hidden: bool = False,
) -> tuple[Tensor, Tensor]:
    check(q, k, v, mask)
    return empty_heads(q, v.size(3)), q.new_empty(q.shape[:3], dtype=torch.float32)


def _run(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
    nan_if_hidden: bool = False,
) -> tuple[Tensor, Tensor]:
    """A query that sees no key gives zeros, as in SDPA, or `nan_if_hidden`, as in a softmax."""
    out, logsumexp = _allocate(q, k, v, mask, is_causal, scale)
    if out.numel() == 0 or k.size(2) == 0:
        return out.zero_(), logsumexp.zero_()
    plan = attention_plan.plan_attention(q, k, v, mask, out, out, is_causal, scale)
    if nan_if_hidden:
        plan = plan.with_tiling(least_total=0.0)
    if q.size(2) == 1:
        plan = attention_plan.with_heads_as_queries(plan)
    t = plan.tiling
    for choice in attention_plan.forward_plans(plan):
        choice.launch(kernel, t.batches * t.heads * choice.tiles(t.queries), out, logsumexp)
    return out, logsumexp


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    q, k, v, mask, ctx.is_causal, ctx.scale, _ = inputs
    ctx.save_for_backward(q, k, v, *output, mask)
    ctx.mark_non_differentiable(output[1])


def _backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    needs_mask_grad = ctx.needs_input_grad[3]
    *grads, mask_grad = torch.ops.pypto._attention_backward(
        grad, *ctx.saved_tensors, ctx.is_causal, ctx.scale, needs_mask_grad
    )
    return *grads, mask_grad if needs_mask_grad else None, None, None, None


def _vmap(op: OpOverload, size: int, args: Sequence[Any], batched: Sequence[bool]) -> Any:
    """The samples join the batch axis, unless an operand would have to be repeated for that."""
    q, k, v, mask, *options = args
    if not all(batched[:3]) or not q.dim() == k.dim() == v.dim() == 5:
        return batching.one_by_one(op, size, args, batched)
    if batched[3]:
        mask = batching.with_rank(mask, 4)
        if mask.size(1) != q.size(1):
            return batching.one_by_one(op, size, args, batched)
        mask = mask.flatten(0, 1)
    elif mask is not None and mask.dim() == 4 and mask.size(0) != 1:
        return batching.one_by_one(op, size, args, batched)
    result = op(*(x.flatten(0, 1) for x in (q, k, v)), mask, *options)
    return pytree.tree_map(lambda out: out.unflatten(0, q.shape[:2]), result)


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    return torch.ops.pypto._attention_forward.default(q, k, v, mask, is_causal, scale)[0]


library.define(
    "_attention_forward(Tensor q, Tensor k, Tensor v, Tensor? mask, bool is_causal, float? scale, "
    "bool nan_if_hidden=False) -> (Tensor out, Tensor logsumexp)",
    _run,
    _allocate,
    _save,
    _backward,
    vmap=_vmap,
)

# The public op is a composite, so that autograd keeps the logsumexp which it does not return.
_composites = torch.library.Library("pypto", "FRAGMENT")
_composites.define(
    "attention(Tensor q, Tensor k, Tensor v, Tensor? mask=None, bool is_causal=False, "
    "float? scale=None) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag,),
)
_composites.impl("attention", _attention, "CompositeImplicitAutograd")
_public = torch.ops.pypto.attention.default
autocast.register(_composites, _public, autocast.lower("q", "k", "v", "mask"))
batching.register(_composites, _public, _vmap)
