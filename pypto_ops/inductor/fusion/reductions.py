"""Spells a reduction over any axes as reductions along rows and sums down columns.

These functions are traced, on fake tensors. They raise `Unfusable` for what kernels cannot do.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

from pypto_ops.inductor.fusion import rows
from pypto_ops.inductor.graph.nodes import Unfusable, is_contiguous, is_one

Axes = int | Sequence[int] | None
_PAIRWISE: dict[str, Any] = {"sum": torch.add, "amax": torch.maximum, "amin": torch.minimum}
_MAX_UNROLLED = 8  # slices that a pointwise kernel combines
_SHORT_ROW = 64  # a row of fewer elements does not fill a register
_LONGEST_PART = 4096


def axes_of(x: Tensor, dim: Axes) -> list[int]:
    """In order. No axes means all of them."""
    if x.dim() == 0:
        raise Unfusable("it reduces a tensor with no axes")
    given = [dim] if isinstance(dim, int) else dim or range(x.dim())
    return sorted(axis % x.dim() for axis in given)


def count(x: Tensor, axes: Sequence[int]) -> Any:
    return functools.reduce(lambda a, b: a * b, (x.size(axis) for axis in axes))


def finish(x: Tensor, axes: Sequence[int], keepdim: bool, dtype: torch.dtype) -> Tensor:
    """Takes a result that has kept its axes."""
    return x.to(dtype) if keepdim else x.to(dtype).squeeze(tuple(axes))


def mean(x: Tensor, axes: Sequence[int]) -> Tensor:
    return reduce("sum", x, axes) / count(x, axes)


def reduce(name: str, x: Tensor, axes: Sequence[int]) -> Tensor:
    """`sum`, `amax` or `amin`, which keeps the axes. A sum is in fp32."""
    long_axes = [axis for axis in range(x.dim()) if not is_one(x.size(axis))]
    if not (reduced := [axis for axis in long_axes if axis in axes]):
        return x.float() + 0 if name == "sum" else x.clone()
    kept = [axis for axis in long_axes if axis not in axes]
    if trailing := [axis for axis in reduced if axis > max(kept, default=-1)]:
        result = _along_rows(name, x, trailing)
    elif name == "sum" and reduced[-1] < kept[0]:
        return _down_columns(x, reduced[-1] + 1)
    else:
        result = _by_slices(name, x, reduced[-1])
    is_done = all(is_one(result.size(axis)) for axis in reduced)
    return result if is_done else reduce(name, result, axes)


def _along_rows(name: str, x: Tensor, axes: list[int]) -> Tensor:
    """Reduces the last of these axes, or all of them. Only axes of size 1 follow them."""
    first = axes[-1]
    if statically_known_true(x.size(first) < _SHORT_ROW) and is_contiguous(x):
        first = axes[0]
    if not is_one(x.stride(axes[-1])):
        raise Unfusable("its rows are not dense")
    outer = x.shape[:first]
    flat = x if first == x.dim() - 1 else x.view(*outer, -1)
    length = flat.size(-1)
    if isinstance(length, int) and length > rows.MAX_ROW_LENGTH:
        if (part := math.gcd(length, _LONGEST_PART)) >= _SHORT_ROW:
            flat = reduce(name, flat.view(*outer, -1, part), [first + 1]).squeeze(-1)
    rows.check_length(flat.size(-1))
    options = {"dtype": torch.float32} if name == "sum" else {}
    result = getattr(flat, name)(-1, keepdim=True, **options)
    return result if result.dim() == x.dim() else result.view(*outer, *[1] * (x.dim() - first))


def _down_columns(x: Tensor, leading: int, dtype: torch.dtype = torch.float32) -> Tensor:
    if not (is_contiguous(x) or (x.dim() == 2 and is_one(x.stride(1)))):
        raise Unfusable("its rows are not dense")
    matrix = x if x.dim() == 2 else x.view(count(x, range(leading)), -1)
    return torch.ops.pypto._sum_rows(matrix, dtype).view(*[1] * leading, *x.shape[leading:])


def _by_slices(name: str, x: Tensor, axis: int) -> Tensor:
    if not (isinstance(size := x.size(axis), int) and size <= _MAX_UNROLLED):
        raise Unfusable(
            f"kernels sum leading axes, reduce trailing ones, and other axes up to {_MAX_UNROLLED}"
        )
    slices = [x.narrow(axis, at, 1) for at in range(size)]
    first = slices[0].float() if name == "sum" else slices[0]
    return functools.reduce(_PAIRWISE[name], slices[1:], first)


# ATen's own reductions, with their arguments


def sum_(x: Tensor, dim: Axes = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    axes = axes_of(x, dim)
    if x.dtype is torch.bool and not (dtype and dtype.is_floating_point):
        if not guard_or_false(count(x, axes) <= 2**24):
            raise Unfusable("fp32 could not hold the count")
        return finish(reduce("sum", x.float(), axes), axes, keepdim, dtype or torch.int64)
    x = x.to(dtype or x.dtype)
    if not x.is_floating_point():
        raise Unfusable("kernels sum no integers")
    if axes == list(range(len(axes))) and not is_one(count(x, axes)):
        if not all(map(is_one, x.shape[len(axes) :])):  # it rounds by itself, which saves a launch
            return finish(_down_columns(x, len(axes), x.dtype), axes, keepdim, x.dtype)
    return finish(reduce("sum", x, axes), axes, keepdim, x.dtype)


def mean_(x: Tensor, dim: Axes = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    axes, x = axes_of(x, dim), x.to(dtype or x.dtype)
    return finish(mean(x, axes), axes, keepdim, x.dtype)


def extreme(name: str, x: Tensor, dim: Axes = None, keepdim: bool = False) -> Tensor:
    axes, real = axes_of(x, dim), x if x.is_floating_point() else x.float()
    return finish(reduce(name, real, axes), axes, keepdim, x.dtype)


def truth(name: str, x: Tensor, dim: Axes = None, keepdim: bool = False) -> Tensor:
    """`any` or `all`, for which an empty list of axes means none."""
    if dim == []:
        raise Unfusable("it reduces no axis")
    return extreme(name, x.bool(), dim, keepdim)
