"""Spells the ops that join or pad tensors as `cat`, and slices a `cat` without making it."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from pypto_ops.generate.spec import DTYPE_NAMES
from pypto_ops.inductor.graph.nodes import (
    Inserter,
    Unfusable,
    argument,
    is_contiguous,
    known_equal,
    value_of,
)
from pypto_ops.inductor.graph.sizes import shape_argument, size_argument

aten = torch.ops.aten
CAT, SLICE, FULL = aten.cat.default, aten.slice.Tensor, aten.full.default


class Piece(NamedTuple):
    node: Node
    start: Any
    end: Any


def axis_of(node: Node) -> int:
    """Of a `cat` or a slice."""
    return argument(node, 1, "dim", 0) % value_of(node).dim()


def pieces_of(cat: Node) -> list[Piece]:
    """Without the empty ones, which may have one axis whatever the others have."""
    axis, start, pieces = axis_of(cat), 0, []
    for node in argument(cat, 0, "tensors"):
        x = value_of(node)
        if x.dim() == value_of(cat).dim() and not known_equal([x.size(axis)], [0]):
            pieces.append(Piece(node, start, start := start + x.size(axis)))
    return pieces


def bounds_of(node: Node) -> tuple[Any, Any]:
    """The start and end of a slice with a step of 1."""
    size = value_of(node.args[0]).size(axis_of(node))
    start = value_of(argument(node, 2, "start"))
    start = _clamped(0 if start is None else start, size)
    if argument(node, 4, "step", 1) != 1:
        raise Unfusable("the slice has a step")
    return start, start + value_of(node).size(axis_of(node))


def _clamped(position: Any, size: Any) -> Any:
    if statically_known_true(position < 0):
        position = position + size
    if not (statically_known_true(position >= 0) and statically_known_true(position <= size)):
        raise Unfusable("the slice may start outside its tensor")
    return position


def narrowed(insert: Inserter, node: Node, axis: int, start: Any, end: Any) -> Node:
    """A node with the values of a slice. It may or may not be a view."""
    x = value_of(node)
    if known_equal([start, end], [0, x.size(axis)]):
        return node
    if node.target is FULL:
        return _filled(insert, x, axis, end - start, node.args[1])
    if node.target is CAT and axis_of(node) == axis and is_uniform_cat(node):
        with contextlib.suppress(Unfusable):
            parts = [_overlap(x, start, end) for x in pieces_of(node)]
            if nodes := [narrowed(insert, x.node, axis, x.start, x.end) for x in parts if x]:
                return nodes[0] if len(nodes) == 1 else joined(insert, nodes, axis)
    return insert(SLICE, node, axis, size_argument(insert, start), size_argument(insert, end))


def _overlap(piece: Piece, start: Any, end: Any) -> Piece | None:
    """The part of the piece that is in a range, counted from the piece's start."""

    def is_before(a: Any, b: Any) -> bool:
        if not (statically_known_true(a <= b) or statically_known_true(a >= b)):
            raise Unfusable("the order of two sizes is not known")
        return statically_known_true(a <= b)

    if is_before(piece.end, start) or is_before(end, piece.start):
        return None
    first = piece.start if is_before(start, piece.start) else start
    last = piece.end if is_before(piece.end, end) else end
    return Piece(piece.node, first - piece.start, last - piece.start)


def is_uniform_cat(node: Node) -> bool:
    """Whether it converts no piece to another dtype."""
    return all(value_of(x.node).dtype == value_of(node).dtype for x in pieces_of(node))


def joined(insert: Inserter, nodes: Sequence[Node], axis: int) -> Node:
    """Their `cat`, in which a `cat` along the same axis gives its own pieces."""
    flat = []
    for node in nodes:
        is_nested = node.target is CAT and axis_of(node) == axis and len(node.users) <= 1
        pieces = pieces_of(node) if is_nested and is_uniform_cat(node) else []
        flat += [x.node for x in pieces] or [node]  # an empty one still counts for the dtype
    return insert(CAT, flat, axis)


def _filled(insert: Inserter, like: torch.Tensor, axis: int, size: Any, fill: Any) -> Node:
    shape = shape_argument(insert, [*like.shape[:axis], size, *like.shape[axis + 1 :]])
    return insert(FULL, shape, fill, dtype=like.dtype, device=like.device)


def _padded(insert: Inserter, node: Node, axis: int, before: Any, after: Any, fill: Any) -> Node:
    if not (statically_known_true(before >= 0) and statically_known_true(after >= 0)):
        raise Unfusable("the padding may be negative")
    first, last = (
        [] if known_equal([size], [0]) else [_filled(insert, value_of(node), axis, size, fill)]
        for size in (before, after)
    )
    return joined(insert, [*first, node, *last], axis)


# Each of these gives a node with the values of its op's result.


def _slice_backward(insert: Inserter, old: Node) -> Node:
    grad, _, axis, start, _, step = old.args
    axis, result = axis % value_of(old).dim(), value_of(old)
    if step != 1:
        raise Unfusable("the slice has a step")
    before = _clamped(value_of(start), result.size(axis))
    after = result.size(axis) - before - value_of(grad).size(axis)
    return _padded(insert, grad, axis, before, after, 0)  # type: ignore[arg-type]


def _select_backward(insert: Inserter, old: Node) -> Node:
    grad, _, axis, index = old.args
    size = value_of(old).size(axis := axis % value_of(old).dim())
    before, row = _clamped(value_of(index), size), insert(aten.unsqueeze.default, grad, axis)
    return _padded(insert, row, axis, before, size - before - 1, 0)


def _pad(insert: Inserter, old: Node) -> Node:
    node, widths = old.all_input_nodes[0], [value_of(x) for x in argument(old, 1, "pad")]
    if not widths:
        raise Unfusable("it pads no axis")
    for i, pair in enumerate(zip(widths[::2], widths[1::2], strict=True)):
        node = _padded(
            insert, node, value_of(old).dim() - 1 - i, *pair, argument(old, 2, "value", 0)
        )
    return node


def _stack(insert: Inserter, old: Node) -> Node:
    rows = [insert(aten.unsqueeze.default, x, axis_of(old)) for x in argument(old, 0, "tensors")]
    return joined(insert, rows, axis_of(old))


def _roll(insert: Inserter, old: Node) -> Node:
    node, shifts, axes = (
        old.all_input_nodes[0],
        argument(old, 1, "shifts"),
        argument(old, 2, "dims"),
    )
    if len(axes or ()) != 1 or not value_of(old).dim():
        raise Unfusable("it rolls several axes")
    size = value_of(old).size(axis := axes[0] % value_of(old).dim())
    cut = _clamped(-value_of(shifts[0]), size)
    ends = [narrowed(insert, node, axis, *bounds) for bounds in [(cut, size), (0, cut)]]
    return joined(insert, ends, axis)


_SPELLINGS: dict[Any, Callable[[Inserter, Node], Node]] = {
    aten.slice_backward.default: _slice_backward,
    aten.select_backward.default: _select_backward,
    aten.constant_pad_nd.default: _pad,
    aten.stack.default: _stack,
    aten.roll.default: _roll,
    CAT: lambda insert, old: joined(insert, argument(old, 0, "tensors"), axis_of(old)),
}


def spell_as_cat(graph: Graph) -> None:
    """Also spells a `split` as slices. Call it on a functional graph."""
    for node in list(graph.nodes):
        with contextlib.suppress(Unfusable):
            if node.target in _SPELLINGS and value_of(node).dtype in DTYPE_NAMES:
                _respell(node)
            elif node.target in (aten.split.Tensor, aten.split_with_sizes.default):
                _split(node)
    graph.eliminate_dead_code()


def _respell(old: Node) -> None:
    new = _SPELLINGS[old.target](insert := Inserter(old), old)
    # Pieces that are one element wide cannot be transferred in runs.
    if new.target is CAT and is_contiguous(value_of(new)) and has_wide_pieces(new):
        if len(pieces := pieces_of(new)) == 1 and is_uniform_cat(new):
            new = insert(aten.clone.default, pieces[0].node, memory_format=torch.contiguous_format)
        if not is_contiguous(value_of(old)):
            new = insert(aten.detach.default, insert.with_layout_of(new, old))
        old.replace_all_uses_with(new)
        old.graph.erase_node(old)


def has_wide_pieces(cat: Node) -> bool:
    return not any(
        known_equal([value_of(x.node).size(-1)], [1]) for x in pieces_of(cat)
    ) or known_equal([value_of(cat).size(-1)], [1])


def _split(node: Node) -> None:
    source, parts = node.all_input_nodes[0], value_of(node)
    axis, insert = argument(node, 2, "dim", 0) % parts[0].dim(), Inserter(node)
    for item in [x for x in node.users if x.target is operator.getitem]:
        start = sum(x.size(axis) for x in parts[: item.args[1]])
        bounds = shape_argument(insert, [start, start + value_of(item).size(axis)])
        item.replace_all_uses_with(insert(SLICE, source, axis, *bounds))
