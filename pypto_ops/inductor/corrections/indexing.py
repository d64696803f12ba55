"""Makes indexing by a tensor safe for Inductor to compile."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from pypto_ops.inductor.graph.nodes import Inserter, known_equal, share_memory, value_of

aten = torch.ops.aten
_PUTS = (aten.index_put, aten._unsafe_index_put)
_ALONG_ONE_AXIS = (aten.gather, aten.scatter, aten.scatter_add, aten.scatter_reduce)


def _checked_index(index: Tensor, size: int, wraps: bool) -> Tensor:
    for value in map(int, index.aminmax() if index.numel() else ()):
        if not -size * wraps <= value < size:
            raise IndexError(f"index {value} is out of bounds for an axis of size {size}")
    return index.clone(memory_format=torch.contiguous_format)


_library = torch.library.Library("pypto_inductor", "DEF")
_library.define("checked_index(Tensor index, SymInt size, bool wraps) -> Tensor")
_library.impl("checked_index", _checked_index, "CPU")
_library.impl("checked_index", lambda index, *_: index.new_empty(index.shape), "Meta")


def make_safe(graph: Graph) -> None:
    for node in list(graph.nodes):
        op = getattr(node.target, "overloadpacket", None)
        if op is aten.embedding:
            node.update_arg(1, _checked(node, node.args[1], 0, wraps=False))
        elif op in _ALONG_ONE_AXIS:
            node.update_arg(2, _checked(node, node.args[2], node.args[1], wraps=False))
        elif op in (aten.index, aten.index_put):
            node.update_arg(1, list(_each_checked(node, node.args[1])))
        if op in _PUTS and _overlaps(node):
            # Inductor writes into the first operand in place if no later node reads it.
            copy = Inserter(node.prev, node)(aten.clone.default, node.args[0])
            node.update_arg(0, copy)


def _each_checked(node: Node, indices: Any) -> Iterator[Node | None]:
    axis = 0
    for index in indices:
        is_mask = index is not None and value_of(index).dtype in (torch.bool, torch.uint8)
        yield index if index is None or is_mask else _checked(node, index, axis, wraps=True)
        axis += value_of(index).dim() if is_mask else 1


def _checked(node: Node, index: Any, axis: Any, wraps: bool) -> Node:
    """On a CPU, a bad index in one of Inductor's parallel loops would end the process."""
    source, insert = value_of(node.args[0]), Inserter(node.prev, node)
    if not (source.is_cpu and source.dim()):
        return index
    size = source.size(axis)
    if index.target is aten.fmod.Scalar and known_equal([value_of(index.args[1])], [size]):
        return index  # it is in range, and `roll` is far quicker with no index in memory
    if not isinstance(size, int):
        size = insert(aten.sym_size.int, node.args[0], axis % source.dim())
    return insert(torch.ops.pypto_inductor.checked_index.default, index, size, wraps)


def _overlaps(node: Node) -> bool:
    """Whether the first operand repeats its elements, or shares them with another operand."""
    others: list[Node] = []
    torch.fx.map_arg(node.args[1:], others.append)
    target: Any = node.args[0]
    is_broadcast = any(known_equal([step], [0]) for step in value_of(target).stride())
    return is_broadcast or any(share_memory(target, x) for x in others)
