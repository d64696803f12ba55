"""The rules for reductions along rows, and for the values that have one number for each row.

A row is a tensor's last axis. For a region of shape [..., N], a per-row node has the shape
[..., 1], or else [...] if its reduction has dropped the axis.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_or_true

from pypto_ops.inductor.graph.nodes import Unfusable, argument, is_one, known_equal, value_of

aten = torch.ops.aten
REDUCTIONS = (aten.sum.dim_IntList, aten.mean.dim, aten.amax.default, aten.amin.default)
# The views that only a per-row node may take inside a region.
PER_ROW_VIEWS = (aten.unsqueeze.default, aten.squeeze.dim, aten.squeeze.dims, aten.expand.default)
# One core reduces a whole row. Longer rows are seldom enough to occupy the other cores.
MAX_ROW_LENGTH = 2**18


def check_reduction(node: Node) -> None:
    x, axes = value_of(node.args[0]), argument(node, 1, "dim") or []
    axes = [axes] if isinstance(axes, int) else axes
    if x.dim() == 0 or [axis % x.dim() for axis in axes] != [x.dim() - 1]:
        raise Unfusable("a kernel reduces only the last axis")
    if is_one(x.size(-1)):
        raise Unfusable("its rows have one element")
    check_length(x.size(-1))


def check_length(length: Any) -> None:
    if guard_or_true(length > MAX_ROW_LENGTH):
        raise Unfusable(f"kernels work along rows of at most {MAX_ROW_LENGTH} elements")


def is_per_row(shape: Sequence[Any], full: Sequence[Any]) -> bool:
    if not full or is_one(full[-1]):
        return False
    return known_equal(shape, full[:-1]) or known_equal(shape, (*full[:-1], 1))


def check_user(node: Node, inside: list[Node], outside: list[Node], full: Sequence[Any]) -> None:
    """For a pointwise node that reads a per-row member of a region whose shape is `full`."""
    shape = value_of(node).shape
    if len(full) == 1:  # its one row cannot be taken for a column
        fits = known_equal(shape, full) or is_per_row(shape, full)
    elif any(value_of(x).dim() < len(full) for x in inside):
        # Without its last axis, a value would broadcast down the columns.
        fits = all(known_equal(value_of(x).shape, full[:-1]) for x in inside)
        fits = fits and not any(value_of(x).dim() for x in outside)
    else:
        fits = all(known_equal(value_of(x).shape[:-1], full[:-1]) for x in inside)
        fits = fits and (known_equal(shape, full) or known_equal(shape, (*full[:-1], 1)))
    if not fits:
        raise Unfusable("it broadcasts a reduction otherwise than along its rows")


def check_view(node: Node, full: Sequence[Any]) -> None:
    """For a view of a per-row member."""
    source, shape = value_of(node.args[0]), value_of(node).shape
    if node.target is aten.expand.default:
        fits = len(full) in (1, source.dim()) and known_equal(shape, full)
    else:
        fits = is_per_row(shape, full)
    if not fits:
        raise Unfusable("it regroups the rows of a reduction")


def is_per_row_input(source: Node, result: Tensor) -> bool:
    """Whether an operand differs from row to row of the result, but not along a row."""
    x = value_of(source)
    if is_uniform(x) or is_one(result.size(-1)):
        return False
    # An argument's strides may change between calls of an exported program, and an expand's cannot.
    if source.target is aten.expand.default:
        x = value_of(source.args[0])
    return is_one(x.size(-1))


def is_uniform(x: Tensor) -> bool:
    """Whether all of its elements are one number in memory."""
    return all(is_one(n) or known_equal([s], [0]) for n, s in zip(x.shape, x.stride(), strict=True))
