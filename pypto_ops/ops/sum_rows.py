"""The private op that sums a matrix's rows, with which backward passes undo a broadcast."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from pypto_ops.ir.enums import CoreKind
from pypto_ops.kernels.rows.sum_rows import WIDTH, SumTiling
from pypto_ops.kernels.rows.sum_rows import sum_rows as kernel
from pypto_ops.planning import strides
from pypto_ops.registry import library
from pypto_ops.runtime.replay import fp32_scratch
from pypto_ops.runtime.selection import target_for

# With fewer rows than this to save, a second launch costs more than it gains.
_MIN_ROWS_PER_PART = 512


def sum_rows_into(out: Tensor, x: Tensor) -> None:
    """`out` is contiguous, and of any floating dtype."""
    if x.numel() == 0:
        out.zero_()
        return
    rows, cols = x.shape
    workers = target_for(x.device.type).workers(CoreKind.VECTOR)
    fold = 1
    if x.is_contiguous() and rows > WIDTH:
        # Narrow rows are laid side by side, to fill the kernel's chunks.
        fold = math.gcd(rows, max(1, WIDTH // 2 ** (cols - 1).bit_length()))
    x = strides.with_dense_rows(x.reshape(rows // fold, cols * fold))
    across = -(-x.size(1) // WIDTH)
    parts = max(1, min(workers // across, x.size(0) // _MIN_ROWS_PER_PART))
    sums = out if parts * fold == 1 else fp32_scratch(x, parts * fold, cols)
    dtypes = library.kernel_dtypes(x=x, out=sums)
    tiling = SumTiling(parts, *x.shape, x.stride(0))
    kernel[None, min(workers, parts * across), dtypes](x, sums, tiling)
    if sums is not out:
        sum_rows_into(out, sums)


def _allocate(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    library.require_one_float_dtype("_sum_rows", x=x)
    _, cols = x.shape
    return x.new_empty(cols, dtype=dtype)


def _run(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    out = _allocate(x, dtype)
    sum_rows_into(out, x)
    return out


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.shape = inputs[0].shape


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
    return grad.expand(ctx.shape), None


library.define(
    "_sum_rows(Tensor x, ScalarType? dtype=None) -> Tensor", _run, _allocate, _save, _backward
)
