"""Turns sizes, which may be symbolic, into arguments for new nodes."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import SymInt, Tensor

from pypto_ops.inductor.graph.nodes import Inserter, Unfusable, value_of

_OPERATORS: dict[str, Any] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Pow": operator.pow,
    "FloorDiv": operator.floordiv,
    "Max": torch.sym_max,
    "Min": torch.sym_min,
}


def size_argument(insert: Inserter, size: Any) -> Any:
    """From the graph's inputs, since a tensor that is asked for its size must be stored."""
    return size if isinstance(size, int) else _evaluate(insert, size.node.expr)


def shape_argument(insert: Inserter, shape: Iterable[Any]) -> list[Any]:
    return [size_argument(insert, size) for size in shape]


def _evaluate(insert: Inserter, expr: Any) -> Any:
    if expr.is_Integer:
        return int(expr)
    for node in itertools.takewhile(lambda x: x.op == "placeholder", insert.last.graph.nodes):
        if _is(value := value_of(node), expr):
            return node
        for axis, size in enumerate(value.shape if isinstance(value, Tensor) else ()):
            if _is(size, expr):
                return insert(torch.ops.aten.sym_size.int, node, axis)
    if (function := _OPERATORS.get(type(expr).__name__)) is None:
        raise Unfusable(f"the size {expr} does not follow from the sizes of the graph's inputs")
    operands = [_evaluate(insert, x) for x in expr.args]
    return functools.reduce(functools.partial(insert, function), operands)


def _is(value: Any, expr: Any) -> bool:
    return isinstance(value, SymInt) and value.node.expr == expr
