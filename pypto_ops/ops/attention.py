"""`torch.ops.pypto.attention`, and the private pair of ops under it that mirrors ATen's."""

from __future__ import annotations

import torch
from torch import Tensor

from pypto_ops.kernels.attention import attention as kernel
from pypto_ops.ops import attention_plan, library
from pypto_ops.ops.attention_plan import MAX_HEAD_SIZE

__all__ = ["MAX_HEAD_SIZE"]


def _allocate(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None
) -> tuple[Tensor, Tensor]:
    attention_plan.check(q, k, v, mask)
    return attention_plan.empty_heads(q, v.size(3)), q.new_empty(q.shape[:3], dtype=torch.float32)


def _run(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None
) -> tuple[Tensor, Tensor]:
    out, logsumexp = _allocate(q, k, v, mask, is_causal, scale)
    if out.numel() == 0 or k.size(2) == 0:
        return out.zero_(), logsumexp.zero_()
    plan = attention_plan.plan_attention(q, k, v, mask, out, is_causal, scale)
    if q.size(2) == 1:
        plan = attention_plan.with_heads_as_queries(plan)
    t = plan.tiling
    plan.launch(kernel, t.batches * t.heads * plan.tiles(t.queries), out, logsumexp)
    return out, logsumexp


library.define(
    "_attention_forward(Tensor q, Tensor k, Tensor v, Tensor? mask, bool is_causal, float? scale) "
    "-> (Tensor out, Tensor logsumexp)",
    _run,
    _allocate,
)
