"""SDPA as torch_npu runs it on a 950: `npu_fusion_attention` if it can, or else separate ops."""

from __future__ import annotations

import math
import types
from typing import Any

import torch
from torch import Tensor

from pypto_ops._torch import DisableAutocast
from pypto_ops._torch.device import (
    is_flash_sdp_enabled,
    is_functorch_wrapped_tensor,
    is_math_sdp_enabled,
)
from pypto_ops.errors import LaunchError, LaunchTypeError
from pypto_ops.runtime.tracing import skipped_by_dynamo
from pypto_ops.standin import overrides
from pypto_ops.standin.derivatives import has_tangent

aten, npu = torch.ops.aten, torch.ops.npu
_FUSED_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_MAX_HEADS, _MAX_HEAD_SIZE, _MAX_COMPATIBLE_HEAD_SIZE = 2048, 512, 256
_ALL_TOKENS = 2**31 - 1
_STATISTIC_COPIES = 8  # of each row's maximum and sum
# Values of `sparse_mode`. The causal ones take a triangle of a fixed size in place of a mask.
_AS_MASKED, _CAUSAL_FROM_TOP_LEFT, _CAUSAL_FROM_BOTTOM_RIGHT = 0, 2, 3
_TRIANGLE_SIZE = 2048

_MASKS = "Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None"
_WINDOW = (
    f"float keep_prob=1., int pre_tockens={_ALL_TOKENS}, int next_tockens={_ALL_TOKENS}, "
    "int inner_precise=0"
)
_SPARSITY = (
    "int[]? prefix=None, int[]? actual_seq_qlen=None, int[]? actual_seq_kvlen=None, "
    'int sparse_mode=0, bool gen_mask_parallel=True, bool sync=False, str softmax_layout="", '
    "Tensor? sink=None"
)
_FORWARD = (
    "npu_fusion_attention(Tensor query, Tensor key, Tensor value, int head_num, str input_layout, "
    f"{_MASKS}, float scale=1., {_WINDOW}, {_SPARSITY}, Tensor? dropout_mask=None, int seed=0, "
    "int offset=0) -> (Tensor, Tensor, Tensor, Tensor, int, int, int)"
)
_BACKWARD = (
    "npu_fusion_attention_grad(Tensor query, Tensor key, Tensor value, Tensor dy, int head_num, "
    f"str input_layout, *, {_MASKS}, Tensor? softmax_max=None, Tensor? softmax_sum=None, "
    f"Tensor? softmax_in=None, Tensor? attention_in=None, float scale_value=1., {_WINDOW}, "
    f"int seed=0, int offset=0, int numels=0, {_SPARSITY}) -> (Tensor, Tensor, Tensor, Tensor, "
    "Tensor)"
)
_NOT_PROVIDED = (
    *("pse", "padding_mask", "prefix", "actual_seq_qlen", "actual_seq_kvlen"),
    *("sink", "dropout_mask"),
)

_library = torch.library.Library("npu", "FRAGMENT")


def register() -> None:
    for schema, kernel, fake in (
        (_FORWARD, _forward, _fake_forward),
        (_BACKWARD, _backward, _fake_backward),
    ):
        name = _library.define(schema)
        _library.impl(name, skipped_by_dynamo(kernel), "PrivateUse1")
        _library.impl(name, fake, "Meta")
    torch.library.register_autograd(
        "npu::npu_fusion_attention", _differentiate, setup_context=_save, lib=_library
    )
    overrides.override_composite("scaled_dot_product_attention", _sdpa)


def _sdpa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if not q.dtype == k.dtype == v.dtype:
        raise LaunchTypeError(f"q, k and v differ in dtype: {q.dtype}, {k.dtype} and {v.dtype}")
    if mask is not None and mask.dtype not in (torch.bool, q.dtype):
        raise LaunchTypeError(f"on npu, attn_mask must be bool or {q.dtype}, got {mask.dtype}")
    if not _is_fused(q, k, v, mask, dropout_p):
        if mask is not None and mask.dtype is torch.bool:
            mask = torch.zeros_like(mask, dtype=q.dtype).masked_fill(~mask, -math.inf)
        return aten._scaled_dot_product_attention_math(
            q, k, v, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )[0]

    if not torch.is_inference_mode_enabled() and has_tangent(q, k, v):
        raise NotImplementedError("npu_fusion_attention has no derivative in forward mode")
    if is_causal and mask is not None:
        raise LaunchError("attn_mask must be None when is_causal is true")
    hidden = None if mask is None else _expanded(mask, q, k).logical_not()
    if is_causal:
        hidden = q.new_ones((_TRIANGLE_SIZE, _TRIANGLE_SIZE), dtype=torch.bool).triu(1)
    return npu.npu_fusion_attention(
        *(q, k, v, int(q.size(1)), "BNSD"),
        atten_mask=hidden,
        scale=1 / math.sqrt(int(q.size(3)) or 1) if scale is None else scale,
        next_tockens=0 if is_causal else _ALL_TOKENS,
        inner_precise=2 if mask is not None and q.size(2) > 1 else 0,
        sparse_mode=_CAUSAL_FROM_TOP_LEFT if is_causal else _AS_MASKED,
    )[0]


def _is_fused(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout_p: float) -> bool:
    # A board fuses these too, but here the op has no dropout and no derivative for torch.func.
    if dropout_p or any(map(is_functorch_wrapped_tensor, (q, k, v))):
        return False
    if not q.dim() == k.dim() == v.dim() == 4 or q.dtype not in _FUSED_DTYPES:
        return False
    head_sizes = [x.size(3) for x in (q, k, v)]
    if q.dtype is torch.float32 and any(size % 4 != 0 for size in head_sizes):
        return False
    if overrides.is_compatible():
        only_math = is_math_sdp_enabled() and not is_flash_sdp_enabled()
        if only_math or any(size > _MAX_COMPATIBLE_HEAD_SIZE for size in head_sizes):
            return False
    return (
        (mask is None or mask.dtype is torch.bool)
        and 0 < k.size(1) <= q.size(1) <= _MAX_HEADS
        and q.size(1) % k.size(1) == 0
        and q.size(3) <= _MAX_HEAD_SIZE
    )


def _expanded(mask: Tensor, q: Tensor, k: Tensor) -> Tensor:
    """The fused op broadcasts a mask over the heads, or over both the batch and the heads."""
    batches, heads, *scores = full = (*q.shape[:3], k.size(2))
    taken = (scores, [1, 1, *scores], [batches, 1, *scores], [batches, heads, *scores])
    is_taken = any(len(shape) == mask.dim() and list(mask.shape) == shape for shape in taken)
    return mask if is_taken else mask.expand(full)


def _named(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """All of a call's arguments, as attributes."""
    formals = op.default._schema.arguments
    given = {formal.name: x for formal, x in zip(formals, args, strict=False)} | kwargs
    call = types.SimpleNamespace(**{x.name: given.get(x.name, x.default_value) for x in formals})
    lacking = [name for name in _NOT_PROVIDED if given.get(name) is not None]
    if call.input_layout not in ("BNSD", "BSND"):
        lacking.append(f"input_layout={call.input_layout!r}")
    if call.keep_prob != 1:
        lacking.append("keep_prob below 1")
    if call.sparse_mode not in (_AS_MASKED, _CAUSAL_FROM_TOP_LEFT, _CAUSAL_FROM_BOTTOM_RIGHT):
        lacking.append(f"sparse_mode={call.sparse_mode}")
    if lacking:
        raise NotImplementedError(f"the stand-in's npu_fusion_attention lacks {', '.join(lacking)}")
    return call


def _heads_first(call: Any, x: Tensor) -> Tensor:
    """This also takes a result back to the call's layout."""
    return x if call.input_layout == "BNSD" else x.transpose(1, 2)


def _operands(call: Any) -> list[Tensor]:
    """q, k and v in fp32, each with as many heads as q."""
    q, k, v = (_heads_first(call, x).float() for x in (call.query, call.key, call.value))
    return [q, *(x.repeat_interleave(q.size(1) // x.size(1), 1) for x in (k, v))]


def _scores(call: Any, q: Tensor, k: Tensor, scale: float) -> Tensor:
    scores = q @ k.mT * scale
    if call.atten_mask is None:
        return scores
    queries, keys = scores.shape[2:]
    ahead = torch.arange(keys, device=q.device) - torch.arange(queries, device=q.device)[:, None]
    if call.sparse_mode == _AS_MASKED:
        hidden = call.atten_mask.bool() | (ahead > call.next_tockens) | (-ahead > call.pre_tockens)
    else:
        hidden = ahead > (0 if call.sparse_mode == _CAUSAL_FROM_TOP_LEFT else keys - queries)
    return scores + torch.where(hidden, -math.inf, 0.0)  # added, as SDPA is defined


def _forward(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
    call = _named(npu.npu_fusion_attention, args, kwargs)
    results = _fake_forward(*args, **kwargs)
    with DisableAutocast():
        q, k, v = _operands(call)
        scores = _scores(call, q, k, call.scale)
        # A row that sees no key gives zeros.
        row_max = torch.nn.functional.pad(scores, (0, 1), value=-math.inf).amax(-1, keepdim=True)
        row_max = row_max.masked_fill(row_max == -math.inf, 0)
        weights = (scores - row_max).exp()
        row_sum = weights.sum(-1, keepdim=True).clamp_min(1)
        out = _heads_first(call, weights / row_sum @ v)
    for result, value in zip(results, (out, row_max, row_sum), strict=False):
        result.copy_(value)
    return results


def _fake_forward(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
    call = _named(npu.npu_fusion_attention, args, kwargs)
    q, rows = call.query, _heads_first(call, call.query).shape[:3]
    row_max, row_sum = (q.new_empty((*rows, _STATISTIC_COPIES), dtype=torch.float32) for _ in "ms")
    out = q.new_empty((*q.shape[:3], call.value.size(3)))
    return out, row_max, row_sum, q.new_empty(0), 0, 0, 0


def _backward(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
    call = _named(npu.npu_fusion_attention_grad, args, kwargs)
    results = _fake_backward(*args, **kwargs)
    with DisableAutocast():
        q, k, v = _operands(call)
        dy, out = (_heads_first(call, x).float() for x in (call.dy, call.attention_in))
        scores = _scores(call, q, k, call.scale_value)
        weights = (scores - call.softmax_max[..., :1]).exp() / call.softmax_sum[..., :1]
        d_scores = weights * (dy @ v.mT - (dy * out).sum(-1, keepdim=True)) * call.scale_value
        grads = d_scores @ k, d_scores.mT @ q, weights.mT @ dy
    for result, grad in zip(results, grads, strict=False):
        target = _heads_first(call, result)
        by_group = grad.unflatten(1, (target.size(1), grad.size(1) // target.size(1))).sum(2)
        target.copy_(by_group.sum_to_size(target.shape))
    return results


def _fake_backward(q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    return *(q.new_empty(x.shape) for x in (q, k, v)), None, q.new_empty(0, dtype=torch.float32)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
    call = _named(npu.npu_fusion_attention, inputs, {})
    ctx.save_for_backward(*inputs[:3], call.atten_mask, *output[:3])
    names = ("head_num", "input_layout", "pre_tockens", "next_tockens", "sparse_mode")
    ctx.options = {name: getattr(call, name) for name in names} | {"scale_value": call.scale}


@torch.autograd.function.once_differentiable
def _differentiate(ctx: Any, grad: Tensor, *unused: Any) -> tuple[Tensor | None, ...]:
    q, k, v, hidden, out, row_max, row_sum = ctx.saved_tensors
    grads = npu.npu_fusion_attention_grad(
        *(q, k, v, grad),
        atten_mask=hidden,
        softmax_max=row_max,
        softmax_sum=row_sum,
        attention_in=out,
        **ctx.options,
    )
    return *grads[:3], *[None] * (len(ctx.needs_input_grad) - 3)
