"""Plans launches of attention's backward kernels."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from pypto_ops.ir.enums import CoreKind
from pypto_ops.kernels.attention.backward import attention_dk_dv, attention_dq
from pypto_ops.kernels.attention.mask_grad import attention_dmask
from pypto_ops.kernels.attention.score_grads import DELTA_ROWS, attention_deltas
from pypto_ops.planning.attention import AttentionPart
from pypto_ops.runtime.plan import Plan


def plan_backward(
    plan: Plan,
    part: AttentionPart,
    grads: Sequence[Tensor | None],
    grad: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    lengths: Sequence[Tensor | None] = (None, None, None),
) -> None:
    """`grads` are those of q, k, v, the mask and the sinks. The last two may be None."""
    dq, dk, dv, dmask, sink_grads = grads
    q, k = part.inputs[:2]
    if q.dtype is torch.float32 and part.key["Width"] == 128 and part.key["Split"]:
        part = part.with_key(Tile=96)  # the backward kernels keep more operands in L1
    if dq is not None and dq.size(3) == 0:  # q and k were widened, and need somewhere to write
        dq, dk = (plan.empty(x.shape, x.dtype) for x in (q, k))

    t = part.tiling
    deltas, row_sums = (plan.empty(logsumexp.shape, torch.float32) for _ in range(2))
    shared = (grad, plan.contiguous(logsumexp), deltas, row_sums)
    estimates = _estimate_deltas(plan, part, out, grad)
    # Each packed sequence may end in a tile that is not full.
    query_tiles = t.batches * t.heads * (part.tiles(t.queries) + t.sequences)
    args = *shared, *lengths, estimates, part.sinks, sink_grads, dq
    part.launch(plan, attention_dq, query_tiles, *args)
    key_tiles = t.batches * k.size(1) * (part.tiles(t.keys) + t.sequences)
    part.launch(plan, attention_dk_dv, key_tiles, *shared, *lengths, dk, dv)
    if dmask is not None:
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
