"""`torch.ops.pypto.attention`, and the private ops under it.

`_attention_forward` mirrors ATen's op. `_general_attention_forward` has the other options too.
"""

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
from pypto_ops.kernels.attention.dropout import RANGE
from pypto_ops.planning.attention import MAX_HEAD_SIZE, Scoring, plan_forward
from pypto_ops.registry import autocast, batching, checks
from pypto_ops.registry.define import define
from pypto_ops.registry.gradients import sum_to_shape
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
    check_heads("attention", q.size(1), k.size(1), q.size(3), v.size(3))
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


def check_heads(
    op: str, heads: int, kv_heads: int, size: int, value_size: int, most: int = MAX_HEAD_SIZE
) -> None:
    if heads != kv_heads and (kv_heads == 0 or heads % kv_heads != 0):
        raise LaunchError(
            f"pypto.{op} cannot share {kv_heads} heads of k and v among {heads} heads of q"
        )
    if size > most or value_size > most:
        raise LaunchError(
            f"pypto.{op} takes heads of at most {most} elements, "
            f"but q has {size} and v has {value_size}"
        )


def check_scoring(op: str, scoring: Scoring, heads: int) -> None:
    if scoring.left < -1 or scoring.right < -1:
        raise LaunchError(
            f"pypto.{op} needs each side of window_size to be a number of keys, or -1 for no "
            f"bound; got {(scoring.left, scoring.right)}"
        )
    if scoring.softcap is not None and not 1e-30 < scoring.softcap < 1e30:
        raise LaunchError(f"pypto.{op} needs a finite, positive softcap, got {scoring.softcap}")
    if not 0 <= scoring.dropout_p <= 1:
        raise LaunchError(f"pypto.{op} needs dropout_p from 0 to 1, got {scoring.dropout_p}")
    if scoring.dropout_p and (scoring.seed is None or scoring.seed.dtype is not torch.int64):
        raise LaunchTypeError(f"pypto.{op} needs an int64 seed for dropout")
    checks.require_floats(op, sinks=scoring.sinks)
    if scoring.sinks is not None and not checks.same_shape(scoring.sinks.shape, (heads,)):
        raise LaunchError(
            f"pypto.{op} needs one of the sinks for each of {heads} heads, "
            f"got {list(scoring.sinks.shape)}"
        )


def sides_of(op: str, window_size: Sequence[int]) -> Sequence[int]:
    if len(window_size) != 2:
        raise LaunchError(f"pypto.{op} needs window_size as (left, right), got {window_size}")
    return window_size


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
    plan_forward(plan, outputs, q, k, v, mask, Scoring(is_causal, scale), nan_if_hidden)


def _general_outputs(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *options: Any
) -> tuple[Tensor, Tensor]:
    outputs = _outputs(q, k, v, mask, False, None, False)
    check_scoring("attention", Scoring(*options[:-1]), q.size(1))
    return outputs


def _general_plan(
    plan: Plan, outputs: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *options: Any
) -> None:
    *scoring, nan_if_hidden = options
    plan_forward(plan, outputs, q, k, v, mask, Scoring(*scoring), nan_if_hidden)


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


def _general_save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    q, k, v, mask = inputs[:4]
    scoring = Scoring(*inputs[4:-1])
    ctx.scoring = scoring._replace(sinks=None, seed=None)
    ctx.save_for_backward(q, k, v, *output, mask, scoring.sinks, scoring.seed)
    ctx.mark_non_differentiable(output[1])


def _general_backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    *tensors, sinks, seed = ctx.saved_tensors
    needs_mask_grad = ctx.needs_input_grad[3]
    *grads, mask_grad, sink_grads = torch.ops.pypto._general_attention_backward(
        grad, *tensors, *ctx.scoring._replace(sinks=sinks, seed=seed), needs_mask_grad
    )
    dsinks = None if sinks is None else sum_sink_grads(sink_grads, sinks)
    options = [dsinks if name == "sinks" else None for name in Scoring._fields]
    return *grads, mask_grad if needs_mask_grad else None, *options, None


def sum_sink_grads(terms: Tensor, sinks: Tensor) -> Tensor:
    """Each query of `[..., H, S]` has a term."""
    return sum_to_shape(terms, (sinks.size(0), 1), sinks.dtype).to(sinks.dtype).squeeze(1)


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


def general_sharding(q: Size, k: Size, v: Size, mask: Size | None, *options: Any) -> Sharding:
    scoring, plain = Scoring(*options[:-1]), forward_sharding(q, k, v, mask)
    inputs: list[Labels | None] = [*plain.inputs, None if scoring.sinks is None else [-3]]
    if not scoring.dropout_p:
        return Sharding([*inputs, None], plain.outputs, evenly=plain.evenly)

    def uncut(labels: Labels | None) -> Labels | None:
        return None if labels is None else [None] * len(labels)

    # Dropout's choices go by the places of batches and heads, so it needs them all.
    return Sharding([*map(uncut, inputs), []], [*map(uncut, plain.outputs)])


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
    window_size: Sequence[int],
    softcap: float | None,
    sinks: Tensor | None,
    dropout_p: float,
) -> Tensor:
    left, right = sides_of("attention", window_size)
    if left == right == -1 and softcap is None and sinks is None and dropout_p == 0:
        return torch.ops.pypto._attention_forward.default(q, k, v, mask, is_causal, scale)[0]
    # The CPU's generator gives every target the same seed.
    seed = torch.randint(RANGE**2, (), device="cpu").to(q.device) if dropout_p else None
    scoring = Scoring(is_causal, scale, left, right, softcap, sinks, dropout_p, seed)
    return torch.ops.pypto._general_attention_forward.default(q, k, v, mask, *scoring)[0]


def written_out(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scoring: Scoring) -> Tensor:
    """Attention in plain PyTorch, as a model would write it, with no dropout."""
    queries, keys, group = q.size(2), k.size(2), q.size(1) // max(1, k.size(1))
    k, v = (x.repeat_interleave(group, 1) for x in (k, v))
    scores = q @ k.mT * (q.size(3) ** -0.5 if scoring.scale is None else scoring.scale)
    if scoring.softcap:
        scores = scoring.softcap * torch.tanh(scores / scoring.softcap)
    visible = q.new_ones(queries, keys, dtype=torch.bool)
    visible = visible.tril() if scoring.is_causal else visible
    visible = visible if scoring.left < 0 else visible.triu(keys - queries - scoring.left)
    visible = visible if scoring.right < 0 else visible.tril(keys - queries + scoring.right)
    if mask is not None and mask.dtype is torch.bool:
        visible = visible & mask
    elif mask is not None:
        scores = scores + mask
    # A last column with no value holds the sink. Without one, it keeps an empty row from NaN.
    last = scores.new_full((1,), torch.finfo(scores.dtype).min)
    last = (last if scoring.sinks is None else scoring.sinks)[:, None, None]
    scores = torch.cat([scores.where(visible, -math.inf), last.expand(*q.shape[:3], 1)], -1)
    return scores.softmax(-1)[..., :-1].to(q.dtype) @ v


def _reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
    window_size: Sequence[int],
    softcap: float | None,
    sinks: Tensor | None,
    dropout_p: float,
) -> Tensor:
    assert not dropout_p, "no other generator makes the same choices"
    scoring = Scoring(is_causal, scale, window_size[0], window_size[1], softcap, sinks)
    if not scoring.is_plain:
        return written_out(q, k, v, mask, scoring)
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
        options = None, (60, 9), 4.0, Operand((2,), torch.float32)
        yield q, kv, kv, None, True
        yield q, kv, kv, None, False, *options
        for mask in dict.fromkeys((torch.bool, torch.float32, dtype)):
            yield q, kv, kv, Operand((45, 150), mask), False
            yield q, kv, kv, Operand((45, 150), mask), False, *options
        long = Operand((1, 1, 1500, size), dtype)  # its keys are split between cores
        yield Operand((1, 2, 1, size), dtype), long, long, None, False


def _layer_calls(layer: Layer) -> dict[str, tuple[Any, ...]]:
    qkv = (layer.by_head,) * 3
    window = (layer.tokens // 4, 0)
    return {
        "causal attention": (*qkv, None, True),
        "attention": qkv,
        "attention in a window": (*qkv, None, False, None, window),
    }


def hidden_from_npu(like: Tensor) -> Tensor:
    """The one mask that torch_npu's attention takes in its causal and banded sparse modes."""
    return like.new_ones(2048, 2048, dtype=torch.bool).triu(1)


def _npu_peers(npu: Any, q: Tensor, k: Tensor, v: Tensor, *options: Any) -> dict[str, Any]:
    mask, is_causal, scale, (left, right), softcap, sinks, dropout_p = options
    if mask is not None or is_causal or softcap or sinks is not None or dropout_p:
        return {}
    heads, layout = q.size(1), {"input_layout": "BNSD", "scale": scale or q.size(3) ** -0.5}
    train, infer = npu.npu_fusion_attention, npu.npu_fused_infer_attention_score
    if min(left, right) >= 0:
        band = {"atten_mask": hidden_from_npu(q), "sparse_mode": 4}
        band |= {"pre_tockens": left, "next_tockens": right}  # as torch_npu spells them
        return {"npu_fusion_attention": lambda: train(q, k, v, head_num=heads, **layout, **band)[0]}
    if max(left, right) >= 0:
        return {}
    return {
        "SDPA": lambda: F.scaled_dot_product_attention(q, k, v, scale=scale),
        "npu_fusion_attention": lambda: train(q, k, v, head_num=heads, **layout)[0],
        "npu_fused_infer_attention_score": lambda: infer(q, k, v, num_heads=heads, **layout)[0],
    }


# The fields of `Scoring`.
SCORING = (
    "bool is_causal, float? scale, int left, int right, float? softcap, Tensor? sinks, "
    "float dropout_p, Tensor? seed"
)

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
define(
    Op(
        f"_general_attention_forward(Tensor q, Tensor k, Tensor v, Tensor? mask, {SCORING}, "
        "bool nan_if_hidden=False) -> (Tensor out, Tensor logsumexp)",
        _general_outputs,
        _general_plan,
        save=_general_save,
        backward=_general_backward,
        sharding=general_sharding,
    )
)
# The public op is a composite, so that autograd keeps the logsumexp which it does not return.
define(
    Op(
        "attention(Tensor q, Tensor k, Tensor v, Tensor? mask=None, bool is_causal=False, "
        "float? scale=None, *, int[] window_size=[-1, -1], float? softcap=None, "
        "Tensor? sinks=None, float dropout_p=0.0) -> Tensor",
        composite=_attention,
        autocast=autocast.lower("q", "k", "v", "mask"),
        reference=_reference,
        samples=_samples,
        trained=(4,),
        layer_calls=_layer_calls,
        npu_peers=_npu_peers,
        summary="`F.scaled_dot_product_attention`, with windows, soft caps and sinks",
        operands="See [attention.md](attention.md)",
        sharded_along=(
            "the batch, or the heads. With fewer K/V heads, these must divide evenly between the "
            "ranks. With dropout, none"
        ),
    )
)
