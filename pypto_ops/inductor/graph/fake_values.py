"""Makes up for what in-place calls do, and fail to do, to the fake values of Dynamo's graphs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch.fx import Graph, GraphModule, Node

from pypto_ops._torch import has_storage, increment_version
from pypto_ops.inductor.graph.nodes import may_be_written, tensors_of, value_of

# These change a tensor's sizes, strides or history in place.
_CHANGE_METADATA = (
    *("squeeze_", "unsqueeze_", "t_", "transpose_", "swapaxes_", "swapdims_", "as_strided_"),
    *("resize_", "resize_as_", "set_", "detach_"),
)
_IS_STALE = "pypto_is_stale"


def correct(graph: Graph) -> None:
    nodes = list(_with_subgraphs(graph))
    _mark_stale(nodes)
    _count_writes(nodes)


def is_stale(node: Any) -> bool:
    """After a call such as `x.squeeze_()`, the fake value of x no longer says what x was before."""
    return isinstance(node, Node) and _IS_STALE in node.meta


def _mark_stale(nodes: list[Node]) -> None:
    changed: set[int] = set()
    for node in reversed(nodes):
        if id(value_of(node)) in changed:
            node.meta[_IS_STALE] = True
        if _name_of(node) in _CHANGE_METADATA and node.all_input_nodes:
            tensor = node.all_input_nodes[0]
            changed.add(id(value_of(tensor)))
            if value_of(node) is value_of(tensor):  # later users can take it from the call
                for user in [x for x in tensor.users if x > node]:
                    user.replace_input_with(tensor, node)


def _count_writes(nodes: list[Node]) -> None:
    """A fake tensor's version misses the writes of `_foreach` ops, and those through `.data`."""
    written = []
    for node in nodes:
        is_for_each = (name := _name_of(node)).startswith("_foreach_") and name.endswith("_")
        targets: Any = node.args[0] if is_for_each and node.args else ()
        written += [x for target in targets for x in tensors_of(target)]
    tensors = [x for node in nodes for x in tensors_of(node) if not x.is_inference()]
    written += filter(may_be_written, tensors)
    storages = {x.untyped_storage() for x in written if has_storage(x)}
    increment_version([x for x in tensors if has_storage(x) and x.untyped_storage() in storages])


def _name_of(node: Node) -> str:
    return str(node.target) if node.op == "call_method" else getattr(node.target, "__name__", "")


def _with_subgraphs(graph: Graph) -> Iterator[Node]:
    """The nodes in the order they run. A checkpoint's body shares its values with the graph."""
    for node in graph.nodes:
        yield node
        body = node.op == "get_attr" and getattr(graph.owning_module, str(node.target), None)
        if isinstance(body, GraphModule):
            yield from _with_subgraphs(body.graph)
