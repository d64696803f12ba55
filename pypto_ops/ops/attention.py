"""`torch.ops.pypto.attention`, and the private pair of ops under it that mirrors ATen's."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Size, Tensor

from pypto_ops._torch import OpOverload, pytree
from pypto_ops.errors import LaunchError, LaunchTypeError
from pypto_ops.planning.attention import (
    MAX_HEAD_SIZE,
    attention_part,
    plan_forward,
    with_heads_as_queries,
)
from pypto_ops.registry import autocast, batching, checks
from pypto_ops.registry.define import define
from pypto_ops.registry.op import Op
from pypto_ops.registry.samples import FLOATS, Layer, Operand
from pypto_ops.registry.sharding import Labels, Sharding, broadcast_labels, without
from pypto_ops.runtime.plan import Plan


def check(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> None:
    checks.require_one_float_dtype("attention", q=q, k=k, v=v)
    if not (
        q.dim() == k.dim() == v.dim() == 4
        and checks.same_shape(k.shape[:3], v.shape[:3])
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
    if not checks.expands_to(mask, scores):
        raise LaunchError(
            f"pypto.attention cannot broadcast the mask {list(mask.shape)} to {list(scores)}"
        )


def empty_heads(like: Tensor, width: int) -> Tensor:
    """A [B, H, S, width] tensor that lies in memory as [B, S, H, width]."""
    shape = (*like.shape[:3], width)
    return torch.empty_permuted(shape, (0, 2, 1, 3), dtype=like.dtype, device=like.device)


def _outputs(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
    nan_if_hidden: bool,
) -> tuple[Tensor, Tensor]:
    check(q, k, v, mask)
    return empty_heads(q, v.size(3)), q.new_empty(q.shape[:3], dtype=torch.float32)


def _plan(
    plan: Plan,
    outputs: tuple[Tensor, Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
    nan_if_hidden: bool,
) -> None:
    """A query that sees no key gives zeros, as in SDPA, or `nan_if_hidden`, as in a softmax."""
    out, logsumexp = outputs
    if out.numel() == 0 or k.size(2) == 0:
        plan.fill(out, 0)
        plan.fill(logsumexp, 0)
        return
    part = attention_part(plan, q, k, v, mask, out, out, is_causal, scale)
    if nan_if_hidden:
        part = part.with_tiling(min_row_sum=0.0)
    if q.size(2) == 1:
        part = with_heads_as_queries(part)
    plan_forward(plan, part, out, logsumexp)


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


def forward_sharding(q: Size, k: Size, v: Size, mask: Size | None, *options: Any) -> Sharding:
    heads: Labels = [-4, -3, None, None]
    scores = broadcast_labels(mask, q)
    inputs = [heads, heads, heads, without(-1, without(-2, scores))]
    # Heads that share their keys must stay on one rank.
    return Sharding(inputs, [heads, heads[:3]], evenly=-3 if q[1] != k[1] else None)


def _attention(*args: Any) -> Tensor:
    return torch.ops.pypto._attention_forward.default(*args)[0]


def _reference(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None
) -> Tensor:
    if mask is not None and is_causal:  # SDPA takes only one of the two
        visible = q.new_ones(q.size(2), k.size(2), dtype=torch.bool).tril()
        mask = mask & visible if mask.dtype is torch.bool else torch.where(visible, mask, -math.inf)
    is_causal, shares_heads = is_causal and mask is None, q.size(1) != k.size(1)
    return F.scaled_dot_product_attention(
        q, k, v, mask, 0, is_causal, scale=scale, enable_gqa=shares_heads
    )


def _samples() -> Iterator[tuple[Any, ...]]:
    for dtype, size in product(FLOATS, (40, 72, 200)):
        q, kv = Operand((1, 2, 45, size), dtype), Operand((1, 1, 150, size), dtype)
        yield q, kv, kv, None, True
        for mask in dict.fromkeys((torch.bool, torch.float32, dtype)):
            yield q, kv, kv, Operand((45, 150), mask), False
        long = Operand((1, 1, 1500, size), dtype)  # its keys are split between cores
        yield Operand((1, 2, 1, size), dtype), long, long, None, False


def _layer_calls(layer: Layer) -> dict[str, tuple[Any, ...]]:
    qkv = (layer.by_head,) * 3
    return {"causal attention": (*qkv, None, True), "attention": qkv}


def _npu_peers(
    npu: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, is_causal: bool, scale: Any
) -> dict[str, Any]:
    if mask is not None or is_causal:
        return {}
    heads, layout = q.size(1), {"input_layout": "BNSD", "scale": scale or q.size(3) ** -0.5}
    train, infer = npu.npu_fusion_attention, npu.npu_fused_infer_attention_score
    return {
        "SDPA": lambda: F.scaled_dot_product_attention(q, k, v, scale=scale),
        "npu_fusion_attention": lambda: train(q, k, v, head_num=heads, **layout)[0],
        "npu_fused_infer_attention_score": lambda: infer(q, k, v, num_heads=heads, **layout)[0],
    }


define(
    Op(
        "_attention_forward(Tensor q, Tensor k, Tensor v, Tensor? mask, bool is_causal, "
        "float? scale, bool nan_if_hidden=False) -> (Tensor out, Tensor logsumexp)",
        _outputs,
        _plan,
        save=_save,
        backward=_backward,
        vmap=_vmap,
        sharding=forward_sharding,
    )
)
# The public op is a composite, so that autograd keeps the logsumexp which it does not return.
define(
    Op(
        "attention(Tensor q, Tensor k, Tensor v, Tensor? mask=None, bool is_causal=False, "
        "float? scale=None) -> Tensor",
        composite=_attention,
        autocast=autocast.lower("q", "k", "v", "mask"),
        vmap=_vmap,
        reference=_reference,
        samples=_samples,
        trained=(4,),
        layer_calls=_layer_calls,
        npu_peers=_npu_peers,
        summary="`F.scaled_dot_product_attention`",
        operands="See [attention.md](attention.md)",
        sharded_along=(
            "the batch, or the heads. With fewer K/V heads, these must divide evenly between the "
            "ranks"
        ),
    )
)
