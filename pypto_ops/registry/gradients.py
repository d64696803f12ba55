"""Pieces of backward formulas, computed by the library's own ops."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def sum_to_shape(grad: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """Undoes a broadcast. A sum is rounded to `dtype`, by default that of `grad`."""
    padded = [1] * (grad.dim() - len(shape)) + list(shape)
    summed = [axis for axis, size in enumerate(padded) if size == 1 and grad.size(axis) != 1]
    if not summed:
        return grad.reshape(shape)
    kept = [axis for axis in range(grad.dim()) if axis not in summed]
    terms = _flatten(grad.permute(*summed, *kept), len(summed))
    return torch.ops.pypto._sum_rows(terms, dtype).reshape(shape)


def needed(ctx: Any, count: int) -> tuple[bool, ...]:
    """`needs_input_grad`, with the trailing arguments that the dispatcher drops as defaults."""
    return (*ctx.needs_input_grad, *[False] * count)[:count]


def scaled(tensor: Tensor, factor: float) -> Tensor:
    return tensor if factor == 1 else torch.ops.pypto.add(tensor.new_zeros(()), tensor, factor)


def as_matrix(tensor: Tensor) -> Tensor:
    """All axes but the last as rows."""
    return _flatten(tensor, tensor.dim() - 1)


def _flatten(tensor: Any, cut: int) -> Tensor:
    """The axes before `cut` as rows, and the others as columns."""
    if hasattr(tensor, "placements") and torch.__version__ < "2.13":
        # Such a DTensor cannot merge a sharded axis into an outer one.
        from torch.distributed.tensor import Replicate

        places = [
            Replicate() if place.is_shard() and place.dim not in (0, cut) else place
            for place in tensor.placements
        ]
        tensor = tensor.redistribute(placements=places)
    return tensor.reshape(math.prod(tensor.shape[:cut]), math.prod(tensor.shape[cut:]))
