"""Plans launches of the attention kernels."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pypto_ops.ir.enums import CoreKind
from pypto_ops.kernels.attention import blocks, dropout
from pypto_ops.kernels.attention.forward import attention
from pypto_ops.kernels.attention.parts import COPIES, merge_parts
from pypto_ops.kernels.common.share import ceil_div
from pypto_ops.planning import strides
from pypto_ops.planning.policy import policy_for
from pypto_ops.planning.policy.base import MAX_ATTENTION_TILE, AttentionProblem
from pypto_ops.runtime.kernel import Kernel
from pypto_ops.runtime.plan import Plan

MAX_HEAD_SIZE = 256
MAX_PAGED_HEAD_SIZE = 576
_WIDTHS = (64, 128, MAX_HEAD_SIZE, MAX_PAGED_HEAD_SIZE)


class Scoring(NamedTuple):
    """How products become probabilities, apart from a mask. The ops take these in this order."""

    is_causal: bool
    scale: float | None
    left: int = -1
    right: int = -1
    softcap: float | None = None
    sinks: Tensor | None = None
    dropout_p: float = 0.0
    seed: Tensor | None = None

    @property
    def has_window(self) -> bool:
        return (self.left, self.right) != (-1, -1)

    @property
    def is_plain(self) -> bool:
        return not (self.has_window or self.softcap or self.dropout_p) and self.sinks is None

    def simplified(self, queries: int, keys: int) -> Scoring:
        """Without a side of the window that hides nothing, or that `is_causal` can stand for."""
        left = -1 if self.left >= keys - 1 else self.left
        if self.right == 0 and queries == keys:
            return self._replace(is_causal=True, left=left, right=-1)
        return self._replace(left=left, right=-1 if self.right >= queries - 1 else self.right)


@dataclasses.dataclass(frozen=True)
class AttentionPart:
    """What the launches of one call share."""

    inputs: tuple[Any, ...]  # q, k, v, the mask and the seed, as kernels take them
    sinks: Tensor | None
    key: dict[str, int]  # an AttentionKey
    tiling: blocks.AttentionTiling

    def tiles(self, length: int) -> int:
        return -(-length // self.key["Tile"])

    def with_key(self, **fields: int) -> AttentionPart:
        return dataclasses.replace(self, key=self.key | fields)

    def with_tiling(self, **fields: Any) -> AttentionPart:
        return dataclasses.replace(self, tiling=dataclasses.replace(self.tiling, **fields))

    def launch(self, plan: Plan, kernel: Kernel, jobs: int, *args: Any) -> None:
        block_dim = policy_for(plan.target).cube_blocks(jobs)
        plan.launch(kernel, block_dim, self.key, *self.inputs, *args, self.tiling)


def attention_part(
    plan: Plan,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    out: Tensor,
    grad: Tensor,
    scoring: Scoring,
    form: int | None = None,
) -> AttentionPart:
    """`out` and its `grad` are fit for L1 and not empty, and there is at least one key."""
    if q.size(3) == 0:
        q, k = (plan.zeros((1,), x.dtype).expand(*x.shape[:3], 1) for x in (q, k))
    # In decoding, heads are rows too.
    q, k, v = strides.for_l1(plan, q, 2), strides.for_l1(plan, k), strides.for_l1(plan, v)
    batches, heads, queries, head_size = q.shape
    # The kernels do not touch an absent mask, so anything can stand in for it.
    readable, mask_step = (q, 0) if mask is None else _readable_mask(plan, mask, k.size(2))
    tiling = blocks.AttentionTiling(
        batches=batches,
        heads=heads,
        group=heads // k.size(1),
        queries=queries,
        keys=k.size(2),
        head_size=head_size,
        value_size=v.size(3),
        causal=int(scoring.is_causal),
        mask_step=mask_step,
        scale=1 / math.sqrt(head_size) if scoring.scale is None else scoring.scale,
        tiny=torch.finfo(torch.float32).tiny,
        lowest=torch.finfo(torch.float32).min,
        minus_infinity=-math.inf,
        strides=[step for x in (q, k, v, readable, out, grad) for step in _leading_strides(x)],
        left=blocks.UNBOUNDED if scoring.left < 0 else min(scoring.left, blocks.UNBOUNDED),
        right=blocks.UNBOUNDED if scoring.right < 0 else min(scoring.right, blocks.UNBOUNDED),
        softcap=scoring.softcap or 0.0,
        has_sinks=int(scoring.sinks is not None),
        drop_below=math.ceil(scoring.dropout_p * dropout.RANGE),
        keep_scale=1 / (1 - scoring.dropout_p) if scoring.dropout_p < 1 else 0.0,
    )
    width = next(width for width in _WIDTHS if width >= max(head_size, v.size(3)))
    if form is None:
        form = blocks.PLAIN if scoring.is_plain else blocks.GENERAL
    key = {"Width": width, "Form": form, "Mask": _mask_kind(mask)}
    sinks = None if scoring.sinks is None else plan.contiguous(scoring.sinks, torch.float32)
    part = AttentionPart((q, k, v, readable, scoring.seed), sinks, key, tiling)
    return part.with_key(**policy_for(plan.target).attention_key(_problem(part)))


def plan_forward(
    plan: Plan,
    outputs: tuple[Tensor, Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    scoring: Scoring,
    nan_if_hidden: bool = False,
) -> None:
    """A query that sees no key gives zeros, as in SDPA, or `nan_if_hidden`, as in a softmax."""
    out, logsumexp = outputs
    if out.numel() == 0 or k.size(2) == 0:
        plan.fill(out, 0)
        plan.fill(logsumexp, 0)
        return
    scoring = scoring.simplified(q.size(2), k.size(2))
    # Dropout's choices go by the places of queries and keys, so it keeps them all where they are.
    is_decode = q.size(2) == 1 and not scoring.dropout_p
    if is_decode and scoring.has_window and not scoring.is_causal:
        seen = slice(-1 - scoring.left, None)
        k, v, scoring = k[:, :, seen], v[:, :, seen], scoring._replace(left=-1)
        mask = mask if mask is None or mask.dim() == 0 else mask[..., seen]
    part = attention_part(plan, q, k, v, mask, out, out, scoring)
    if nan_if_hidden:
        part = part.with_tiling(min_row_sum=0.0)
    if is_decode and not scoring.has_window:
        part = _with_heads_as_queries(part)
    _launch_forward(plan, part, out, logsumexp)


def _launch_forward(plan: Plan, part: AttentionPart, out: Tensor, logsumexp: Tensor) -> None:
    policy = policy_for(plan.target)
    part = part.with_key(**policy.forward_attention_key(plan, _problem(part), part.key))
    if part.key["Lag"]:
        heads, most_parts = policy.attention_waves(_problem(part), part.key["Tile"])
        key_blocks = part.tiles(part.tiling.keys)
        each = ceil_div(key_blocks, most_parts)
        part = part.with_tiling(
            heads_per_wave=heads, parts=ceil_div(key_blocks, each), blocks_per_part=each
        )
    t = part.tiling
    jobs = t.batches * t.heads * part.tiles(t.queries) * t.parts
    if t.parts == 1:
        part.launch(plan, attention, jobs, part.sinks, out, logsumexp)
        return
    queries = logsumexp.numel()
    accs = plan.empty((queries, t.parts, t.value_size), torch.float32)
    statistics = plan.empty((queries, 2, t.parts, COPIES), torch.float32)
    part.launch(plan, attention, jobs, part.sinks, accs, statistics)
    block_dim = min(queries, plan.target.workers(CoreKind.VECTOR))
    key = {"Width": part.key["Width"]}
    plan.launch(merge_parts, block_dim, key, accs, statistics, out, logsumexp, t)


def _problem(part: AttentionPart) -> AttentionProblem:
    t, key, dtype = part.tiling, part.key, part.inputs[0].dtype
    sizes = t.batches * t.heads, t.queries, t.keys, key["Width"]
    is_banded = bool(t.causal) or min(t.left, t.right) < blocks.UNBOUNDED
    return AttentionProblem(*sizes, dtype, key["Mask"], is_banded)


def _with_heads_as_queries(part: AttentionPart) -> AttentionPart:
    """For one query per head: heads that share their keys become the rows of one block."""
    t = part.tiling
    steps = list(t.strides)
    for first in (blocks.Q_STRIDES, blocks.MASK_STRIDES, blocks.OUT_STRIDES):
        steps[first + 1 : first + 3] = steps[first + 1] * t.group, steps[first + 1]
    return part.with_tiling(
        heads=t.heads // t.group,
        group=1,
        queries=t.group,
        keys=1 if t.causal else t.keys,
        causal=0,
        slope=0,
        strides=steps,
    )


def _mask_kind(mask: Tensor | None) -> int:
    if mask is None:
        return blocks.NO_MASK
    kinds = {torch.bool: blocks.BOOL_MASK, torch.float32: blocks.FP32_MASK}
    return kinds.get(mask.dtype, blocks.NARROW_MASK)


def _readable_mask(plan: Plan, mask: Tensor, keys: int) -> tuple[Tensor, int]:
    """The mask with dense rows, and the tiling's `mask_step`."""
    if keys > 1 and (mask.dim() == 0 or mask.size(-1) == 1 or mask.stride(-1) == 0):
        # A transfer cannot repeat an element, so one block's worth of columns is spelled out.
        column = torch.atleast_1d(mask)[..., :1]
        return strides.with_dense_rows(
            plan, column.expand(*column.shape[:-1], MAX_ATTENTION_TILE)
        ), 0
    return (mask if mask.dim() == 0 else strides.with_dense_rows(plan, mask)), 1


def _leading_strides(x: Tensor) -> list[int]:
    """The batch, head and row strides, with 0 where `x` broadcasts."""
    steps = [0 if size == 1 else step for size, step in zip(x.shape, x.stride(), strict=True)]
    return [0, 0, 0, 0, *steps][-4:-1]
