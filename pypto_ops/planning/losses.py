"""Plans launches of the kernels in `kernels/losses/`."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from pypto_ops.ir.enums import CoreKind
from pypto_ops.kernels.common.share import ceil_div
from pypto_ops.kernels.losses.cross_entropy import MERGED_ROWS, merge_losses, scan_logits
from pypto_ops.kernels.losses.cross_entropy_backward import cross_entropy_backward
from pypto_ops.kernels.losses.row_parts import MAX_WIDTH, LossTiling, count_jobs
from pypto_ops.planning import strides
from pypto_ops.planning.policy import policy_for
from pypto_ops.runtime.plan import Plan

_LOWEST = torch.finfo(torch.float32).min
_LEAST_WORK = 1024  # a narrower row takes about as long as one of this many logits


class Labels(NamedTuple):
    """What the logits are scored against. There is at least one row."""

    target: Tensor  # contiguous
    classes: int
    ignore_index: int
    smoothing: float
    width: int = MAX_WIDTH  # of a part


class Slab(NamedTuple):
    """The logits of some of the classes, for every row."""

    logits: Tensor
    first_class: int = 0


def plan_losses(
    plan: Plan, outputs: tuple[Tensor, ...], slabs: Iterable[Slab], labels: Labels
) -> None:
    """Each slab is scanned before the next is asked for, so they may share their memory."""
    losses, live, row_max, row_sum = outputs
    rows, can_trap = losses.numel(), policy_for(plan.target).can_trap
    statistics = plan.empty((3, ceil_div(labels.classes, labels.width), rows), torch.float32)
    picked = plan.empty((rows,), torch.float32)
    if not can_trap:
        plan.fill(picked, math.nan)  # which stays where a target is out of range
    for slab in slabs:
        logits, tiling, block_dim = _fit(plan, slab, labels)
        args = logits, labels.target, statistics, picked, live, _LOWEST, tiling
        plan.launch(scan_logits, block_dim, {"Traps": can_trap}, *args)
    block_dim = min(ceil_div(rows, MERGED_ROWS), plan.target.workers(CoreKind.VECTOR))
    tensors = statistics, picked, live, losses, row_max, row_sum
    plan.launch(merge_losses, block_dim, {}, *tensors, _LOWEST, labels.smoothing, tiling)


def per_row_inputs(plan: Plan, grad: Tensor, row_max: Tensor, row_sum: Tensor) -> list[Tensor]:
    """The gradient of a sum or a mean is one number for all rows, and is not copied."""
    return [plan.reshape(grad, (grad.numel(),)), plan.contiguous(row_max), plan.contiguous(row_sum)]


def plan_logit_grads(
    plan: Plan, out: Tensor, slab: Slab, labels: Labels, per_row: list[Tensor]
) -> None:
    """`out` is contiguous, and `per_row` comes from `per_row_inputs`."""
    grad, row_max, row_sum = per_row
    logits, tiling, block_dim = _fit(plan, slab, labels)
    other_label = labels.smoothing / labels.classes
    tensors = grad, logits, labels.target, row_max, row_sum, out
    numbers = grad.stride(0), other_label, other_label + (1 - labels.smoothing)
    plan.launch(cross_entropy_backward, block_dim, {}, *tensors, *numbers, tiling)


def _fit(plan: Plan, slab: Slab, labels: Labels) -> tuple[Tensor, LossTiling, int]:
    """The kernels have two leading axes, so logits that were shifted by a token need no copy."""
    logits = strides.with_dense_rows(plan, slab.logits)
    if len(_leading_axes(logits)) > 2:
        logits = plan.contiguous(logits)
    outer, inner = strides.pad(_leading_axes(logits), 2, 1)
    tiling = LossTiling(
        rows=labels.target.numel(),
        inner=inner.size,
        cols=logits.size(-1),
        outer_stride=outer.strides[0],
        inner_stride=inner.strides[0],
        first_class=slab.first_class,
        classes=labels.classes,
        width=labels.width,
        target_bytes=labels.target.itemsize,
        ignore_index=labels.ignore_index,
    )
    work = tiling.rows * max(tiling.cols, _LEAST_WORK)
    return logits, tiling, min(count_jobs(tiling), policy_for(plan.target).vector_blocks(work))


def _leading_axes(logits: Tensor) -> list[strides.Axis]:
    count = logits.dim() - 1 if logits.numel() else 0  # with no classes, strides mean nothing
    return strides.collapse(strides.axes_of([logits], count))
