"""Which nodes of an ATen graph share memory, and which of them read and write it."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from pypto_ops._torch import DisableAutocast, OpOverload, enable_python_dispatcher
from pypto_ops.inductor.graph.nodes import (
    argument,
    is_one,
    known_equal,
    memory_order,
    share_memory,
    tensors_of,
    value_of,
)

aten = torch.ops.aten
# These return views, although their schemas do not say so.
_UNMARKED_VIEWS = (aten._unsafe_view, aten.unsafe_split, aten.unsafe_split_with_sizes)
_MAY_REPEAT = (aten.expand, aten.as_strided, aten.unfold)
_METADATA = (aten.sym_size, aten.sym_stride, aten.sym_numel, aten.sym_storage_offset)


def packet_of(node: Node) -> Any:
    """The node's op, whatever the overload."""
    return getattr(node.target, "overloadpacket", None)


def written_by(node: Node) -> list[Node]:
    return written_under(node.target, node) if isinstance(node.target, OpOverload) else []


def written_under(op: OpOverload, node: Node) -> list[Node]:
    """The node's operands that the schema of `op` marks as written."""
    written: list[Node] = []
    for index, parameter in enumerate(op._schema.arguments):
        if parameter.alias_info and parameter.alias_info.is_write:
            map_arg(argument(node, index, parameter.name), written.append)
    return written


def viewed_by(node: Node) -> Node | None:
    """The node that `node` is a view of. Each result of an op with several has its own memory."""
    source: Any = node.args[0] if node.args else None
    if node.target is operator.getitem:
        return source if viewed_by(source) else None
    return source if may_be_view(node) and share_memory(node, source) else None


def is_collective(node: Node) -> bool:
    """A collective goes on using its operands after it returns."""
    return "c10d" in getattr(node.target, "namespace", "")


def may_be_view(node: Node) -> bool:
    is_op = isinstance(node.target, OpOverload)
    return is_op and (node.target.is_view or packet_of(node) in _UNMARKED_VIEWS)  # type: ignore[union-attr]


def view_chain(node: Node) -> list[Node]:
    """The node that allocated the memory of `node`, and each view from there to `node`."""
    source = viewed_by(node)
    return [*view_chain(source), node] if source else [node]


def owner_of(node: Node) -> Node:
    return view_chain(node)[0]


def with_views(node: Node) -> list[Node]:
    """`node` and all views that are made from it, each after its source."""
    found = [node]
    for source in found:
        found += [user for user in source.users if viewed_by(user) is source]
    return found


def accesses(node: Node) -> list[tuple[Node, Node]]:
    """`(user, operand)` for each use of the data of `node` or its views, in the graph's order."""
    return sorted(
        (user, view)
        for view in with_views(node)
        for user in view.users
        if viewed_by(user) is not view and packet_of(user) not in _METADATA
    )


def covers_owner(node: Node) -> bool:
    """Whether `node` holds each element of its owner exactly once."""
    owner, *views = view_chain(node)
    whole, part = value_of(owner), value_of(node)
    if not known_equal([whole.numel() * whole.itemsize], [part.numel() * part.itemsize]):
        return False
    if any(packet_of(view) in _MAY_REPEAT for view in views):
        return memory_order(whole) is not None and memory_order(part) is not None
    return not is_broadcast(whole)


def is_broadcast(tensor: Tensor) -> bool:
    return any(known_equal([step], [0]) for step in _long_strides(tensor))


def same_layout(first: Tensor, second: Tensor) -> bool:
    return known_equal(first.shape, second.shape) and known_equal(
        _long_strides(first), _long_strides(second)
    )


def same_place(first: Tensor, second: Tensor) -> bool:
    """Whether two views of one owner are the same."""
    offsets = [first.storage_offset()], [second.storage_offset()]
    return first.dtype == second.dtype and same_layout(first, second) and known_equal(*offsets)


def _long_strides(tensor: Tensor) -> list[Any]:
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return [step for size, step in pairs if not is_one(size)]


def evaluate(node: Node, values: dict[Node, Any]) -> Any:
    """The node's fake value, if the nodes in `values` had those values."""
    args, kwargs = map_arg((node.args, node.kwargs), lambda x: values.get(x, value_of(x)))
    fake_mode = next(x for source in node.all_input_nodes for x in tensors_of(source)).fake_mode  # type: ignore[attr-defined]
    with fake_mode, enable_python_dispatcher(), DisableAutocast():
        return node.target(*args, **kwargs)  # type: ignore[operator]


def refresh_views(graph: Graph) -> None:
    """Once a pass has replaced a node, its views' fake values still lie in the old one's memory."""
    for node in graph.nodes:
        is_view = may_be_view(node) or (node.target is operator.getitem and viewed_by(node))
        # In a backward graph, the result of a checkpointed random op has no fake value.
        is_known = is_view and tensors_of(node) and tensors_of(node.args[0])
        if is_known and not share_memory(node, node.args[0]):
            node.meta["val"] = _view_again(node)


def _view_again(node: Node) -> Any:
    old, source = value_of(node), value_of(node.args[0])
    if isinstance(old, Tensor) and isinstance(source, Tensor) and has_free_unbacked_symbols(old):
        # The op itself would make up new symbols for sizes that depend on data.
        with old.fake_mode, enable_python_dispatcher():  # type: ignore[attr-defined]
            return source.view(old.dtype).as_strided(old.shape, old.stride(), old.storage_offset())
    return evaluate(node, {})
