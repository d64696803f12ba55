"""Tensors that are made from no other, such as `zeros` and `arange`. Kernels compute them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from pypto_ops.generate import terms
from pypto_ops.generate.spec import DTYPE_NAMES, INTEGER_NAMES
from pypto_ops.inductor.graph.nodes import Unfusable, argument, is_one, known_equal, value_of

aten = torch.ops.aten
ARANGES = (aten.arange.default, aten.arange.start, aten.arange.start_step)
_FIXED: dict[Any, int] = {
    **dict.fromkeys([aten.zeros.default, aten.zeros_like.default, aten.new_zeros.default], 0),
    **dict.fromkeys([aten.ones.default, aten.ones_like.default, aten.new_ones.default], 1),
}
_LITERAL_POSITIONS: dict[Any, int] = {
    aten.scalar_tensor.default: 0,
    **dict.fromkeys([aten.full.default, aten.full_like.default, aten.fill.Scalar], 1),
    aten.new_full.default: 2,
}
FACTORIES = (*_FIXED, *_LITERAL_POSITIONS, *ARANGES)
# The views that a mask's builder takes of them.
_VIEWS = (aten.unsqueeze.default, aten.expand.default, aten.view.default, aten.alias.default)


def sources_of(node: Node) -> list[Node]:
    """The node, and each tensor that it is a view of. The last is no such view."""
    chain = [node]
    while chain[-1].target in _VIEWS:
        chain.append(chain[-1].all_input_nodes[0])
    return chain


def literal_of(node: Node) -> Any:
    """What a factory fills its tensor with: a number, or a symbolic one's node. Or else None."""
    if node.target in _LITERAL_POSITIONS:
        return node.args[_LITERAL_POSITIONS[node.target]]
    return _FIXED.get(node.target)


def constant_of(node: Node) -> float | int | None:
    """The one value of a tensor that is made from a literal. It is an int if the tensor's are."""
    literal = literal_of(sources_of(node)[-1])
    if not isinstance(literal, int | float) or (dtype := value_of(node).dtype) not in DTYPE_NAMES:
        return None
    if dtype in INTEGER_NAMES:
        return int(literal) if fits(literal, dtype) else None
    # Eager refuses a finite number that overflows.
    if dtype is not torch.bool and torch.finfo(dtype).max < abs(literal) < torch.inf:
        return None
    constant = terms.rounded(float(literal), DTYPE_NAMES[dtype])
    assert isinstance(constant, float)
    return constant


def fits(number: float, dtype: torch.dtype) -> bool:
    return torch.iinfo(dtype).min <= number <= torch.iinfo(dtype).max


def start_and_step(arange: Node) -> tuple[Any, Any]:
    """Each is an int, or the node of a symbolic one."""
    start = 0 if arange.target is aten.arange.default else arange.args[0]
    if not all(isinstance(value_of(x), int | torch.SymInt) for x in arange.args):
        raise Unfusable("kernels count only in whole numbers")
    if value_of(arange).dtype not in (*INTEGER_NAMES, torch.float32):
        raise Unfusable("eager rounds each step of it to 16 bits")
    return start, argument(arange, 2, "step", 1)


def arange_along_rows(node: Node, result: Tensor) -> Node | None:
    """The `arange` that `node` views, if that runs along each row of the result."""
    *views, arange = sources_of(node)
    if arange.target not in ARANGES:
        return None
    length = value_of(arange).shape
    shapes = [result.shape, *(value_of(x).shape for x in views)]
    is_along_rows = is_one(length[0]) or all(known_equal(x[-1:], length) for x in shapes)
    return arange if is_along_rows else None
