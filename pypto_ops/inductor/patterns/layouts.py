"""Gives the contiguous result of an op on rows the layout that eager's has, with no copy."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch.fx import Node

from pypto_ops.inductor.graph.nodes import Inserter, memory_order, value_of

aten = torch.ops.aten


def call_on_rows(insert: Inserter, call: Callable[..., Node], old: Node, *operands: Node) -> Node:
    """Calls on the operands with their leading axes in the order that those of `old` lie in."""
    order = list(memory_order(value_of(old)) or ())
    if order == sorted(order) or order[-1] != len(order) - 1:
        return insert.with_layout_of(call(*operands), old)

    def reordered(x: Node) -> Node:
        while value_of(x).dim() < len(order):
            x = insert(aten.unsqueeze.default, x, 0)
        return insert(aten.permute.default, x, order)

    result = call(*map(reordered, operands))
    return insert(aten.permute.default, result, [order.index(axis) for axis in range(len(order))])
