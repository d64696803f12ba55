"""Reads how a model lays out its heads before and after attention, so that none is copied."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from pypto_ops.inductor.graph import calls
from pypto_ops.inductor.graph.calls import name_of
from pypto_ops.inductor.graph.nodes import (
    Inserter,
    argument,
    is_contiguous,
    known_equal,
    value_of,
)

aten = torch.ops.aten
_RESHAPES = ("reshape", "view", "flatten", "contiguous", "clone", "_unsafe_view")


def unrepeated(insert: Inserter, result: Node, k: Node, v: Node) -> tuple[Node, Node]:
    """k and v from before their heads were repeated, since our op shares heads by itself."""
    sources = [x for x in (_source_of_repeat(k), _source_of_repeat(v)) if x is not None]
    if len(sources) < 2 or not known_equal(*(value_of(x).shape[:2] for x in sources)):
        return k, v
    for source, repeated in zip(sources, (k, v), strict=True):
        # The repeat is a copy, so a later change on one side of it does not reach the other.
        steps = _steps_between(source, repeated)
        if calls.first_change([source, *steps], steps[0], result):
            return k, v
        if value_of(result).requires_grad and calls.first_change([source], result):
            return k, v
    k, v = (insert(aten.squeeze.dim, x, 2) if value_of(x).dim() == 5 else x for x in sources)
    return k, v


def transposed(insert: Inserter, node: Node) -> Node:
    """`node` with its last two axes swapped. That is its source, if it is such a swap itself."""
    if _swaps(node, value_of(node).dim() - 2) and _keeps_kind(node) and not calls.is_in_place(node):
        return node.args[0]  # type: ignore[return-value]
    return insert(aten.transpose.int, node, -1, -2)


def merging_copy(node: Node) -> Node | None:
    """The contiguous [B, S, H, D] copy of attention's result, if that is all that is made of it."""
    user: Any = calls.only_user(node)
    while name_of(user) in ("reshape", "view") and _has_same_shape(user, node):
        user = calls.only_user(user)
    if value_of(node).dim() != 4 or not _swaps(user, 1):
        return None
    copy: Any = calls.only_user(user)
    is_copy = name_of(copy) in ("contiguous", "reshape", "flatten", "clone")
    return copy if is_copy and copy.args[:1] == (user,) and is_contiguous(value_of(copy)) else None


def _source_of_repeat(node: Node) -> Node | None:
    """The [B, Hkv, L, D] or [B, Hkv, 1, L, D] tensor, each of whose heads `node` repeats."""
    if value_of(node).dim() != 4:
        return None
    step: Any = node
    while name_of(step) in _RESHAPES and step.args and _keeps_kind(step):
        step = step.args[0]
    if not (name_of(step) and step.args and _keeps_kind(step)):
        return None
    batch, _, *inner = value_of(node).shape
    source, shape = step.args[0], value_of(step.args[0]).shape
    if name_of(step) == "repeat_interleave":
        is_even = isinstance(value_of(argument(step, 1, "repeats")), int | torch.SymInt)
        is_repeat = is_even and argument(step, 2, "dim") in (1, -3) and len(shape) == 4
    else:
        is_repeat = name_of(step) in ("expand", "repeat") and known_equal(shape[-3:-2], [1])
        is_repeat &= len(shape) == value_of(step).dim() in (4, 5)
        is_repeat &= known_equal(shape[:-3], value_of(step).shape[:-3])
    for found in (shape, value_of(step).shape):
        is_repeat &= known_equal([*found[:1], *found[-2:]], [batch, *inner])
    return source if is_repeat else None


def _keeps_kind(node: Node) -> bool:
    """`view` may change the dtype, and a tensor made under `no_grad` stops gradients."""
    if not (calls.is_plain(node) and calls.is_plain(node.args[0])):
        return False
    before, after = value_of(node.args[0]), value_of(node)
    stops_gradient = before.requires_grad and after is not before and after.grad_fn is None
    return before.dtype == after.dtype and not stops_gradient


def _steps_between(source: Node, node: Any) -> list[Node]:
    return [] if node is source else [*_steps_between(source, node.args[0]), node]


def _has_same_shape(first: Node, second: Node) -> bool:
    a, b = value_of(first), value_of(second)
    return a.dtype == b.dtype and known_equal(a.shape, b.shape)


def _swaps(node: Any, axis: int) -> bool:
    """Whether the node swaps this axis with the next."""
    if not calls.is_plain(node) or not node.args or node.kwargs:
        return False
    rank = value_of(node).dim()
    if node.target is getattr:
        return node.args[1] == "mT" and axis == rank - 2
    if node.target is torch.ops.aten.mT:
        return axis == rank - 2
    given = [x for arg in node.args[1:] for x in (arg if isinstance(arg, list | tuple) else [arg])]
    if not rank or not all(type(x) is int for x in given):
        return False
    order = [*range(axis), axis + 1, axis, *range(axis + 2, rank)]
    swaps = {"transpose": ([axis, axis + 1], [axis + 1, axis]), "permute": (order,)}
    return [x % rank for x in given] in swaps.get(name_of(node), ())
