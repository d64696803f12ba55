"""The private op that sums a matrix's rows, with which backward passes undo a broadcast."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Size, Tensor

from pypto_ops.ir.enums import CoreKind
from pypto_ops.kernels.rows.sum_rows import WIDTH, SumTiling
from pypto_ops.kernels.rows.sum_rows import sum_rows as kernel
from pypto_ops.planning import strides
from pypto_ops.registry import checks
from pypto_ops.registry.define import define
from pypto_ops.registry.op import Op
from pypto_ops.registry.sharding import Sharding
from pypto_ops.runtime.plan import Plan

# With fewer rows than this to save, a second launch costs more than it gains.
_MIN_ROWS_PER_PART = 512


def _outputs(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    checks.require_one_float_dtype("_sum_rows", x=x)
    _, cols = x.shape
    return x.new_empty(cols, dtype=dtype)


def plan_sum_rows(plan: Plan, out: Tensor, x: Tensor, dtype: torch.dtype | None = None) -> None:
    """`out` is contiguous, and of any floating dtype."""
    if x.numel() == 0:
        plan.fill(out, 0)
        return
    rows, cols = x.shape
    workers = plan.target.workers(CoreKind.VECTOR)
    fold = 1
    if x.is_contiguous() and rows > WIDTH:
        # Narrow rows are laid side by side, to fill the kernel's chunks.
        fold = math.gcd(rows, max(1, WIDTH // 2 ** (cols - 1).bit_length()))
    x = strides.with_dense_rows(plan, x.view(rows // fold, cols * fold))
    across = -(-x.size(1) // WIDTH)
    parts = max(1, min(workers // across, x.size(0) // _MIN_ROWS_PER_PART))
    sums = out if parts * fold == 1 else plan.empty((parts * fold, cols), torch.float32)
    tiling = SumTiling(parts, *x.shape, x.stride(0))
    plan.launch(kernel, min(workers, parts * across), {}, x, sums, tiling)
    if sums is not out:
        plan_sum_rows(plan, out, sums)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.shape = inputs[0].shape


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
    return grad.expand(ctx.shape), None


def _sharding(x: Size, dtype: Any) -> Sharding:
    return Sharding([["rows", "cols"]], [["cols"]])


define(
    Op(
        "_sum_rows(Tensor x, ScalarType? dtype=None) -> Tensor",
        _outputs,
        plan_sum_rows,
        save=_save,
        backward=_backward,
        sharding=_sharding,
    )
)
