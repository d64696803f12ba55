"""Fits tensors of any strides to the few axes that a kernel has."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from pypto_ops.runtime.plan import Plan


class Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]  # one per operand


def axes_of(tensors: Sequence[torch.Tensor], count: int) -> list[Axis]:
    """The first `count` axes of tensors that agree in them."""
    strides = zip(*(tensor.stride()[:count] for tensor in tensors), strict=True)
    return [Axis(size, steps) for size, steps in zip(tensors[0].shape, strides, strict=False)]


def merge(outer: Axis, inner: Axis) -> Axis | None:
    """One axis that walks both, if every operand allows it."""
    if inner.size == 1:
        return outer
    if outer.size == 1 or outer.strides == tuple(step * inner.size for step in inner.strides):
        return Axis(outer.size * inner.size, inner.strides)
    return None


def collapse(axes: Sequence[Axis]) -> list[Axis]:
    result: list[Axis] = []
    for axis in axes:
        if result and (merged := merge(result[-1], axis)):
            result[-1] = merged
        else:
            result.append(axis)
    return result


def pad(axes: list[Axis], count: int, operands: int) -> list[Axis]:
    return [Axis(1, (0,) * operands)] * (count - len(axes)) + axes


def table(axes: Sequence[Axis], length: int) -> list[int]:
    """The `strides` of a TilingData: those of each operand in turn, then zeros up to `length`."""
    steps = [
        step for operand in zip(*(axis.strides for axis in axes), strict=True) for step in operand
    ]
    return steps + [0] * (length - len(steps))


def is_dense_along(tensor: torch.Tensor, axis: int) -> bool:
    return tensor.stride(axis) == 1 or tensor.size(axis) == 1


def with_dense_rows(plan: Plan, tensor: torch.Tensor) -> torch.Tensor:
    """A tensor with stride 1 on its last axis, as transfers need. Broadcast rows stay broadcast."""
    if is_dense_along(tensor, -1):
        return tensor
    return _spelled_out(plan, tensor, 1)


def for_l1(plan: Plan, tensor: torch.Tensor, row_axes: int = 1) -> torch.Tensor:
    """As `with_dense_rows`, but a load into L1 cannot repeat a row along any of `row_axes`."""
    pairs = list(zip(tensor.shape, tensor.stride(), strict=True))[-1 - row_axes : -1]
    if is_dense_along(tensor, -1) and all(step or size == 1 for size, step in pairs):
        return tensor
    return _spelled_out(plan, tensor, 1 + row_axes)


def for_product(plan: Plan, matrix: torch.Tensor) -> torch.Tensor:
    """`for_l1`, for an operand that may be transposed."""
    return for_l1(plan, matrix.mT).mT if matrix.stride(-2) == 1 else for_l1(plan, matrix)


def _spelled_out(plan: Plan, tensor: torch.Tensor, count: int) -> torch.Tensor:
    """A copy in which only the axes before the last `count` can be broadcast."""
    pairs = zip(tensor.shape[:-count], tensor.stride(), strict=False)
    distinct = [1 if step == 0 else size for size, step in pairs]
    compact = tensor.as_strided((*distinct, *tensor.shape[-count:]), tensor.stride())
    return plan.contiguous(compact).expand(tensor.shape)


def dense_or(plan: Plan, vector: torch.Tensor | None, placeholder: torch.Tensor) -> torch.Tensor:
    """A kernel does not touch an absent input, so any tensor can take its place."""
    return placeholder if vector is None else plan.contiguous(vector)


def require_contiguous(outputs: Sequence[torch.Tensor]) -> None:
    """Kernels take strides only for their inputs."""
    if not all(x.is_contiguous() for x in outputs):
        raise RuntimeError(
            "a planner's outputs must be dense: write to plan.contiguous(x), and plan.copy it back"
        )
