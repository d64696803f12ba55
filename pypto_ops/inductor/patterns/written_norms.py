"""Reads an RMSNorm or a LayerNorm that a model writes out by hand."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch.fx import Node

from pypto_ops.inductor.graph import calls
from pypto_ops.inductor.graph.calls import name_of
from pypto_ops.inductor.graph.nodes import argument, known_equal, value_of


class Norm(NamedTuple):
    nodes: list[Node]  # in order
    x: Node
    weight: Node | None
    bias: Node | None
    eps: Any
    is_centered: bool
    adds_one: bool  # to the weight


def find(rsqrt: Node) -> Norm | None:
    """Matches x * rsqrt(mean(x ** 2) + eps), with its casts and weight. x may be less its mean."""
    add: Any = argument(rsqrt, 0, "input")
    if name_of(add) != "add" or len(add.args) != 2 or add.kwargs:
        return None
    mean, eps = add.args
    if not _is_row_mean(mean) or not isinstance(value_of(eps), float | torch.SymFloat):
        return None
    square, product = argument(mean, 0, "input"), calls.only_user(rsqrt)
    if not (_is_square(square) and product and all(map(calls.only_user, (square, mean, add)))):
        return None
    x, factor = square.args[0], calls.operand_beside("mul", product, rsqrt)
    nodes = [square, mean, add, rsqrt, product]
    if is_centered := _is_centered(x) and _is_centered(factor) and x.args == factor.args:
        nodes += [x, factor, x.args[1]]
        x = factor = x.args[0]
    source = x.args[0] if calls.widens(x) else x
    if factor not in (x, source):
        return None
    if factor is not x:  # the op reads only one of the two, so nothing may come between them
        nodes.append(x)

    tail, weight, bias = _read_tail(product, value_of(source).dtype, is_centered)
    if adds_one := not is_centered and (stored := _less_one(weight)) is not None and weight > x:
        nodes, weight = [*nodes, weight], stored
    if calls.widens(weight) and weight > x:
        nodes, weight = [*nodes, weight], weight.args[0]
    if value_of((tail or [product])[-1]).dtype == value_of(source).dtype and source is not x:
        nodes, x = [*nodes, x], source
    return Norm(sorted({*nodes, *tail}), x, weight, bias, eps, is_centered, adds_one)


def _read_tail(product: Node, narrow: torch.dtype, has_bias: bool) -> tuple[list[Node], Any, Any]:
    """The casts back to the dtype of x, the weight and the bias: their nodes, and the last two."""
    nodes, vectors = [product], {"mul": None, "add": None}
    for step in ("to", "mul", *["add"] * has_bias, "to"):
        user: Any = calls.only_user(nodes[-1])
        if step == "to":
            nodes += [user] * (calls.is_cast(user) and value_of(user).dtype == narrow)
        elif _is_vector(other := calls.operand_beside(step, user, nodes[-1]), nodes[-1]):
            if value_of(user).dtype == value_of(nodes[-1]).dtype:
                nodes, vectors[step] = [*nodes, user], other
    return nodes[1:], vectors["mul"], vectors["add"]


def _less_one(weight: Any) -> Node | None:
    """`w`, if the weight is `1 + w`."""
    for stored in weight.all_input_nodes if weight else ():
        one = calls.operand_beside("add", weight, stored)
        if isinstance(one, int | float) and one == 1 and _is_vector(stored, weight):
            return stored
    return None


def _is_vector(node: Any, rows: Node) -> bool:
    if not calls.is_plain(node) or not value_of(node).is_floating_point():
        return False
    return known_equal(value_of(node).shape, value_of(rows).shape[-1:])


def _is_row_mean(node: Any) -> bool:
    return (
        name_of(node) == "mean"
        and calls.is_last_axis(argument(node, 1, "dim"), argument(node, 0, "input"))
        and argument(node, 2, "keepdim") is True
    )


def _is_centered(node: Any) -> bool:
    if name_of(node) != "sub" or len(node.args) != 2 or node.kwargs or calls.is_in_place(node):
        return False
    x, mean = node.args
    return _is_row_mean(mean) and mean.args[:1] == (x,) and "dtype" not in mean.kwargs


def _is_square(node: Any) -> bool:
    name = name_of(node)
    if not name or not node.args or calls.is_in_place(node):
        return False
    x, *rest = node.args
    return (name, rest) in [("pow", [2]), ("square", []), ("mul", [x])]
