"""Moves slices, transposes and `cat` out of pointwise chains, where they would end a kernel.

A slice or a transpose moves up, until it is a view of a tensor that is stored anyway. A `cat` moves
down, until each of its pieces can be written where it belongs. So rotary embedding becomes two
chains, each of which reads halves of its inputs and writes a half of the result.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, statically_known_true

from pypto_ops.generate.spec import MAX_STEPS
from pypto_ops.inductor.fusion import lowering, rows
from pypto_ops.inductor.fusion.concatenations import (
    CAT,
    SLICE,
    axis_of,
    bounds_of,
    has_wide_pieces,
    is_uniform_cat,
    joined,
    narrowed,
    pieces_of,
)
from pypto_ops.inductor.fusion.region import PRODUCTS, RESHAPES, Builder
from pypto_ops.inductor.graph.nodes import (
    PERMUTES,
    Inserter,
    Unfusable,
    erase_dead,
    is_contiguous,
    is_one,
    known_equal,
    memory_order,
    permutation_of,
    value_of,
)

aten = torch.ops.aten
MAX_PIECES = 8  # each gets its own copy of the chain
_COPIES = "pypto_copies"  # in a node's meta: all the nodes that stand for parts of the same one
_ANY_LAYOUT_VIEWS = (SLICE, *PERMUTES, aten.unsqueeze.default, aten.expand.default)


def move_views_out(graph: Graph) -> None:
    """Call it on a functional graph."""
    for step in (_free_layout, _move_cat_down):
        for node in list(graph.nodes):
            if node.users and _is_in_a_chain(node):
                step(node)
    graph.eliminate_dead_code()
    for node in reversed(list(graph.nodes)):
        if node.users and _is_in_a_chain(node):
            _move_views_up(node)
    graph.eliminate_dead_code()


def _is_in_a_chain(node: Node) -> bool:
    """Whether a kernel can compute it, and transfer each of its tensors along the last axis."""
    if not lowering.is_pointwise(node) or has_free_unbacked_symbols(result := value_of(node)):
        return False
    try:
        Builder(node).add(node, None)
    except Unfusable:
        return False
    tensors = [result, *map(value_of, _operands(node))]
    return result.dim() > 0 and all(rows.is_uniform(x) or _has_dense_rows(x) for x in tensors)


def _has_dense_rows(x: torch.Tensor) -> bool:
    return is_one(x.stride(-1)) or is_one(x.size(-1))


def _operands(node: Node) -> list[Node]:
    return [x for x in node.all_input_nodes if isinstance(value_of(x), torch.Tensor)]


# Inside a chain no value is stored, so all can be taken as contiguous.


def _free_layout(node: Node) -> None:
    if (order := memory_order(value_of(node))) is None or is_contiguous(value_of(node)):
        return
    needy = [user for user in node.users if not _takes_any_layout(user)]
    views = [user for user in node.users if user not in needy]
    _make_contiguous(node)
    _refresh_views(views)
    if needy:
        insert = Inserter(node)
        # Autograd would not let the caller write to a result that is a view.
        laid_out = insert(aten.detach.default, insert.with_order(node, order))
        for user in needy:
            user.replace_input_with(node, laid_out)


def _takes_any_layout(node: Node) -> bool:
    if node.target in _ANY_LAYOUT_VIEWS:
        return all(map(_takes_any_layout, node.users))
    is_explicit = node.kwargs.get("memory_format") is torch.contiguous_format
    if node.target is CAT or node.target in rows.REDUCTIONS or is_explicit:
        return is_contiguous(value_of(node))
    return _is_in_a_chain(node) or node.target is aten.copy_.default


def _make_contiguous(node: Node) -> Node:
    with value_of(node).fake_mode:
        node.meta["val"] = value_of(node).new_empty(value_of(node).shape)
    return node


def _refresh_views(nodes: list[Node]) -> None:
    for node in nodes:
        if node.target in _ANY_LAYOUT_VIEWS:
            with value_of(node).fake_mode:
                node.meta["val"] = node.target(*map_arg(node.args, value_of))
            _refresh_views(list(node.users))


def _copy_with(insert: Inserter, node: Node, view: Callable[[Node], Node]) -> Node:
    """The same op, on a view of each operand that has axes."""
    copies = node.meta.setdefault(_COPIES, [node])
    # Without a limit, the gradient of a loop over n rows would have n copies of n additions.
    if sum(not x._erased for x in copies) > MAX_PIECES:
        raise Unfusable("it has been cut into too many pieces")
    views = {x: view(x) for x in _operands(node) if value_of(x).dim()}
    args: Any = map_arg((node.args, node.kwargs), lambda x: views.get(x, x))
    copies.append(copy := insert(node.target, *args[0], **args[1]))
    copy.meta[_COPIES] = copies
    return _make_contiguous(copy)


def _part_of(insert: Inserter, node: Node, axis: int, start: Any, end: Any) -> Node:
    def view(operand: Node) -> Node:
        x = value_of(operand)
        own = axis - value_of(node).dim() + x.dim()
        is_broadcast = own < 0 or not known_equal([x.size(own)], [value_of(node).size(axis)])
        return operand if is_broadcast else narrowed(insert, operand, own, start, end)

    if any(_is_unclear(value_of(x), value_of(node), axis) for x in _operands(node)):
        raise Unfusable("it is not known whether an operand broadcasts")
    return _copy_with(insert, node, view)


def _is_unclear(x: torch.Tensor, result: torch.Tensor, axis: int) -> bool:
    own = axis - result.dim() + x.dim()
    return own >= 0 and not (is_one(x.size(own)) or known_equal([x.size(own)], [result.size(axis)]))


def _move_cat_down(node: Node) -> None:
    cat = next((x for x in _operands(node) if _can_dissolve(x)), None)
    if cat is None:
        return
    insert, axis = Inserter(node), axis_of(cat) + value_of(node).dim() - value_of(cat).dim()
    with contextlib.suppress(Unfusable):
        parts = [_part_of(insert, node, axis, x.start, x.end) for x in pieces_of(cat)]
        node.replace_all_uses_with(_make_contiguous(joined(insert, parts, axis)))
        erase_dead(node)
        for part in filter(_is_in_a_chain, parts):
            _move_cat_down(part)


def _can_dissolve(cat: Node) -> bool:
    """Whether it need not be stored, because only chains read it, and none broadcasts it."""
    if cat.target is not CAT or not is_uniform_cat(cat) or not has_wide_pieces(cat):
        return False
    pieces = [value_of(x.node) for x in pieces_of(cat)]
    return (
        1 < len(pieces) <= MAX_PIECES
        and all(map(_has_dense_rows, pieces))
        and all(_is_in_a_chain(x) and not _has_per_row_operand(x) for x in cat.users)
        and all(known_equal(value_of(x).shape, value_of(cat).shape) for x in cat.users)
    )


def _has_per_row_operand(node: Node) -> bool:
    """Such a chain becomes a kernel that works by rows, and that cannot write a piece."""
    return any(rows.is_per_row_input(x, value_of(node)) for x in _operands(node))


def _move_views_up(node: Node) -> None:
    views = list(node.users)
    if not all(_leads_to_chains(x) for x in views) or _is_an_epilogue(node):
        return
    # Overlapping views would repeat the work, all the way up the chain.
    if not statically_known_true(sum(value_of(x).numel() for x in views) <= value_of(node).numel()):
        return
    insert = Inserter(node)
    with contextlib.suppress(Unfusable):
        parts = [_viewed(insert, node, view) for view in views]
        for view, new in zip(views, parts, strict=True):
            view.replace_all_uses_with(new)
            _refresh_views(list(new.users))
            erase_dead(view)
        for part in filter(_is_in_a_chain, parts):
            _move_views_up(part)


def _leads_to_chains(view: Node) -> bool:
    if view.target in PERMUTES:
        if permutation_of(view)[-1] != value_of(view).dim() - 1:
            return False
    elif view.target is not SLICE:
        return False
    return all(x.target is CAT or _is_in_a_chain(x) or _leads_to_chains(x) for x in view.users)


def _viewed(insert: Inserter, node: Node, view: Node) -> Node:
    if view.target is SLICE:
        return _part_of(insert, node, axis_of(view), *bounds_of(view))

    def permuted(x: Node) -> Node:
        while value_of(x).dim() < value_of(node).dim():
            x = insert(aten.unsqueeze.default, x, 0)
        return insert(aten.permute.default, x, permutation_of(view))

    return _copy_with(insert, node, permuted)


def _is_an_epilogue(node: Node) -> bool:
    """Whether a product's kernel will compute it at no cost, so that it should stay whole."""
    links = [node]
    for link in itertools.islice(links, MAX_STEPS):  # no epilogue is longer
        sources = [x for x in _operands(link) if len(x.users) == 1]
        if any(x.target in PRODUCTS for x in sources):
            return True
        links += [x for x in sources if x.target in RESHAPES or lowering.is_pointwise(x)]
    return False
